from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Example, Operand, Operator, as_leading_axis, row_by_row, sharded
from infiniops_jax.ops._checks import Checks, is_weak, like


def rms_norm(
    input: Operand, weight: Operand | None, epsilon: float = 1e-6, *, implementation: str | None = None
) -> jax.Array:
    """Scale each row to unit root mean square, then by `weight`, as vLLM's `rms_norm` does.

    Computes `input * rsqrt(mean(input**2, -1) + epsilon) * weight` in float32, and rounds once.

    Args:
        input: `[..., hidden]`, in float32, float16 or bfloat16.
        weight: `[hidden]`, in the dtype of `input` or in float32, or `None` for ones.
        epsilon: Keeps an all-zero row finite. Static under `jit`.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        A new array with the shape and dtype of `input`.
    """
    check = Checks("rms_norm")
    input, weight = check_norm(check, input, weight)
    epsilon = check.static_float("epsilon", epsilon)
    return _OPERATOR(implementation, {"input": input, "weight": weight}, epsilon=epsilon)[0]


def check_norm(check: Checks, input: Any, weight: Any) -> tuple[jax.Array, jax.Array | None]:
    input = check.floats("input", input)
    check.require(input.ndim > 0, "`input` must be [..., hidden], got a scalar")
    if weight is not None:
        weight = check.array("weight", weight)
        weight = weight.astype(input.dtype) if is_weak(weight) else weight
        check.of_dtype("weight", weight, [input.dtype, jnp.dtype("float32")])
        check.shape("weight", weight, input.shape[-1:])
    return input, weight


def normalize(
    input: jax.Array, weight: jax.Array | None, epsilon: float, weight_offset: float | None = None
) -> list[jax.Array]:
    """Only `fuse` sets `weight_offset`."""
    x = input.astype(jnp.float32)
    x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)
    if weight is not None:
        weight = weight.astype(x.dtype)
        x *= weight if weight_offset is None else weight + weight_offset
    return [x.astype(input.dtype)]


_EXAMPLES = {
    "rms_norm": Example(
        lambda d: {"input": d.floats(4, 2, d.width), "weight": d.floats(d.width)},
        {"input": sharded(data=0, model=1)},
        (sharded(data=0, model=1),),
    ),
    "rms_norm_float32_weight": Example(
        lambda d: {"input": d.floats(4, d.width), "weight": d.floats(d.width, dtype="float32")},
        {"input": sharded(data=0)},
        (sharded(data=0),),
    ),
}

_OPERATOR = Operator(
    "rms_norm",
    normalize,
    lambda input, **_: like(input),
    axes=row_by_row,
    batched=as_leading_axis("input"),
    examples=_EXAMPLES,
)
