"""Readers of an entry's values. Each takes a JSON value, or its spelling as text in a table's cell."""

import json
import re
from collections.abc import Callable
from typing import Any

from infiniops_jax.checkpoint.json_text import parse_json

Reader = Callable[[Any], Any]


class Expected(Exception):
    """The error for a bad value. Its message says what the value must be."""


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise Expected("text")
    return value


def integer(value: Any) -> int:
    # Tables write 20 as 20.0 or 20,00. But 1.000 and 1,000 are each 1 in one country, and 1000 in another.
    if isinstance(value, str) and (digits := re.fullmatch(r"\s*([-+]?\d+)([.,]00?)?\s*", value)):
        return int(digits[1])
    if isinstance(value, str) and re.fullmatch(r"\s*\d(\.\d{1,5})?[eE]\+?0?[0-5]\s*", value):
        value = float(value)  # In larger ones, a spreadsheet has dropped digits.
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise Expected("an integer, in digits alone")


def number(value: Any) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise Expected("a number") from None


def boolean(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise Expected("true or false")
    return word in ("true", "1")


def json_value(expected: str, is_valid: Callable[[Any], bool]) -> Reader:
    def read(value: Any) -> Any:
        try:
            value = parse_json(value) if isinstance(value, str) else value
        except json.JSONDecodeError:
            raise Expected(f"{expected}, in JSON") from None
        if not is_valid(value):
            raise Expected(expected)
        return value

    return read


def list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(type(item) is kind for item in value)


json_object = json_value("an object", lambda value: isinstance(value, dict))


def quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:60]
