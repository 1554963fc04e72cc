"""The packed layout of quantised weights, which `csrc/ops/quantized_gemm.h` defines.

`words` is uint32 `[..., octets, chunks, 32 or 64]`, for int4 or fp8. `table` is `[..., octets, groups, 8]`
with a scale for each row of an octet, or `[..., octets, groups, 16]` if the rows' zeros follow.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FP8 = jnp.dtype(jnp.float8_e4m3fn)
OCTET_ROWS, CHUNK_COLUMNS, CELL_WORDS = 8, 32, 32
GROUP_SIZES = (32, 64, 128)
DEFAULT_ZERO, LARGEST_INT4 = 8, 15

_ROW_WORDS = CELL_WORDS // OCTET_ROWS
# Value `8p + 2t + e` of a cell's row starts at bit `shifts[p, e]` of the row's word `t`.
_INT4_SHIFTS = np.array([[0, 16], [4, 20], [8, 24], [12, 28]], np.uint32)
_FP8_SHIFTS = np.array([[0, 8], [16, 24]], np.uint32)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def is_fp8(words: Any) -> bool:
    return words.shape[-1] == 2 * CELL_WORDS


def has_zeros(table: Any) -> bool:
    return table.shape[-1] == 2 * OCTET_ROWS


def group_size_of(columns: int, groups: int) -> int | None:
    """The size that makes so many groups of a row, if any does. One group spans the padded row."""
    if groups == 1:
        return columns + -columns % CHUNK_COLUMNS
    return next((size for size in GROUP_SIZES if ceil_div(columns, size) == groups), None)


def can_cut_rows(words: Any, table: Any) -> bool:
    """A row with one scale can be cut at any chunk, and others only between groups of one size."""
    columns, groups = words.shape[-2] * CHUNK_COLUMNS, table.shape[-2]
    if groups == 1:
        return columns > CHUNK_COLUMNS
    return groups * (group_size_of(columns, groups) or 0) == columns


def pad_end(array: jax.Array, *amounts: int, value: Any = 0) -> jax.Array:
    """Lengthen the last axes by these amounts."""
    if not any(amounts):
        return array
    widths = [(0, 0)] * (array.ndim - len(amounts)) + [(0, amount) for amount in amounts]
    return jnp.pad(array, widths, constant_values=jnp.asarray(value, array.dtype))


def in_groups(array: jax.Array, groups: int, size: int) -> jax.Array:
    """`[..., groups, size]`, from `[..., columns]`. Zeros fill a partial group."""
    return pad_end(array, groups * size - array.shape[-1]).reshape(*array.shape[:-1], groups, size)


def spread(array: jax.Array, times: int, length: int, axis: int) -> jax.Array:
    """Repeat each entry along a negative axis, and cut the result to `length`."""
    axis += array.ndim
    # `jnp.repeat` refuses an axis that is sharded explicitly.
    copies = jnp.repeat(jnp.expand_dims(array, axis + 1), times, axis + 1)
    return jax.lax.slice_in_dim(jax.lax.collapse(copies, axis, axis + 2), 0, length, axis=axis)


def pack(values: jax.Array, scales: jax.Array, zeros: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The words and the table, from `[..., rows, columns]` values and `[..., rows, groups]` of the rest."""
    rows, columns = values.shape[-2:]
    more_rows, more_columns = -rows % OCTET_ROWS, -columns % CHUNK_COLUMNS
    if more_columns:  # They hold the zero point, so their weights are 0. Added rows have a scale of 0.
        default = 0 if values.dtype == FP8 else DEFAULT_ZERO
        values = pad_end(values, more_columns, value=default)
        if zeros is not None:
            values = jnp.where(np.arange(values.shape[-1]) < columns, values, zeros[..., -1:])
    words = _pack_words(pad_end(values, more_rows, 0))
    table = _by_octet(pad_end(scales, more_rows, 0))
    if zeros is not None:
        table = jnp.concatenate([table, _by_octet(pad_end(zeros, more_rows, 0)).astype(table.dtype)], -1)
    if is_fp8(words):  # The kernels decode a NaN as a number, so the scale has to carry it.
        table = jnp.where(_groups_with_nan(words, table.shape[-2]), jnp.nan, table)
    return words, table


def unpack_values(words: jax.Array, row: jax.Array | None = None) -> jax.Array:
    """`[..., rows, columns]` with the padding, as uint8 or fp8. With `row`, only that row of each octet."""
    *outer, octets, chunks, size = words.shape
    shifts, mask = (_FP8_SHIFTS, 0xFF) if is_fp8(words) else (_INT4_SHIFTS, 0xF)
    cells = words.reshape(*outer, octets, chunks * size // CELL_WORDS, OCTET_ROWS, _ROW_WORDS)
    cells = _of_row(cells, row, -2)
    by_row = cells.swapaxes(-2, -3)[..., None, :, None]
    codes = (by_row >> jax.lax.broadcast_to_rank(shifts[:, None], by_row.ndim)) & mask
    codes = codes.astype(jnp.uint8).reshape(*outer, octets * cells.shape[-2], chunks * CHUNK_COLUMNS)
    return jax.lax.bitcast_convert_type(codes, FP8) if is_fp8(words) else codes


def unpack_table(table: jax.Array, row: jax.Array | None = None) -> tuple[jax.Array, jax.Array | None]:
    """The scales and any zeros, each `[..., rows, groups]` with the padding, in the table's dtype."""
    halves = _of_row(table.reshape(*table.shape[:-1], 1 + has_zeros(table), OCTET_ROWS), row, -1)
    return _by_row(halves[..., 0, :]), _by_row(halves[..., 1, :]) if has_zeros(table) else None


def dequantize(words: jax.Array, table: jax.Array, row: jax.Array | None = None) -> jax.Array:
    """The weights in float32, with the padding. With `row`, only that row of each octet."""
    values = unpack_values(words, row).astype(jnp.float32)
    columns = values.shape[-1]
    size = group_size_of(columns, table.shape[-2]) or 0
    scales, zeros = jax.tree.map(
        lambda by_group: spread(by_group.astype(jnp.float32), size, columns, -1), unpack_table(table, row)
    )
    if not is_fp8(words):
        values -= DEFAULT_ZERO if zeros is None else zeros
    return values * scales


def _of_row(array: jax.Array, row: jax.Array | None, axis: int) -> jax.Array:
    if row is None:
        return array
    return jax.lax.dynamic_slice_in_dim(array, row, 1, array.ndim + axis, allow_negative_indices=False)


def _pack_words(values: jax.Array) -> jax.Array:
    *outer, rows, columns = values.shape
    shifts, cells_in_chunk = (_FP8_SHIFTS, 2) if values.dtype == FP8 else (_INT4_SHIFTS, 1)
    octets, chunks = rows // OCTET_ROWS, columns // CHUNK_COLUMNS
    codes = jax.lax.bitcast_convert_type(values, jnp.uint8)
    codes = codes.reshape(*outer, octets, OCTET_ROWS, chunks * cells_in_chunk, len(shifts), _ROW_WORDS, 2)
    # Slices fuse into one pass. A sum over `p` and `e` may first widen every value to 32 bits.
    fields = (codes[..., p, :, e].astype(jnp.uint32) << shifts[p, e] for p, e in np.ndindex(shifts.shape))
    words = functools.reduce(operator.or_, fields).swapaxes(-2, -3)
    return words.reshape(*outer, octets, chunks, cells_in_chunk * CELL_WORDS)


def _groups_with_nan(words: jax.Array, groups: int) -> jax.Array:
    """Booleans in the shape of the table."""
    chunks = words.shape[-2]
    # A NaN is a byte whose low seven bits are all set, so adding 1 to those carries into the eighth.
    carries = ((words & 0x7F7F7F7F) + 0x01010101) & np.uint32(0x80808080)
    by_chunk = carries.reshape(*words.shape[:-1], 2, OCTET_ROWS, _ROW_WORDS).any((-3, -1))
    size = (group_size_of(chunks * CHUNK_COLUMNS, groups) or 0) // CHUNK_COLUMNS
    return in_groups(by_chunk.mT, groups, size).any(-1).mT


def _by_octet(array: jax.Array) -> jax.Array:
    *outer, rows, groups = array.shape
    return array.reshape(*outer, rows // OCTET_ROWS, OCTET_ROWS, groups).mT


def _by_row(array: jax.Array) -> jax.Array:
    *outer, octets, groups, rows = array.shape
    return array.mT.reshape(*outer, octets * rows, groups)
