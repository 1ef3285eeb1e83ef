"""Every setting, in the order of its declaration."""

from typing import Any

from eg_proxies.config.settings import Settings
from eg_proxies.config.traits import Setting

TRAITS: dict[str, Setting[Any]] = {name: item for name, item in vars(Settings).items() if isinstance(item, Setting)}
