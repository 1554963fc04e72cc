from typing import Any

import jax

from infiniops_jax._primitive import (
    Axes,
    Example,
    NoneForRefs,
    Operand,
    Operator,
    as_leading_axis,
    as_result,
    row_axes,
    sharded,
)
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops.rms_norm import check_norm, normalize


def fused_add_rms_norm(
    input: Operand,
    residual: Operand,
    weight: Operand | None,
    epsilon: float = 1e-6,
    *,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array] | NoneForRefs:
    """Add `input` to `residual` and normalise the sum, as vLLM's `fused_add_rms_norm` does.

    The norm sees the rounded sum, so this equals a separate add and `rms_norm`. Both operands are
    overwritten in place if they are Refs, are donated, or have no later use inside `jit`.

    Args:
        input: `[..., hidden]`, in float32, float16 or bfloat16.
        residual: With the shape and dtype of `input`.
        weight: `[hidden]`, in the dtype of `input` or in float32, or `None` for ones.
        epsilon: Keeps an all-zero row finite. Static under `jit`.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        The new `(input, residual)`: the normalised sum, and the sum. `None` if they are Refs.
    """
    check = Checks("fused_add_rms_norm")
    input, weight = check_norm(check, input, weight)
    residual = check.floats("residual", residual, input.dtype)
    check.shape("residual", residual, input.shape)
    results = _OPERATOR(
        implementation,
        {"input": input, "residual": residual, "weight": weight},
        written=("input", "residual"),
        epsilon=check.static_float("epsilon", epsilon),
    )
    return as_result(results)


def _definition(
    input: jax.Array,
    residual: jax.Array,
    weight: jax.Array | None,
    epsilon: float,
    weight_offset: float | None = None,
) -> list[jax.Array]:
    total = jax.lax.optimization_barrier(input + residual)  # Or XLA may skip the rounding.
    return [*normalize(total, weight, epsilon, weight_offset), total]


def _axes(input: Any, **_: Any) -> Axes:
    rows = (*row_axes(input.ndim - 1), None)
    return Axes({"residual": rows, "input": rows})


_EXAMPLES = {
    "fused_add_rms_norm": Example(
        lambda d: {
            "input": d.floats(4, d.width),
            "residual": d.floats(4, d.width),
            "weight": d.floats(d.width),
        },
        dict.fromkeys(("input", "residual"), sharded(data=0)),
        written=("input", "residual"),
    ),
}

_OPERATOR = Operator(
    "fused_add_rms_norm",
    _definition,
    axes=_axes,
    batched=as_leading_axis("input", "residual"),
    ignores={"residual": ("weight",)},
    examples=_EXAMPLES,
)
