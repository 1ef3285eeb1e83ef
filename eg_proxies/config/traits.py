"""The trait type behind every setting: it takes values as people type them."""

from collections.abc import Callable
from typing import Any, TypeVar

from traitlets import TraitError, TraitType

from eg_proxies.config.parsing.scalars import tidy, unpadded
from eg_proxies.model.errors import quoted

T = TypeVar("T")


class Setting(TraitType[T, object]):
    """`kind` names the accepted spellings in the reference, and `show` writes a value back in one of them."""

    def __init__(
        self, kind: str, parse: Callable[[object], T], show: Callable[[Any], str], default: object, help: str
    ) -> None:
        super().__init__(default_value=default, allow_none=default is None, help=" ".join(help.split()), config=True)
        self.kind = kind
        self.parse = parse
        self.show = show

    def validate(self, obj: object, value: object) -> T:
        try:
            return self.parse(value)
        except ValueError as error:
            raise TraitError(f"{self.name}={quoted(value)} {error}.") from None

    def describe(self, value: object) -> str:
        return "unset" if value is None else self.show(value)


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (text := tidy(value)) not in choices:
            raise ValueError(f"is not one of {', '.join(choices)}")
        return text

    return parse


def parse_text(value: object) -> str:
    if isinstance(value, list | dict | bool):
        raise ValueError("is not text")
    return unpadded(value)
