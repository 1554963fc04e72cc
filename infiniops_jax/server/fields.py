"""Reads a request's JSON field by field, so that none is dropped in silence."""

import json
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from infiniops_jax.server.encoding import to_json
from infiniops_jax.server.errors import ApiError, bad_field

_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


def parse_json(text: str | bytes) -> Any:
    """Raises a `ValueError` for anything that is not JSON, `NaN` included."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant:.30} is not a finite number")

    def finite(number: str) -> float:
        return value if math.isfinite(value := float(number)) else refuse(number)

    try:
        return json.loads(text, parse_float=finite, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class Fields:
    """The fields of one JSON object that have not been read yet. A null counts as absent."""

    def __init__(self, given: Any, path: str = "") -> None:
        if not isinstance(given, dict):
            raise bad_field(path, f"must be an object, got {reprlib.repr(given)}", "invalid_type")
        self._unread = {name: value for name, value in given.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    @classmethod
    def of_body(cls, body: bytes) -> Self:
        try:
            given = parse_json(body)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
        if not isinstance(given, dict):
            raise ApiError(
                400, f"The body must be an object, got {reprlib.repr(given)}.", code="invalid_type"
            )
        return cls(given)

    @property
    def is_empty(self) -> bool:
        return not self._unread

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if name not in self._unread:
            return default
        value = self._unread.pop(name)
        if type(value) not in kinds and not (type(value) is int and float in kinds and abs(value) < 2**63):
            expected = " or ".join(_KINDS[kind] for kind in kinds)
            self.refuse(name, f"must be {expected}, got {reprlib.repr(value)}", "invalid_type")
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if name not in self._unread:
            self.refuse(name, "is required", "missing_required_parameter")
        return self.take(name, *kinds)

    def count(self, name: str, least: int, most: int = 2**31 - 1, default: int | None = None) -> Any:
        value = self.take(name, int, default=default)
        if value is not None and not least <= value <= most:
            self.refuse(name, f"must be from {least} to {most:,}, got {reprlib.repr(value)}")
        return value

    def choice(self, name: str, *allowed: str) -> str:
        if (value := self.require(name, str)) not in allowed:
            self.refuse(name, f"must be {' or '.join(map(repr, allowed))}, got {reprlib.repr(value)}")
        return value

    def limit_values(self, name: str, most: int) -> None:
        """Refuses a field that holds more than `most` JSON values, at any depth. It stays unread."""
        values = [self._unread.get(name)]
        for value in values:
            if isinstance(value, list | dict):
                values += value.values() if isinstance(value, dict) else value
            if len(values) > most:
                self.refuse(name, f"holds more than {most:,} JSON values, which is the limit")

    def section(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, default={}), self._prefix + name)

    def sections(self, name: str) -> list["Fields"]:
        items = self.take(name, list, default=[])
        return [Fields(item, f"{self._prefix}{name}[{index}]") for index, item in enumerate(items)]

    def finish(self, ignored: Iterable[str] = (), fixed: Mapping[str, Any] | None = None) -> None:
        """Refuses what has not been read, unless it is `ignored` or has the value that `fixed` gives it."""
        fixed = fixed or {}
        for name, value in self._unread.items():
            if name in fixed and value != fixed[name]:
                self.refuse(name, f"is supported only as {to_json(fixed[name])}", "unsupported_value")
            if name not in fixed and name not in ignored:
                self.refuse(name[:100], "is not supported", "unsupported_parameter")

    def refuse(self, name: str, complaint: str, code: str = "invalid_value") -> NoReturn:
        raise bad_field(self._prefix + name, complaint, code)
