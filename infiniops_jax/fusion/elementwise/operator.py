"""The private operator that carries a program. Its struct is `csrc/ops/elementwise.h`."""

from typing import Any, NoReturn

import jax
from jax.extend.core import JaxprEqn

from infiniops_jax._primitive import Application, Operator
from infiniops_jax.fusion.elementwise.assembler import Program


def call_of(program: Program, last: JaxprEqn) -> JaxprEqn:
    """The equation that takes the place of a cluster's `last` one."""
    types: list[Any] = [var.aval for var in program.outputs]
    options = {
        "program": program.text.encode(),
        "types": tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types),
    }
    operands = {f"input{index}": var.aval for index, var in enumerate(program.inputs)}
    params = Application(_OPERATOR, None, operands, (), options).params
    return last.replace(
        primitive=_OPERATOR.primitive, params=params, invars=[*program.inputs], outvars=program.outputs
    )


def _has_no_definition(**_: Any) -> NoReturn:
    raise TypeError("elementwise: it is made only for a run's custom call. XLA gets the original equations.")


_OPERATOR = Operator("elementwise", _has_no_definition, lambda types, **_: types)
