import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from infiniops_jax._primitive import is_tracing, read
from infiniops_jax.ops import _packing
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._packing import CHUNK_COLUMNS, FP8, OCTET_ROWS, ceil_div
from infiniops_jax.ops._weight_sharding import keeps_sharding

_BLOCK_ROWS = 128

Parts = tuple[jax.Array, jax.Array, jax.Array | None]


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """An `[..., out, in]` weight in int4 or fp8, which `gemm` and `fused_experts` take.

    Make one with `quantize` or `from_parts`. It is a pytree of two packed arrays, whose layout is private.
    Their axes line up with `[..., out, in]`, so a tree map can stack, index and shard it.
    """

    values: jax.Array
    scales: jax.Array
    # No static field holds a size, so that it stays right for a shard, a layer or a stack of the leaves.
    activations: str | None = _static(None)
    padding: tuple[int, int] = _static((0, 0))  # The rows and columns that packing added.
    block_rows: int | None = _static(1)  # The rows that shared a scale in the parts. `None` is all.
    # The size of a group and that of a partial last one, or 0. They show a cut that splits a group.
    grouping: tuple[int, int] | None = _static(None)

    @classmethod
    def from_parts(
        cls,
        values: ArrayLike,
        scales: ArrayLike,
        zeros: ArrayLike | None = None,
        activations: str | None = None,
    ) -> "QuantizedWeight":
        """Pack the weight `(values - zeros) * scales`. It can be traced.

        Args:
            values: `[..., out, in]`, as uint8 from 0 to 15 for int4, or as float8_e4m3fn.
            scales: `[..., row blocks, column blocks]`, in float32, float16 or bfloat16. A block has 1, 128
                or all of the rows, and 32, 64, 128 or all of the columns. The last may be partial.
            zeros: For int4, uint8 from 0 to 15 in the shape of `scales`. They are 8 if absent.
            activations: For fp8, `"fp8"` allows a kernel to round each row of `a` to fp8 too.
        """
        check = Checks("QuantizedWeight.from_parts")
        codes = check.of_dtype("values", read(check.array("values", values)), [jnp.dtype(jnp.uint8), FP8])
        check.require(codes.ndim >= 2, f"`values` must be [..., out, in], got {list(codes.shape)}")
        check_activations(check, activations, codes.dtype == FP8)
        factors = read(check.floats("scales", scales))
        block_rows = _check_blocks(check, factors, codes.shape)
        points = None
        if zeros is not None:
            check.require(codes.dtype != FP8, "`zeros` must be None for fp8 values, got an array")
            points = check.of_dtype("zeros", read(check.array("zeros", zeros)), [jnp.dtype(jnp.uint8)])
            check.shape("zeros", points, factors.shape)
            _check_int4(check, "zeros", zeros)
        if codes.dtype != FP8:
            _check_int4(check, "values", values)
        return packed(codes, factors, points, activations=activations, block_rows=block_rows)

    def parts(self) -> Parts:
        """`(values, scales, zeros)` as `from_parts` took them. With `activations`, it is the stored form."""
        check_leaves(Checks("QuantizedWeight.parts"), "self", self)
        weight = self
        # A tree map can join or cut blocks, and then only a scale for each row describes the weight.
        is_known = not (is_tracing() or isinstance(self.scales, jax.core.Tracer))
        if self.block_rows != 1 and is_known and not _has_whole_blocks(self):
            weight = dataclasses.replace(self, block_rows=1)
        return _parts(weight)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weight as an `[..., out, in]` array, computed in float32 and rounded to `dtype`."""
        is_float = jnp.issubdtype(dtype, jnp.floating)
        check = Checks("QuantizedWeight.dequantize")
        check.require(is_float, f"`dtype` must be a float dtype, got {jnp.dtype(dtype)}", TypeError)
        check_leaves(check, "self", self)
        return _dequantize(self, dtype=jnp.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, octets, chunks, _ = self.values.shape
        return (*outer, octets * OCTET_ROWS - self.padding[0], chunks * CHUNK_COLUMNS - self.padding[1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes, scales and zeros included."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in (self.values, self.scales))

    def __repr__(self) -> str:
        if _fault(self):  # Such as a tree of shardings.
            return f"QuantizedWeight(values={self.values!r}, scales={self.scales!r})"
        groups = self.scales.shape[-2]
        facts = [
            f"{'fp8' if _packing.is_fp8(self.values) else 'int4'}{list(self.shape)}",
            f"group_size={None if groups == 1 else _packing.group_size_of(self.shape[-1], groups)}",
            f"scales={self.scales.dtype}",
            *(["zeros=True"] if _packing.has_zeros(self.scales) else []),
            *([f"activations={self.activations!r}"] if self.activations else []),
        ]
        return f"QuantizedWeight({', '.join(facts)})"


def check_activations(check: Checks, activations: object, is_fp8: bool) -> None:
    need = 'None or "fp8"' if is_fp8 else "None for int4"
    is_allowed = activations is None or (is_fp8 and isinstance(activations, str) and activations == "fp8")
    check.require(is_allowed, f"`activations` must be {need}, got {activations!r}")


def check_weight(check: Checks, name: str, weight: Any, dtype: DTypeLike) -> jax.Array | QuantizedWeight:
    """An argument that is either an array in `dtype` or a quantised weight."""
    if not isinstance(weight, QuantizedWeight):
        return check.floats(name, weight, dtype)
    check_leaves(check, name, weight)
    if 0 in weight.shape:  # There is nothing to decode.
        return jnp.zeros(weight.shape, dtype)
    values = check.array(f"{name}.values", weight.values)
    return dataclasses.replace(weight, values=values, scales=check.floats(f"{name}.scales", weight.scales))


def check_leaves(check: Checks, name: str, weight: QuantizedWeight) -> None:
    """A tree map or a sharding can leave the two leaves at odds."""
    fault = _fault(weight)
    check.require(not fault, f"`{name}` is not a packed weight: {fault}")


def _fault(weight: QuantizedWeight) -> str | None:
    words, table = weight.values, weight.scales
    if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in (words, table)):
        return f"its leaves must be arrays, got {type(words).__name__} and {type(table).__name__}"
    if words.dtype != jnp.uint32:
        return f"its packed values must be uint32, got {words.dtype}"
    is_int4 = words.shape[-1:] == (_packing.CELL_WORDS,)
    if (
        len(words.shape) >= 3
        and (is_int4 or _packing.is_fp8(words))
        and table.shape[:-2] == words.shape[:-2]
        and (table.shape[-1] == OCTET_ROWS or (is_int4 and _packing.has_zeros(table)))
        and _has_its_groups(weight.grouping, words.shape[-2] * CHUNK_COLUMNS, table.shape[-2])
    ):
        return None
    return (
        "its packed values and scales must cover the same rows and whole groups, "
        f"got {list(words.shape)} and {list(table.shape)}"
    )


def _has_its_groups(grouping: tuple[int, int] | None, columns: int, groups: int) -> bool:
    if grouping is None:
        return _packing.group_size_of(columns, groups) is not None
    size, partial = grouping
    return ceil_div(columns, size) == groups and columns % size == partial


def _check_blocks(check: Checks, scales: jax.Array, shape: tuple[int, ...]) -> int | None:
    """Returns `block_rows`."""
    *outer, rows, columns = shape
    check.shape("scales", scales, [*outer, "row blocks", "column blocks"])
    by_count = {ceil_div(rows, _BLOCK_ROWS): _BLOCK_ROWS, 1: None, rows: 1}
    group_counts = {1, *(ceil_div(columns, size) for size in _packing.GROUP_SIZES)}
    check.require(
        scales.shape[-2] in by_count and scales.shape[-1] in group_counts,
        f"for `values` of {list(shape)}, `scales` must have {' or '.join(map(str, sorted(by_count)))} row "
        f"blocks and {' or '.join(map(str, sorted(group_counts)))} column blocks, got {list(scales.shape)}",
    )
    return by_count[scales.shape[-2]]


def _check_int4(check: Checks, name: str, array: Any) -> None:
    is_known = isinstance(array, jax.Array) and not (isinstance(array, jax.core.Tracer) or is_tracing())
    if (is_known or isinstance(array, np.ndarray)) and array.size:
        check.in_range(name, np.asarray(array.max()), 0, _packing.LARGEST_INT4)


@functools.partial(jax.jit, static_argnames=("activations", "block_rows"))
@keeps_sharding
def packed(
    values: jax.Array,
    scales: jax.Array,
    zeros: jax.Array | None,
    *,
    activations: str | None = None,
    block_rows: int | None = 1,
) -> QuantizedWeight:
    """`from_parts` without its checks."""
    rows, columns = values.shape[-2:]
    scales, zeros = jax.tree.map(lambda x: _packing.spread(x, block_rows or rows, rows, -2), (scales, zeros))
    padding = (-rows % OCTET_ROWS, -columns % CHUNK_COLUMNS)
    size = _packing.group_size_of(columns, scales.shape[-1]) if scales.shape[-1] > 1 else None
    grouping = (size, (columns + padding[1]) % size) if size else None
    return QuantizedWeight(*_packing.pack(values, scales, zeros), activations, padding, block_rows, grouping)


@jax.jit
@keeps_sharding
def _parts(weight: QuantizedWeight) -> Parts:
    rows, columns = weight.shape[-2:]
    scales, zeros = jax.tree.map(
        lambda by_row: _of_blocks(by_row[..., :rows, :], weight.block_rows),
        _packing.unpack_table(weight.scales),
    )
    values = _packing.unpack_values(weight.values)[..., :rows, :columns]
    return values, scales, None if zeros is None else zeros.astype(jnp.uint8)


def _of_blocks(by_row: jax.Array, block_rows: int | None) -> jax.Array:
    if block_rows is None:
        return by_row[..., :1, :] if by_row.shape[-2] else _packing.pad_end(by_row, 1, 0)
    return jax.lax.slice_in_dim(by_row, 0, None, block_rows, by_row.ndim - 2)


@jax.jit
@keeps_sharding
def _has_whole_blocks(weight: QuantizedWeight) -> jax.Array:
    rows = weight.shape[-2]

    def is_repeated(padded: jax.Array) -> jax.Array:
        by_row = padded[..., :rows, :]
        firsts = _packing.spread(_of_blocks(by_row, weight.block_rows), weight.block_rows or rows, rows, -2)
        return jnp.array_equal(by_row, firsts, equal_nan=True)

    return jnp.stack([*map(is_repeated, jax.tree.leaves(_packing.unpack_table(weight.scales)))]).all()


@functools.partial(jax.jit, static_argnames="dtype")
@keeps_sharding
def _dequantize(weight: QuantizedWeight, *, dtype: np.dtype) -> jax.Array:
    rows, columns = weight.shape[-2:]
    return _packing.dequantize(weight.values, weight.scales)[..., :rows, :columns].astype(dtype)
