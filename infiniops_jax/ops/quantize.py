import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from infiniops_jax._primitive import read
from infiniops_jax.ops import _packing
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._packing import CHUNK_COLUMNS, DEFAULT_ZERO, FP8, GROUP_SIZES, LARGEST_INT4, ceil_div
from infiniops_jax.ops._weight_sharding import keeps_sharding
from infiniops_jax.ops.quantized_weight import QuantizedWeight, check_activations, packed

_LARGEST_FP8 = float(jnp.finfo(FP8).max)
# A weight this many steps above zero still rounds to 7 once its scale has been rounded to bfloat16.
_MOST_STEPS_UP = 7.4


def quantize(
    weight: ArrayLike, format: str, *, group_size: int | None = 128, activations: str | None = None
) -> QuantizedWeight:
    """Round a weight to the nearest int4 or fp8 values, for `gemm`. It can be traced.

    int4 is symmetric, with a scale in the dtype of `weight` for each group. fp8 is float8_e4m3fn, with
    a float32 scale for each output channel, which takes the channel's largest magnitude to 448.

    Args:
        weight: `[..., out, in]`, in float32, float16 or bfloat16.
        format: `"int4"` or `"fp8"`.
        group_size: For int4, the inputs that share a scale: 32, 64, 128, or `None` or -1 for a whole row.
            The last group may be partial. fp8 has no groups.
        activations: For fp8, `"fp8"` allows a kernel to round each row of `a` to fp8 too.
    """
    check = Checks("quantize")
    array = read(check.floats("weight", weight))
    check.require(array.ndim >= 2, f"`weight` must be [..., out, in], got {list(array.shape)}")
    check.require(format in ("int4", "fp8"), f'`format` must be "int4" or "fp8", got {format!r}')
    check_activations(check, activations, format == "fp8")
    size = -1 if group_size is None else check.static_int("group_size", group_size)
    columns = array.shape[-1]
    check.require(
        size in (*GROUP_SIZES, -1, columns),
        f"`group_size` must be 32, 64, 128, or None or -1 for a whole row, got {size}",
    )
    if format == "fp8":
        is_default = size in (GROUP_SIZES[-1], -1, columns)
        check.require(is_default, f"fp8 has a scale for each row and takes no `group_size`, got {size}")
        return _to_fp8(array, activations=activations)
    return _to_int4(array, group_size=size if 0 < size < columns else None)


@functools.partial(jax.jit, static_argnames="group_size")
@keeps_sharding
def _to_int4(weight: jax.Array, *, group_size: int | None) -> QuantizedWeight:
    columns = weight.shape[-1]
    above, below = _extremes(weight, group_size)
    # There are 8 steps below zero and 7 above, so the scale's sign gives the 8 to the longer side.
    step = jnp.maximum(jnp.maximum(above, below) / DEFAULT_ZERO, jnp.minimum(above, below) / _MOST_STEPS_UP)
    # Without the barrier, XLA may divide by the scales before they are rounded.
    scales = jax.lax.optimization_barrier(jnp.where(above > below, -step, step).astype(weight.dtype))
    steps = jnp.round(_in_units(weight, _packing.spread(scales, group_size or columns, columns, -1)))
    return packed((steps + DEFAULT_ZERO).clip(0, LARGEST_INT4).astype(jnp.uint8), scales, None)


@functools.partial(jax.jit, static_argnames="activations")
@keeps_sharding
def _to_fp8(weight: jax.Array, *, activations: str | None) -> QuantizedWeight:
    scales = jnp.maximum(*_extremes(weight, None)) / _LARGEST_FP8
    values = _in_units(weight, scales).clip(-_LARGEST_FP8, _LARGEST_FP8).astype(FP8)
    return packed(values, scales, None, activations=activations)


def _extremes(weight: jax.Array, group_size: int | None) -> tuple[jax.Array, jax.Array]:
    """How far each group reaches above zero and below it, in float32."""
    # Chunks come first, since padding the weight itself to whole groups would copy it.
    chunks = ceil_div(weight.shape[-1], CHUNK_COLUMNS)
    by_chunk = _packing.in_groups(weight, chunks, CHUNK_COLUMNS)
    size = group_size // CHUNK_COLUMNS if group_size else chunks
    groups = ceil_div(chunks, size) if group_size else 1
    above, below = (
        _packing.in_groups(reach.astype(jnp.float32), groups, size).max(-1, initial=0)
        for reach in (by_chunk.max(-1), -by_chunk.min(-1))
    )
    return above, below


def _in_units(weight: jax.Array, scales: jax.Array) -> jax.Array:
    """In float32. Only weights of 0, or next to it, have a scale of 0."""
    return weight.astype(jnp.float32) / jnp.where(scales == 0, 1, scales).astype(jnp.float32)
