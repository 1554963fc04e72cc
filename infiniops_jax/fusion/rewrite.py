"""Puts runs in a jaxpr, and in those that it calls."""

import weakref
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from infiniops_jax._primitive import operator_of
from infiniops_jax._primitive.jax_internals import JAXPR_PARAMS, is_plain_jit, jit_body
from infiniops_jax.fusion.jaxprs import Atom, has_static_shapes, opened, renamed, without_dead
from infiniops_jax.fusion.logprobs import fold_logprobs
from infiniops_jax.fusion.primitive import RUN, as_equation
from infiniops_jax.fusion.runs import Run, find_runs
from infiniops_jax.fusion.views import is_view
from infiniops_jax.fusion.weight_offsets import fold_weight_offsets

# JAX caches what it compiles by a jaxpr's identity, so the same one must give the same one.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_with_operators: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def with_runs(jaxpr: Jaxpr) -> Jaxpr:
    equations, outputs = _flattened(jaxpr, {}, is_copy=False)
    equations = without_dead(fold_logprobs(fold_weight_offsets(equations)), outputs)
    items, outputs = find_runs(equations, outputs, _joins)
    equations = [as_equation(item) if isinstance(item, Run) else _looked_into(item) for item in items]
    return jaxpr.replace(eqns=equations, outvars=outputs)


def _joins(equation: JaxprEqn) -> bool:
    return operator_of(equation) is not None and has_static_shapes(equation)


def _flattened(jaxpr: Any, names: dict[Var, Atom], is_copy: bool) -> tuple[list[JaxprEqn], list[Atom]]:
    """Its equations, with those of a plain `jit` in place of the call, and its outputs."""
    equations = []
    for original in jaxpr.eqns:
        equation = original.replace(invars=renamed(original.invars, names))
        if equation.primitive is RUN or _can_inline(equation):
            called = equation.params["jaxpr"] if equation.primitive is RUN else jit_body(equation)
            constants = map(
                Literal, getattr(called, "consts", ()), (var.aval for var in opened(called).constvars)
            )
            given = zip(
                [*opened(called).constvars, *opened(called).invars],
                [*constants, *equation.invars],
                strict=True,
            )
            inner, results = _flattened(opened(called), dict(given), is_copy=True)
            equations += inner
            names.update(zip(equation.outvars, results, strict=True))
            continue
        if is_copy:  # One function may be called many times.
            equation = equation.replace(outvars=[Var(var.aval) for var in original.outvars])
            names.update(zip(original.outvars, equation.outvars, strict=True))
        equations.append(equation)
    return equations, renamed(jaxpr.outvars, names)


def _can_inline(equation: JaxprEqn) -> bool:
    """Whether it is a plain `jit` that holds operators, or only views."""
    return is_plain_jit(equation) and (
        _calls_operators(equation) or all(map(is_view, jit_body(equation).eqns))
    )


def _calls_operators(equation: JaxprEqn) -> bool:
    return any(map(_has_operators, jaxprs_in_params(equation.params)))


def _has_operators(jaxpr: Jaxpr) -> bool:
    if jaxpr not in _with_operators:
        _with_operators[jaxpr] = any(operator_of(each) or _calls_operators(each) for each in jaxpr.eqns)
    return _with_operators[jaxpr]


def _looked_into(equation: JaxprEqn) -> JaxprEqn:
    names = JAXPR_PARAMS.get(equation.primitive.name, ())
    if not names or not _calls_operators(equation):
        return equation
    return equation.replace(params=equation.params | {name: _called(equation.params[name]) for name in names})


def _called(jaxpr: Any) -> Any:
    if isinstance(jaxpr, tuple):
        return tuple(map(_called, jaxpr))
    if jaxpr not in _rewritten:
        _rewritten[jaxpr] = with_runs(jaxpr) if isinstance(jaxpr, Jaxpr) else jaxpr.map_jaxpr(with_runs)
    return _rewritten[jaxpr]
