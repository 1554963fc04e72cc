"""Puts the equations of a call in its place, where that may let a run go on."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from infiniops_jax._primitive import application_of, operator_of
from infiniops_jax._primitive.jax_internals import (
    derivative_call_body,
    is_derivative_call,
    is_plain_jit,
    jit_body,
)
from infiniops_jax.fusion.elementwise import is_elementwise_primitive
from infiniops_jax.fusion.jaxprs import Atom, opened, renamed
from infiniops_jax.fusion.views import is_view

RUN_NAME = "infiniops_run"

_with_operators: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def inlined(
    jaxpr: Jaxpr, *, keeps_derivatives: bool, opens: Callable[[JaxprEqn], bool] = lambda _: False
) -> tuple[list[JaxprEqn], list[Atom]]:
    """Its equations and outputs. To keep derivatives is to leave `checkpoint` and `custom_jvp` whole.

    An operator that `runs_as` another gives way to that one if `opens` says so.
    """
    equations: list[JaxprEqn] = []

    def add_body(body: Jaxpr, names: dict[Var, Atom], is_copy: bool) -> list[Atom]:
        for original in body.eqns:
            equation = original.replace(invars=renamed(original.invars, names))
            if (called := _body_to_inline(equation, keeps_derivatives, opens)) is not None:
                results = add_body(opened(called), _arguments(called, equation), is_copy=True)
                names.update(zip(equation.outvars, results, strict=True))
            elif (constant := _converted_constant(equation)) is not None:
                names[equation.outvars[0]] = constant
            else:
                if is_copy:  # One function may be called many times.
                    equation = equation.replace(outvars=[Var(var.aval) for var in original.outvars])
                    names.update(zip(original.outvars, equation.outvars, strict=True))
                equations.append(equation)
        return renamed(body.outvars, names)

    return equations, add_body(jaxpr, {}, is_copy=False)


def calls_operators(equation: JaxprEqn) -> bool:
    return any(map(_has_operators, jaxprs_in_params(equation.params)))


def _has_operators(jaxpr: Jaxpr) -> bool:
    if jaxpr not in _with_operators:
        _with_operators[jaxpr] = any(operator_of(each) or calls_operators(each) for each in jaxpr.eqns)
    return _with_operators[jaxpr]


def _body_to_inline(equation: JaxprEqn, keeps_derivatives: bool, opens: Callable[[JaxprEqn], bool]) -> Any:
    if (operator := operator_of(equation)) and operator.runs_as and opens(equation):
        application = application_of(equation)
        with equation.ctx.manager:
            return jax.make_jaxpr(application.bind_inner)(*application.given.values())
    if equation.primitive.name == RUN_NAME:
        return equation.params["jaxpr"]
    if is_derivative_call(equation):
        return None if keeps_derivatives else derivative_call_body(equation)
    if is_plain_jit(equation) and (calls_operators(equation) or _is_light(equation)):
        return jit_body(equation)
    return None


def _is_light(equation: JaxprEqn) -> bool:
    """Whether it has only the kinds of equation that go between a run's operators."""
    if is_plain_jit(equation):
        return all(map(_is_light, jit_body(equation).eqns))
    return is_view(equation) or is_elementwise_primitive(equation) or is_derivative_call(equation)


def _arguments(called: Any, equation: JaxprEqn) -> dict[Var, Atom]:
    body = opened(called)
    constants = map(Literal, getattr(called, "consts", ()), (var.aval for var in body.constvars))
    return dict(zip([*body.constvars, *body.invars], [*constants, *equation.invars], strict=True))


def _converted_constant(equation: JaxprEqn) -> Literal | None:
    """The result of casting a constant scalar to a float, as `jnp.where(mask, x, 0)` does to its 0."""
    if equation.primitive.name != "convert_element_type" or not isinstance(equation.invars[0], Literal):
        return None
    constant: Any = equation.invars[0]
    result: Any = equation.outvars[0].aval
    is_real = constant.aval.dtype in (jnp.int32, jnp.int64, jnp.float32, jnp.float64)
    is_float = result.dtype in (jnp.float32, jnp.float16, jnp.bfloat16)
    if result.shape or result.weak_type or not (is_real and is_float):
        return None
    with np.errstate(over="ignore"):
        return Literal(np.asarray(constant.val, constant.aval.dtype).astype(result.dtype), result)
