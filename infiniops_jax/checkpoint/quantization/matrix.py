"""A module's weight as a source of quantised blocks of rows, wherever its values come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

# `(values, scales, zeros)` as `QuantizedWeight.from_parts` takes them, with scales for each row.
Parts = tuple[jax.Array, jax.Array, jax.Array | None]
# On the host: from the indices of some rows, the NumPy arrays that describe them. For experts, the indices
# count through all of them, and they and each array have a first axis with an entry for each expert read.
ReadRows = Callable[[np.ndarray], Any]
# On the device: from those arrays, and the number of inputs, the rows' parts.
Decode = Callable[[Any, int], Parts]


@dataclass(frozen=True, eq=False, kw_only=True)
class Matrix:
    """A module's weight, or a projection of a layer's experts. Its columns are in the checkpoint's order."""

    format: str  # "int4" or "fp8".
    group_size: int | None  # `None` is a whole row.
    scale_dtype: np.dtype
    has_zeros: bool = False
    activations: str | None = None
    # The columns sorted by group, unless they are in that order already. Each expert has its own.
    order: np.ndarray | None = None
    tensors: frozenset[str] = frozenset()  # The checkpoint's tensors that it accounts for.
    row_multiple: int = 1  # A block of rows must start at a multiple of this.
    open: Callable[[], ReadRows]  # It may read the whole module, and check its values.
    decode: Decode  # Static under `jit`, so equal ones must compare equal.

    def fuses_with(self, other: "Matrix") -> bool:
        """Whether one `QuantizedWeight` can hold the rows of both."""
        if (self.format, self.activations) != (other.format, other.activations):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return np.array_equal(self.order, other.order)


def as_index(rows: np.ndarray) -> np.ndarray | slice:
    """A slice if they are consecutive, which NumPy takes with no copy."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def ceil_div(size: int, part: int | None) -> int:
    """A `part` of `None` is the whole."""
    return -(-size // part) if part else 1
