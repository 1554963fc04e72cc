from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Axes, Example, Operand, Operator, as_leading_axis, row_axes, sharded
from infiniops_jax.ops._checks import Checks


def topk_softmax(
    gating_output: Operand, topk: int, renormalize: bool = False, *, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Route each token to its best experts, as vLLM's `topk_softmax` does.

    Experts are ranked by their logits. NaN beats everything, and ties go to the lowest index.

    Args:
        gating_output: The router's logits, `[..., experts]`, in float32, float16 or bfloat16.
        topk: How many experts each token gets. It is static under `jit`, as is `renormalize`.
        renormalize: Take the softmax over the chosen experts alone, so that their weights sum to 1.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `(topk_weights, topk_ids)`, float32 and int32 `[..., topk]`, best first.
    """
    check = Checks("topk_softmax")
    gating_output = check.floats("gating_output", gating_output)
    check.require(gating_output.ndim > 0, "`gating_output` must be [..., experts], got []")
    topk, experts = check.static_int("topk", topk), gating_output.shape[-1]
    check.require(1 <= topk <= experts, f"`topk` must be from 1 to the {experts} experts, got {topk}")
    weights, ids = _OPERATOR(
        implementation,
        {"gating_output": gating_output},
        slots=(topk,),
        renormalize=check.static_flag("renormalize", renormalize),
    )
    return weights, ids


def _outputs(gating_output: Any, slots: tuple[int], **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(gating_output.shape[:-1] + slots, dtype) for dtype in ("float32", "int32")]


def _ranks(logits: jax.Array) -> jax.Array:
    """Integers in the order of the logits. `top_k` on floats would rank -0 below 0, and NaN by its sign."""
    bits = jax.lax.bitcast_convert_type(logits, jnp.int32)
    largest = jnp.iinfo(jnp.int32).max
    return jnp.where(jnp.isnan(logits), largest, jnp.where(bits < 0, -(bits & largest), bits))


def _definition(gating_output: jax.Array, slots: tuple[int], renormalize: bool) -> list[jax.Array]:
    logits = gating_output.astype(jnp.float32)
    _, ids = jax.lax.top_k(_ranks(jax.lax.stop_gradient(logits)), *slots)
    if renormalize:
        return [jax.nn.softmax(jnp.take_along_axis(logits, ids, -1)), ids]
    return [jnp.take_along_axis(jax.nn.softmax(logits), ids, -1), ids]


def _axes(gating_output: Any, **_: Any) -> Axes:
    rows = (*row_axes(gating_output.ndim - 1), None)
    return Axes({"gating_output": rows}, [rows, rows])


_EXAMPLES = {
    "topk_softmax": Example(
        lambda d: {"gating_output": d.floats(4, 2, 12), "topk": 3},
        {"gating_output": sharded(data=0, model=1)},
        (sharded(data=0, model=1),) * 2,
    ),
}

_OPERATOR = Operator(
    "topk_softmax",
    _definition,
    _outputs,
    axes=_axes,
    batched=as_leading_axis("gating_output"),
    examples=_EXAMPLES,
)
