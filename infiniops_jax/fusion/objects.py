"""Reads what a Python object holds, and changes it."""

import operator
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, TypeAlias

import jax

from infiniops_jax.fusion import nnx

Kind: TypeAlias = Literal["attributes", "dict", "sequence"]
Contents: TypeAlias = dict[Kind, dict[Any, Any]]  # By name, key or index.

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Their objects hold none of the user's state, and some lead to most of the process.
_OPAQUE_PACKAGES = frozenset({"infiniops_jax", "jax", "jaxlib", "logging", "numpy"})
_LIBRARIES = _OPAQUE_PACKAGES | sys.stdlib_module_names | {"flax"}


def is_opaque(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        return False
    return issubclass(kind, type | ModuleType) or _package(kind.__module__) in _OPAQUE_PACKAGES


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def contents_of(holder: Any) -> Contents:
    """A shallow snapshot."""
    contents: Contents = {"attributes": _attributes_of(holder)}
    if issubclass(type(holder), dict):
        contents["dict"] = dict(holder)
    elif issubclass(type(holder), list | deque | tuple):
        contents["sequence"] = dict(enumerate(holder))
    return contents


def _attributes_of(holder: Any) -> dict[str, Any]:
    if type(holder) is CellType:
        with suppress(ValueError):  # It is empty.
            return {"cell_contents": holder.cell_contents}
    state: Any = object.__getstate__(holder)
    named, slots = state if isinstance(state, tuple) else (state, {})
    return {**(named or {}), **slots}


def globals_of(value: Any) -> dict[str, Any] | None:
    """Those of a function that is no library's."""
    is_users = type(value) is FunctionType and _package(value.__globals__.get("__name__")) not in _LIBRARIES
    return value.__globals__ if is_users else None


def parts_of(value: Any) -> list[Any]:
    """What code that has `value` can reach in one step."""
    if is_opaque(value):
        return jax.tree.leaves(value, is_leaf=lambda part: part is not value)
    parts = [part for entries in contents_of(value).values() for part in entries.values()]
    if type(value) is MethodType:
        parts += value.__func__, value.__self__
    elif issubclass(type(value), partial):
        parts += value.func, value.args, value.keywords
    elif type(value) is FunctionType:
        parts += *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__
        if variables := globals_of(value):
            parts += map(variables.get, _names_in(value.__code__))
    return parts


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@dataclass(frozen=True)
class Change:
    """A change to an object's attributes, or to its items. The new values are kept apart."""

    target: Any
    kind: Kind
    removed: list[Any]
    assigned: list[Any]
    order: list[Any]  # A dict's keys, if removing and assigning does not give their order.

    def apply(self, values: list[Any]) -> None:
        target = self.target
        assign, remove = operator.setitem, operator.delitem
        if self.kind == "attributes":
            # Flax must check the trace. Any other `__setattr__` has already had its say on these values.
            owner: Any = type(target) if nnx.is_stateful(target) else object
            assign, remove = owner.__setattr__, owner.__delattr__
        for key in reversed(self.removed):
            remove(target, key)
        for key, value in zip(self.assigned, values, strict=True):
            if self.kind == "sequence" and key == len(target):
                target.append(value)
            else:
                assign(target, key, value)
        for key in self.order:
            target[key] = target.pop(key)


def changes_between(before: Contents, after: Contents, target: Any) -> list[tuple[Change, list[Any]]]:
    """What does the same to `target`: each change, with the values that it assigns."""
    changes = []
    for kind, old in before.items():
        new = after[kind]
        removed = [key for key in old if key not in new]
        assigned = {key: value for key, value in new.items() if key not in old or value is not old[key]}
        is_reordered = kind == "dict" and list(new) != [key for key in old | new if key in new]
        if removed or assigned or is_reordered:
            change = Change(target, kind, removed, list(assigned), list(new) if is_reordered else [])
            changes.append((change, list(assigned.values())))
    return changes
