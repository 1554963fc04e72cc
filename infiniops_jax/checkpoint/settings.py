"""The values of a JSON object, each checked for its type."""

import sys
from contextlib import suppress
from typing import Any, NoReturn


class Settings(dict[str, Any]):
    """A JSON object with checked getters. A null counts as absent.

    A key that is absent and has no default is refused.
    """

    def value(self, key: str, default: Any = None) -> Any:
        return default if self.get(key) is None else self[key]

    def refuse(self, key: str, expected: str) -> NoReturn:
        raise ValueError(f"`{key}` must be {expected}, got {self.get(key)!r:.200}")

    def integer(
        self, key: str, default: int | None = None, *, allow_zero: bool = False, most: int = sys.maxsize
    ) -> int:
        value = self.value(key, default)
        if type(value) is not int or value < (0 if allow_zero else 1):
            self.refuse(key, "an integer of 0 or more" if allow_zero else "a positive integer")
        if value > most:
            raise ValueError(f"`{key}` must be at most {most:,}, got {value!r:.200}")
        return value

    def number(self, key: str, default: float | None = None, *, allow_zero: bool = False) -> float:
        value = self.value(key, default)
        if isinstance(value, str):  # As a converter from YAML writes 1e-5.
            with suppress(ValueError):
                value = float(value)
        if (
            type(value) not in (int, float)
            or not 0 <= value <= sys.float_info.max
            or not (value or allow_zero)
        ):
            self.refuse(key, "a number of 0 or more" if allow_zero else "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if not (isinstance(values, list) and len(values) == count):
            self.refuse(key, f"a list of {count} numbers")
        return [Settings({key: value}).number(key) for value in values]

    def flag(self, key: str) -> bool:
        if self.get(key) not in (None, False, True):
            self.refuse(key, "true or false")
        return bool(self.get(key))

    def text(self, key: str) -> str | None:
        if not isinstance(self.get(key), str | None):
            self.refuse(key, "a string")
        return self.get(key)

    def texts(self, key: str) -> list[str]:
        values = self.value(key, [])
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            self.refuse(key, "a list of strings")
        return values

    def section(self, key: str) -> "Settings":
        if not isinstance(self.get(key), dict | None):
            self.refuse(key, "an object")
        return Settings(self.value(key, {}))
