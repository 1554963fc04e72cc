"""Which slices of a checkpoint's tensors make up one array of the weights, and each device's shard of it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax

EACH_EXPERT = "*"  # In a name, it stands for an expert's index.


class TensorSlice(NamedTuple):
    """A rectangle of a checkpoint's tensor. A vector counts as one column.

    With `experts`, it is that rectangle of each expert's matrix. Those are tensors of their own if the name
    has `EACH_EXPERT`, and else lie along the first axis of one tensor.
    """

    name: str
    shape: tuple[int, ...]  # Of the whole tensor, or of one expert's matrix.
    rows: range
    columns: range
    experts: int = 0

    @classmethod
    def whole(cls, name: str, *shape: int, experts: int = 0) -> "TensorSlice":
        return cls(name, shape, range(shape[0]), range(shape[1] if len(shape) == 2 else 1), experts)

    @property
    def expert_axis(self) -> tuple[int, ...]:
        """The start of the shape of an array that holds it."""
        return (self.experts,) if self.experts else ()

    @property
    def is_in_stack(self) -> bool:
        """Whether one tensor holds all the experts."""
        return bool(self.experts) and EACH_EXPERT not in self.name

    @property
    def names(self) -> list[str]:
        """Of its tensors."""
        return [self.name_for(expert) for expert in range(1 if self.is_in_stack else self.experts or 1)]

    def name_for(self, expert: int) -> str:
        return self.name.replace(EACH_EXPERT, str(expert))

    @property
    def width(self) -> int:
        """Of the whole tensor."""
        return self.shape[1] if len(self.shape) == 2 else 1

    @property
    def sliced_shape(self) -> tuple[int, ...]:
        return (len(self.rows), len(self.columns))[: len(self.shape)]


@dataclass(frozen=True)
class Parameter:
    """One array of a model's weights, described by the slices that fill it.

    The slices lie one under another, or, if `is_stacked`, along a new first axis. Where `shape` is
    larger than they are, the rest is zeros. An axis of experts comes before all others.
    """

    slices: tuple[TensorSlice, ...]
    shape: tuple[int, ...]
    is_stacked: bool = False
    axis: int | None = None  # The one that is sharded. None if each device holds the whole.

    @classmethod
    def concatenated(cls, *slices: TensorSlice) -> Self:
        rows = sum(len(each.rows) for each in slices)
        return cls(slices, (*slices[0].expert_axis, rows, *slices[0].sliced_shape[1:]))

    @classmethod
    def stacked(cls, *slices: TensorSlice) -> Self:
        return cls(slices, (*slices[0].expert_axis, len(slices), *slices[0].sliced_shape), is_stacked=True)

    @property
    def experts(self) -> int:
        return self.slices[0].experts if self.slices else 0

    @property
    def row_axis(self) -> int:
        return bool(self.experts) + self.is_stacked

    def sharded(self, axis: int, size: int, multiple: int = 1) -> Self:
        """The same values for `size` devices. Padding gives each a multiple of `multiple` on the axis."""
        assert self.is_stacked or len(self.slices) == 1
        length = self.shape[axis] + -self.shape[axis] % (size * multiple)
        return replace(self, shape=_with(self.shape, axis, length), axis=axis)

    @property
    def shards_columns(self) -> bool:
        return self.axis == self.row_axis + 1

    def apart(self) -> list[Self]:
        """A parameter for each slice."""
        if not self.is_stacked:
            return [self.concatenated(each) for each in self.slices]
        axis = None if self.axis is None else self.axis - 1
        return [type(self)((each,), self.shape[1:], axis=axis) for each in self.slices]

    def shard(self, rank: int, size: int) -> Self:
        """What one device holds."""
        if self.axis is None:
            return self
        length = self.shape[self.axis] // size
        part = slice(rank * length, (rank + 1) * length)
        slices = tuple(
            each._replace(columns=each.columns[part])
            if self.shards_columns
            else each._replace(rows=each.rows[part])
            for each in self.slices
        )
        return replace(self, slices=slices, shape=_with(self.shape, self.axis, length))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The array as a matrix, with any stacked slices one under another. Each expert has such a one."""
        rows, columns = (*self.shape[self.row_axis :], 1)[:2]
        return rows * (len(self.slices) if self.is_stacked else 1), columns

    def first_rows(self) -> list[tuple[int, TensorSlice]]:
        """Each slice, after the row of that matrix at which it starts."""
        placed, row = [], 0
        for each in self.slices:
            placed.append((row, each))
            row += self.shape[self.row_axis] if self.is_stacked else len(each.rows)
        return placed


def slices_in(parameters: Any) -> list[TensorSlice]:
    """Those of each `Parameter` in a pytree."""
    return [each for parameter in jax.tree.leaves(parameters) for each in parameter.slices]


def _with(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
