"""The warm pool's size and imports, as people type them."""

from keyword import iskeyword
from unicodedata import normalize

from eg_proxies.config.parsing.scalars import is_off, parse_count
from eg_proxies.config.parsing.structures import parse_words
from eg_proxies.model.errors import quoted

LARGEST_POOL = 1000
MOST_IMPORTS = 100


def parse_pool_size(value: object) -> int:
    if (size := parse_count(value)) > LARGEST_POOL:
        raise ValueError(f"is above the largest pool, {LARGEST_POOL}")
    return size


def parse_modules(value: object) -> list[str]:
    names = [] if is_off(value) else parse_words(value)
    if len(names) > MOST_IMPORTS:
        raise ValueError(f"has {len(names)} modules, and the most is {MOST_IMPORTS}")
    for name in names:
        if not isinstance(name, str) or not all(
            part.isidentifier() and not iskeyword(part) for part in name.split(".")
        ):
            raise ValueError(f"has {quoted(name)}, which is not a module's name. Write it like numpy, sklearn.tree")
    return list(dict.fromkeys(normalize("NFKC", name) for name in names))  # as an import statement reads them
