"""What `silu_and_mul` and the GELU operators have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Example, Operand, Operator, as_leading_axis, row_by_row, sharded
from infiniops_jax.ops._checks import Checks


def gated_operator(name: str, activation: Callable[[jax.Array], jax.Array]) -> Operator:
    """The operator that computes `activation(gate) * up` in float32."""

    def definition(input: jax.Array) -> list[jax.Array]:
        gate, up = jnp.split(input.astype(jnp.float32), 2, -1)
        return [(activation(gate) * up).astype(input.dtype)]

    rows = sharded(data=0, model=1)
    example = Example(lambda d: {"input": d.floats(4, 2, d.width)}, {"input": rows}, (rows,))
    return Operator(
        name,
        definition,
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
