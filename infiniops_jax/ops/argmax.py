from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import (
    Axes,
    Example,
    Operand,
    Operator,
    as_leading_axis,
    read,
    row_axes,
    sharded,
    with_auto_axes,
)
from infiniops_jax.ops._checks import Checks


def argmax(
    input: Operand, dim: int | None = None, keepdim: bool = False, *, implementation: str | None = None
) -> jax.Array:
    """Find the index of the largest value, as `torch.argmax` does.

    Ties go to the lowest index. NaN beats everything, and the first NaN wins.

    Args:
        input: In float32, float16 or bfloat16.
        dim: The axis to search, or `None` for the flattened array. Any but the last is transposed first.
        keepdim: Keep the searched axes, with size 1.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        int32 indices, or int64 with x64 on.
    """
    check = Checks("argmax")
    input = read(check.floats("input", input))
    if dim is not None:
        dim, rank = check.static_int("dim", dim), max(input.ndim, 1)
        check.require(-rank <= dim < rank, f"`dim` must be from {-rank} to {rank - 1}, got {dim}")
    if dim is None or input.ndim == 0:
        whole = jax.typeof(input).sharding.update(spec=jax.P())  # Few sharded arrays can be flattened.
        rows, searched = with_auto_axes(jnp.ravel, whole)(input), tuple(range(input.ndim))
    else:
        rows, searched = jnp.moveaxis(input, dim, -1), (dim,)
    check.require(
        rows.shape[-1] > 0, f"the searched axis of `input` must not be empty, got {list(input.shape)}"
    )
    dtype = jax.dtypes.canonicalize_dtype(jnp.int64)
    check.require(rows.shape[-1] <= jnp.iinfo(dtype).max, f"searching {rows.shape[-1]} values needs x64 on")
    (indices,) = _OPERATOR(implementation, {"input": rows}, dtype=dtype.name)
    return jnp.expand_dims(indices, searched) if check.static_flag("keepdim", keepdim) else indices


# Only `fuse` sets `with_logprobs`, which adds each index's log-probability as a second result.
def _outputs(input: Any, dtype: str, with_logprobs: bool = False) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(input.shape[:-1], each) for each in (dtype, "float32")[: 1 + with_logprobs]]


def first_largest(input: jax.Array, dtype: str) -> jax.Array:
    # jnp.argmax alone may give a later NaN on a GPU.
    is_nan = jnp.isnan(input)
    return jnp.where(is_nan.any(-1), is_nan.argmax(-1), input.argmax(-1)).astype(dtype)


def _definition(input: jax.Array, dtype: str, with_logprobs: bool = False) -> list[jax.Array]:
    return [first_largest(input, dtype), *([jax.nn.log_softmax(input).max(-1)] if with_logprobs else [])]


def _axes(input: Any, with_logprobs: bool = False, **_: Any) -> Axes:
    rows = row_axes(input.ndim - 1)
    return Axes({"input": (*rows, None)}, [rows] * (1 + with_logprobs))


_EXAMPLES = {
    "argmax": Example(
        lambda d: {"input": d.floats(4, d.width + 1, 2), "dim": 1},
        {"input": sharded(data=0, model=2)},
        (sharded(data=0, model=1),),
    ),
}

_OPERATOR = Operator(
    "argmax", _definition, _outputs, axes=_axes, batched=as_leading_axis("input"), examples=_EXAMPLES
)
