"""Packs modules' rows into a `QuantizedWeight` on each device, a block at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax import QuantizedWeight
from infiniops_jax.checkpoint import transfer
from infiniops_jax.checkpoint.quantization.matrix import Decode, Matrix, ReadRows, ceil_div
from infiniops_jax.checkpoint.shards import Parameter, TensorSlice
from infiniops_jax.ops._packing import CHUNK_COLUMNS, DEFAULT_ZERO, GROUP_SIZES, OCTET_ROWS

# A `QuantizedWeight` can be joined and cut at multiples of these.
ROW_MULTIPLE, COLUMN_MULTIPLE = OCTET_ROWS, CHUNK_COLUMNS


class _Format(NamedTuple):
    """What a `QuantizedWeight` is, apart from its shape."""

    is_fp8: bool
    group_size: int | None
    scale_dtype: np.dtype
    has_zeros: bool
    activations: str | None


class _Selection(NamedTuple):
    """Which of a module's columns and groups a weight has. A column of -1 is padding."""

    columns: np.ndarray | None  # `None` is all of them, in order. Each expert may have its own.
    groups: np.ndarray


@dataclass(frozen=True, eq=False)
class QuantizedParameter:
    """A `QuantizedWeight` of a model, for `size` devices. Its columns are in the order of their groups."""

    layout: Parameter
    matrices: tuple[Matrix, ...]  # For each of the layout's slices.
    size: int
    row_order: np.ndarray | None = None  # Of the rows within each slice, for each expert if there are any.

    @property
    def format(self) -> _Format:
        """The finest groups and the widest scales of its modules, so that it holds each exactly."""
        sizes = [matrix.group_size for matrix in self.matrices if matrix.group_size]
        if sizes and self.size > 1 and self.layout.shards_columns:
            sizes.append(self.layout.shape[-1] // self.size)  # A group that crosses a shard's edge is cut.
        dtypes = {matrix.scale_dtype for matrix in self.matrices}
        return _Format(
            is_fp8=self.matrices[0].format == "fp8",
            group_size=math.gcd(max(GROUP_SIZES), *sizes) if sizes else None,
            scale_dtype=dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32),
            has_zeros=any(matrix.has_zeros for matrix in self.matrices),
            activations=self.matrices[0].activations,
        )

    @property
    def whole(self) -> QuantizedWeight:
        """With shapes and dtypes in the place of arrays."""
        return _abstract(self.layout.shape, self.format)

    @property
    def shard(self) -> QuantizedWeight:
        """As `whole`, for one device."""
        return _abstract(self.layout.shard(0, self.size).shape, self.format)

    def build(self, devices: Mapping[int, Any], block_weights: int) -> list[QuantizedWeight]:
        """The shard of each rank, on its device. A block has about `block_weights` weights."""
        (leaves, structure), form = jax.tree.flatten(self.shard), self.format
        arrays = {
            rank: [transfer.zeros(leaf.shape, leaf.dtype, device) for leaf in leaves]
            for rank, device in devices.items()
        }
        opened: dict[Matrix, ReadRows] = {}
        for index, (whole, matrix) in enumerate(zip(self.layout.slices, self.matrices, strict=True)):
            if matrix not in opened:  # The slices of a fused module are read once.
                opened.clear()
                opened[matrix] = matrix.open()
            step = max(block_weights // whole.width // ROW_MULTIPLE, 1) * ROW_MULTIPLE
            for experts, (rank, device) in product(_expert_blocks(whole, step), devices.items()):
                shard = self.layout.shard(rank, self.size)
                top, part = shard.first_rows()[index]
                if not (part.rows and part.columns):
                    continue  # All padding, and zero scales make zero weights.
                rows = self._rows(whole, part, experts)
                order = None if matrix.order is None else matrix.order[experts]
                selection = jax.device_put(_select(matrix, order, part, shard.shape[-1], form), device)
                outer = (*(each.start for each in experts), *([index] if shard.is_stacked else []))
                for first in transfer.block_starts(rows.shape[-1], length := min(step, rows.shape[-1])):
                    arrays[rank] = _write(
                        jax.block_until_ready(arrays[rank]),
                        (*outer, (first if shard.is_stacked else top + first) // ROW_MULTIPLE),
                        opened[matrix](rows[..., first : first + length]),
                        len(part.rows) - first,
                        selection,
                        _Packer(matrix.decode, whole.width, form, bool(experts)),
                    )
        return [jax.tree.unflatten(structure, each) for each in jax.block_until_ready(list(arrays.values()))]

    def rounded(self, floats: jax.Array) -> QuantizedWeight:
        """From the plain weight, with the layout's rows. Its modules must come from `rounded_matrix`."""
        matrix, whole = self.matrices[0], self.layout.slices[0]
        selection = _select(matrix, None, whole, self.layout.shape[-1], self.format)
        return _round(floats, selection, _Packer(matrix.decode, whole.width, self.format))

    def _rows(self, whole: TensorSlice, part: TensorSlice, experts: tuple[slice, ...]) -> np.ndarray:
        """The indices that `ReadRows` takes for a device's part. Repeats of the last fill an octet."""
        rows = np.pad(np.arange(part.rows.start, part.rows.stop), (0, -len(part.rows) % ROW_MULTIPLE), "edge")
        if self.row_order is not None:
            rows = whole.rows.start + self.row_order[experts][..., rows - whole.rows.start]
        return rows + np.arange(whole.experts)[experts][:, None] * whole.shape[0] if experts else rows


def _expert_blocks(whole: TensorSlice, block_rows: int) -> list[tuple[slice, ...]]:
    """For each block, its index into an axis of experts. It is empty if there is no such axis."""
    if not whole.experts:
        return [()]
    most = max(block_rows // len(whole.rows), 1)
    count = ceil_div(whole.experts, ceil_div(whole.experts, most))  # So that blocks overlap the least.
    return [(slice(first, first + count),) for first in transfer.block_starts(whole.experts, count)]


def _select(
    matrix: Matrix, order: np.ndarray | None, part: TensorSlice, width: int, form: _Format
) -> _Selection:
    """`part.columns` count in the order of the groups, and padding follows them up to `width`."""
    starts = part.columns.start + np.arange(0, width, form.group_size or width)
    groups = (np.minimum(starts, part.width - 1) // (matrix.group_size or part.width)).astype(np.int32)
    if order is None and len(part.columns) == part.width == width:
        return _Selection(None, groups)
    order = np.arange(part.width, dtype=np.int32) if order is None else order
    columns = np.full((*order.shape[:-1], width), -1, np.int32)
    columns[..., : len(part.columns)] = order[..., part.columns.start : part.columns.stop]
    return _Selection(columns, groups)


@dataclass(frozen=True)
class _Packer:
    """Makes a `QuantizedWeight` of a block of a module's rows, of which the first `count` are no padding."""

    decode: Decode
    columns: int
    form: _Format
    has_experts: bool = False

    def __call__(self, block: Any, count: Any, selection: _Selection) -> QuantizedWeight:
        if not self.has_experts:
            return self._one(block, count, selection)
        axes: Any = (0 if selection.columns is not None and selection.columns.ndim == 2 else None, None)
        return jax.vmap(self._one, (0, None, _Selection(*axes)))(block, count, selection)

    def _one(self, block: Any, count: Any, selection: _Selection) -> QuantizedWeight:
        values, scales, zeros = self.decode(block, self.columns)
        scales = scales[:, selection.groups].astype(self.form.scale_dtype)
        scales = jnp.where(jnp.arange(len(scales))[:, None] < count, scales, 0)
        neutral = 0 if self.form.is_fp8 else DEFAULT_ZERO
        zeros = jnp.full(scales.shape, neutral, jnp.uint8) if zeros is None else zeros[:, selection.groups]
        if (columns := selection.columns) is not None:
            # Padding has the zero point's value. As bytes, so that XLA leaves fp8 as it is.
            padding = zeros[:, np.arange(len(columns)) // (self.form.group_size or len(columns))]
            chosen = jnp.where(columns[None] < 0, padding, values.view(jnp.uint8)[:, columns])
            values = chosen.view(values.dtype)
        zeros = zeros if self.form.has_zeros else None
        return QuantizedWeight.from_parts(values, scales, zeros, self.form.activations)


@partial(jax.jit, static_argnums=5, donate_argnums=0)
def _write(
    arrays: list[jax.Array], start: tuple[int, ...], block: Any, count: int, selection: Any, packer: _Packer
) -> list[jax.Array]:
    def write(array: jax.Array, leaf: jax.Array) -> jax.Array:
        leaf = leaf if leaf.ndim == array.ndim else jnp.expand_dims(leaf, -4)  # One of a stack's slices.
        return jax.lax.dynamic_update_slice(array, leaf, (*start, 0, 0))

    return list(map(write, arrays, jax.tree.leaves(packer(block, count, selection))))


@partial(jax.jit, static_argnums=2)
def _round(floats: jax.Array, selection: _Selection, packer: _Packer) -> QuantizedWeight:
    pack: Any = partial(packer, count=floats.shape[-2], selection=selection)
    for _ in floats.shape[:-2]:
        pack = jax.vmap(pack)
    return pack(floats)


@cache
def _abstract(shape: tuple[int, ...], form: _Format) -> QuantizedWeight:
    grid = (*shape[:-1], ceil_div(shape[-1], form.group_size))
    return jax.eval_shape(
        partial(QuantizedWeight.from_parts, activations=form.activations),
        jax.ShapeDtypeStruct(shape, jnp.float8_e4m3fn if form.is_fp8 else jnp.uint8),
        jax.ShapeDtypeStruct(grid, form.scale_dtype),
        jax.ShapeDtypeStruct(grid, jnp.uint8) if form.has_zeros else None,
    )
