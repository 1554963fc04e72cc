"""Puts runs in a jaxpr, and in those that it calls."""

import weakref
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from infiniops_jax._primitive import operator_of
from infiniops_jax._primitive.jax_internals import JAXPR_PARAMS, is_derivative_call
from infiniops_jax.fusion.elementwise import is_elementwise
from infiniops_jax.fusion.inlining import calls_operators, inlined
from infiniops_jax.fusion.jaxprs import has_static_shapes, without_dead
from infiniops_jax.fusion.logprobs import fold_logprobs
from infiniops_jax.fusion.primitive import as_equation
from infiniops_jax.fusion.runs import Run, find_runs
from infiniops_jax.fusion.weight_offsets import fold_weight_offsets

# JAX caches what it compiles by a jaxpr's identity, so the same one must give the same one.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def with_runs(jaxpr: Jaxpr) -> Jaxpr:
    equations, outputs = inlined(jaxpr, keeps_derivatives=True)
    equations = without_dead(fold_logprobs(fold_weight_offsets(equations)), outputs)
    items, outputs = find_runs(list(map(_looked_into, equations)), outputs, _joins, _may_join)
    equations = [as_equation(item) if isinstance(item, Run) else item for item in items]
    return jaxpr.replace(eqns=equations, outvars=outputs)


def _joins(equation: JaxprEqn) -> bool:
    if operator_of(equation):
        return has_static_shapes(equation)
    return _is_opened_at_lowering(equation) and calls_operators(equation)


def _may_join(equation: JaxprEqn) -> bool:
    return is_elementwise(equation) or _is_opened_at_lowering(equation)


def _is_opened_at_lowering(equation: JaxprEqn) -> bool:
    """Until then a run keeps such a call whole, since the run may yet be differentiated."""
    atoms = (*equation.invars, *equation.outvars)
    return (
        is_derivative_call(equation)
        and all(isinstance(atom.aval, jax.core.ShapedArray) for atom in atoms)
        and has_static_shapes(equation)
    )


def _looked_into(equation: JaxprEqn) -> JaxprEqn:
    names = JAXPR_PARAMS.get(equation.primitive.name, ())
    if not names or not calls_operators(equation):
        return equation
    return equation.replace(params=equation.params | {name: _called(equation.params[name]) for name in names})


def _called(jaxpr: Any) -> Any:
    if isinstance(jaxpr, tuple):
        return tuple(map(_called, jaxpr))
    if jaxpr not in _rewritten:
        _rewritten[jaxpr] = with_runs(jaxpr) if isinstance(jaxpr, Jaxpr) else jaxpr.map_jaxpr(with_runs)
    return _rewritten[jaxpr]
