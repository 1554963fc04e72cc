"""Finds what a function changes in Python objects while it is traced, so that it can be done for real.

The function gets copies of its pytree arguments, which hold tracers, and a change to a copy must be made
to its original. It reaches every other object itself, and a tracer that it leaves there must become an array.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import jax

from infiniops_jax.fusion.objects import (
    SCALARS,
    Change,
    Contents,
    changes_between,
    contents_of,
    globals_of,
    is_opaque,
    parts_of,
)


class Watch:
    """A context manager round the traced call. It leaves none of the call's tracers in older objects.

    Args:
        roots: The function and its arguments. Its closure and the globals that it names are watched too.
        originals: Every node of the arguments.
        copies: What the function gets for each.
    """

    def __init__(self, roots: Sequence[Any], originals: Sequence[Any], copies: Sequence[Any]) -> None:
        self._existing = {id(each): each for each in _reachable(roots, ())}
        namespaces = filter(None, map(globals_of, self._existing.values()))
        holders = self._existing | {id(each): each for each in namespaces}
        self._snapshots = [(each, contents_of(each)) for each in holders.values() if not is_opaque(each)]
        self._undone: list[tuple[Change, list[Any]]] = []
        self._changed: set[int] = set()

        # By an object's `id`, what it is outside the trace.
        self.stand_ins = dict(self._existing)
        self._copies: dict[int, tuple[Any, Contents, Any]] = {}
        self._pair(originals, copies)

    def _pair(self, originals: Sequence[Any], copies: Sequence[Any]) -> None:
        # Flattening may make up a node, and unflattening may too. Such a copy is matched by its name or
        # index in the object that holds it.
        pairs = [pair for pair in zip(copies, originals, strict=True) if id(pair[1]) in self._existing]
        for copy, original in pairs:
            if type(copy) in SCALARS or id(copy) in self._existing or id(copy) in self._copies:
                continue
            if original is not None:
                self.stand_ins[id(copy)] = original
            contents = {} if isinstance(copy, jax.core.Tracer) else contents_of(copy)
            self._copies[id(copy)] = copy, contents, original
            theirs = contents_of(original) if type(original) is type(copy) and contents else {}
            for kind, entries in contents.items():
                for key, part in entries.items():
                    twin = theirs.get(kind, {}).get(key)
                    if not is_opaque(part):
                        pairs.append((part, twin if type(twin) is type(part) else None))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for holder, before in self._snapshots:
            after = contents_of(holder)
            if changes := changes_between(before, after, holder):
                self._changed.add(id(holder))
                if self._holds_tracer(value for _, values in changes for value in values):
                    self._undone += changes
                    for change, values in changes_between(after, before, holder):
                        change.apply(values)

    def changes(self) -> list[tuple[Change, list[Any]]]:
        """What remains to be done after the call, each with the values that it assigns."""
        found = list(self._undone)
        for copy, before, original in self._copies.values():
            if not before or not (changes := changes_between(before, contents_of(copy), original)):
                continue
            name = type(copy).__name__
            if type(original) is not type(copy):
                raise TypeError(
                    f"fuse: the function changed a `{name}` that exists only in a copy of a pytree argument, "
                    "so the change cannot be carried out. Return the new value instead."
                )
            if id(original) in self._changed:
                raise ValueError(
                    f"fuse: the function changed one `{name}` both as an argument and by another way, such "
                    "as its closure, so the changes cannot be put in order. Reach it in one way only."
                )
            found += changes
        return found

    def check_leaves(self, leaves: Iterable[Any]) -> None:
        """For what the function returns or stores, and is neither a pytree nor an array."""
        for leaf in leaves:
            if self._holds_tracer([leaf]):
                raise TypeError(
                    f"fuse: the function returned or stored an array inside a new `{type(leaf).__name__}`, "
                    "which is no pytree. Use a dict, or register the class with `jax.tree_util`."
                )

    def _holds_tracer(self, values: Iterable[Any]) -> bool:
        return any(isinstance(each, jax.core.Tracer) for each in _reachable(values, self._existing))


def _reachable(roots: Iterable[Any], skipped: Container[int]) -> Iterator[Any]:
    pending, seen = list(roots), {}
    while pending:
        value = pending.pop()
        if type(value) not in SCALARS and id(value) not in seen and id(value) not in skipped:
            seen[id(value)] = value
            yield value
            pending += parts_of(value)
