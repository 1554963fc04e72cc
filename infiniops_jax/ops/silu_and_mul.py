from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Operand, Operator, as_leading_axis, row_by_row
from infiniops_jax.ops._checks import Checks


def silu_and_mul(input: Operand, *, implementation: str | None = None) -> jax.Array:
    """Gate the second half of each row by the first, as vLLM's `SiluAndMul` does.

    Computes `gate / (1 + exp(-gate)) * up` in float32, and rounds once.

    Args:
        input: `[..., 2 * width]`: the gate, then `up`. In float32, float16 or bfloat16.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `[..., width]`, in the dtype of `input`.
    """
    check = Checks("silu_and_mul")
    input = check.floats("input", input)
    check.require(
        input.ndim > 0 and input.shape[-1] % 2 == 0,
        f"`input` must be [..., 2 * width], got {list(input.shape)}",
    )
    return _OPERATOR(implementation, {"input": input})[0]


def _outputs(input: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*input.shape[:-1], input.shape[-1] // 2), input.dtype)]


def _definition(input: jax.Array) -> list[jax.Array]:
    gate, up = jnp.split(input.astype(jnp.float32), 2, -1)
    return [(jax.nn.silu(gate) * up).astype(input.dtype)]


_OPERATOR = Operator("silu_and_mul", _definition, _outputs, axes=row_by_row, batched=as_leading_axis("input"))
