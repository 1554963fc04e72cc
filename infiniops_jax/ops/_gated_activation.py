"""What `silu_and_mul`, the GELU operators and `fused_experts` have in common."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Example, Operand, Operator, as_leading_axis, row_by_row, sharded
from infiniops_jax.ops._checks import Checks


def _gelu(gate: jax.Array) -> jax.Array:
    # Through erfc, since 1 + erf cancels for a negative gate.
    return gate * (0.5 * jax.lax.erfc(-math.sqrt(0.5) * gate))


def _gelu_tanh(gate: jax.Array) -> jax.Array:
    # The factor is 0 or 1 well before 20. Unclipped, the cube would overflow and the derivative be NaN.
    x = jnp.clip(gate, -20, 20)
    # 1 + tanh(u) cancels for a negative gate, and equals 2 * sigmoid(2 * u).
    return gate * jax.nn.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


# In the order of `Activation` in `csrc/ops/gated_activation.h`.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def gated(input: jax.Array, activation: str) -> jax.Array:
    """`activation(gate) * up`, computed in float32."""
    gate, up = jnp.split(input.astype(jnp.float32), 2, -1)
    return (ACTIVATIONS[activation](gate) * up).astype(input.dtype)


def gated_operator(activation: str) -> Operator:
    name = f"{activation}_and_mul"
    rows = sharded(data=0, model=1)
    example = Example(lambda d: {"input": d.floats(4, 2, d.width)}, {"input": rows}, (rows,))
    return Operator(
        name,
        lambda input: [gated(input, activation)],
        _outputs,
        axes=row_by_row,
        batched=as_leading_axis("input"),
        examples={name: example},
    )


def apply_gated(operator: Operator, input: Operand, implementation: str | None) -> jax.Array:
    check = Checks(operator.name)
    input = check.floats("input", input)
    check.require(
        input.ndim > 0 and input.shape[-1] % 2 == 0,
        f"`input` must be [..., 2 * width], got {list(input.shape)}",
    )
    return operator(implementation, {"input": input})[0]


def _outputs(input: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*input.shape[:-1], input.shape[-1] // 2), input.dtype)]
