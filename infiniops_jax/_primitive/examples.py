"""Example calls of an operator. `infiniops-jax info --check` and the transformation tests make them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike


@dataclass(frozen=True)
class ExampleData:
    """A source of random arrays, and of the sizes that whoever runs an example may choose."""

    rng: np.random.Generator
    dtype: DTypeLike
    width: int  # Of a row of activations.
    head_size: int
    page_size: int

    def floats(self, *shape: int, dtype: DTypeLike | None = None) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32).astype(dtype or self.dtype)

    def positive(self, *shape: int) -> np.ndarray:
        return self.rng.uniform(0.25, 1, shape).astype(np.float32)

    def ints(self, end: int, *shape: int) -> np.ndarray:
        return self.rng.integers(end, size=shape, dtype=np.int32)

    def words(self, *shape: int) -> np.ndarray:
        return self.rng.integers(2**32, size=shape, dtype=np.uint32)

    def distinct(self, end: int, *shape: int) -> np.ndarray:
        return self.rng.choice(end, shape, replace=False).astype(np.int32)

    def cu_seqlens(self, longest: int, sequences: int) -> np.ndarray:
        return np.cumsum([0, *self.ints(longest + 1, sequences)], dtype=np.int32)


@dataclass(frozen=True)
class Example:
    """A small valid call of an operator's public function, and what is expected of it.

    Args:
        arguments: Makes the call's keyword arguments. The NumPy arrays among them are its operands.
        shardings: How to shard operands over a 2 x 2 mesh with the axes "data" and "model", so that the
            call needs no communication. The other operands are replicated.
        outputs: The sharding that each output then has.
        written: The operands that the call writes.
        function: What to call, for a private operator, which has no public function of its name.
    """

    arguments: Callable[[ExampleData], dict[str, Any]]
    shardings: Mapping[str, PartitionSpec] = field(default_factory=dict)
    outputs: tuple[PartitionSpec, ...] = ()
    written: tuple[str, ...] = ()
    function: Callable[..., Any] | None = None


def sharded(data: int | None = None, model: int | None = None) -> PartitionSpec:
    """The sharding that puts each mesh axis on the array axis with that index."""
    names = {axis: name for name, axis in (("data", data), ("model", model)) if axis is not None}
    return PartitionSpec(*map(names.get, range(max(names, default=-1) + 1)))
