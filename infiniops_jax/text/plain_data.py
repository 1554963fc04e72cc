"""Copies what a caller passes into JSON's types, since a template can call the methods of any object."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from infiniops_jax.text.template_budget import ITEM_SIZE

MAX_CHARACTERS = 50_000_000  # Of a prompt or a chat. That is about ten million tokens.
MAX_DEPTH = 100


class PlainCopier:
    """A copier into JSON's types. It counts the size of all that it copies, and stops at the limit."""

    def __init__(self) -> None:
        self.size = 0

    def copy(self, value: Any, name: str, depth: int = 0) -> Any:
        """An object with no plain form becomes its type's name in angle brackets, as in transformers."""
        self.size += ITEM_SIZE + (len(value) if isinstance(value, str) else 0)
        if self.size > MAX_CHARACTERS:
            raise ValueError(f"`{name}` takes the chat past the limit of {MAX_CHARACTERS:,} characters")
        if depth > MAX_DEPTH:
            raise ValueError(f"`{name}` is nested more than {MAX_DEPTH} levels deep")
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return str.__str__(value)  # A subclass, such as an enum, has methods of its own.
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, np.generic):
            return self.copy(value.item(), name, depth + 1)
        if isinstance(value, list | tuple):
            items = [self.copy(item, name, depth + 1) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if (fields := fields_of(value)) is None:
            return f"<{type(value).__name__}>"
        return {self.copy(k, name, depth + 1): self.copy(v, name, depth + 1) for k, v in fields.items()}


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a mapping, a dataclass or a pydantic model."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else None


def map_strings(function: Callable[[str], str], data: Any) -> Any:
    """A copy of plain data, with `function` applied to each string, keys included."""
    if isinstance(data, dict):
        return {map_strings(function, key): map_strings(function, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map_strings(function, item) for item in data)
    return function(data) if isinstance(data, str) else data


def strings_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list | tuple):
        for item in (*data, *data.values()) if isinstance(data, dict) else data:
            yield from strings_in(item)
