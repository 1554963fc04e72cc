"""Gives a norm the work of `1 + weight.astype(float32)`, which is how Gemma scales its rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from infiniops_jax._primitive import application_of, operator_of


def fold_weight_offsets(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """It leaves the sum in the list, for whatever else reads that."""
    makers = {var: equation for equation in equations for var in equation.outvars}
    return [
        _with_offset(equation, makers) if _is_weighted_norm(equation) else equation for equation in equations
    ]


def _is_weighted_norm(equation: JaxprEqn) -> bool:
    operator = operator_of(equation)
    if not operator or operator.name not in ("rms_norm", "fused_add_rms_norm"):
        return False
    return "weight" in application_of(equation).given and "weight_offset" not in equation.params


def _with_offset(norm: JaxprEqn, makers: Mapping[Var, JaxprEqn]) -> JaxprEqn:
    def terms_of(atom: Any, primitive: str) -> list[Any]:
        maker = makers.get(atom) if isinstance(atom, Var) else None
        return list(maker.invars) if maker and maker.primitive.name == primitive else []

    operands: list[Any] = list(norm.invars)
    input, scale = operands[0], operands[-1]
    terms = sorted(terms_of(scale, "add"), key=_is_constant)
    # The kernels add in float32, so they would not round a 16-bit sum.
    if scale.aval.dtype != jnp.float32 or [_is_constant(term) for term in terms] != [False, True]:
        return norm
    weight, offset = terms
    for narrow in terms_of(weight, "convert_element_type"):
        weight = narrow if narrow.aval.dtype == input.aval.dtype else weight
    if weight.aval.shape != scale.aval.shape:
        return norm
    return norm.replace(
        invars=[*operands[:-1], weight], params={**norm.params, "weight_offset": float(offset.val)}
    )


def _is_constant(atom: Any) -> bool:
    return isinstance(atom, Literal) and jnp.shape(atom.val) == () and math.isfinite(atom.val)
