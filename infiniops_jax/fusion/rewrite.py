"""Puts runs in a jaxpr, and in those that it calls."""

import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.sharding import Sharding

from infiniops_jax._primitive import operator_of
from infiniops_jax.fusion.jaxprs import Atom, renamed, without_dead
from infiniops_jax.fusion.logprobs import fold_logprobs
from infiniops_jax.fusion.primitive import RUN, as_equation
from infiniops_jax.fusion.runs import Run, find_runs
from infiniops_jax.fusion.views import is_view

# The primitives that are looked into, and the parameters that hold their jaxprs.
_CALLS = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}
# JAX caches what it compiles by a jaxpr's identity, so the same one must give the same one.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def with_runs(jaxpr: Jaxpr) -> Jaxpr:
    equations, outputs = _flattened(jaxpr, {}, is_copy=False)
    equations = without_dead(fold_logprobs(equations), outputs)
    items, outputs = find_runs(equations, outputs, lambda equation: operator_of(equation) is not None)
    equations = [as_equation(item) if isinstance(item, Run) else _looked_into(item) for item in items]
    return jaxpr.replace(eqns=equations, outvars=outputs)


def _flattened(jaxpr: Any, names: dict[Var, Atom], is_copy: bool) -> tuple[list[JaxprEqn], list[Atom]]:
    """Its equations, with those of a plain `jit` in place of the call, and its outputs."""
    equations = []
    for original in jaxpr.eqns:
        equation = original.replace(invars=renamed(original.invars, names))
        if equation.primitive is RUN or _can_inline(equation):
            called = equation.params["jaxpr"]
            constants = map(
                Literal, getattr(called, "consts", ()), (var.aval for var in _open(called).constvars)
            )
            given = zip(
                [*_open(called).constvars, *_open(called).invars], [*constants, *equation.invars], strict=True
            )
            inner, results = _flattened(_open(called), dict(given), is_copy=True)
            equations += inner
            names.update(zip(equation.outvars, results, strict=True))
            continue
        if is_copy:  # One function may be called many times.
            equation = equation.replace(outvars=[Var(var.aval) for var in original.outvars])
            names.update(zip(original.outvars, equation.outvars, strict=True))
        equations.append(equation)
    return equations, renamed(jaxpr.outvars, names)


def _open(jaxpr: Any) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def _can_inline(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` that matters to a run, and asks for nothing but to be compiled."""
    if equation.primitive.name != "jit" or equation.effects or donates(equation):
        return False
    params = equation.params
    is_placed = any(
        isinstance(each, Sharding) for each in (*params["in_shardings"], *params["out_shardings"])
    )
    if is_placed or any((*params["in_layouts"], *params["out_layouts"])) or params["compiler_options_kvs"]:
        return False
    equations = params["jaxpr"].eqns
    return _has_operators(equations) or all(map(is_view, equations))


def donates(equation: JaxprEqn) -> bool:
    return any(equation.params.get("donated_invars", ()))


def _has_operators(equations: Sequence[JaxprEqn]) -> bool:
    return any(
        operator_of(equation)
        or any(_has_operators(inner.eqns) for inner in jaxprs_in_params(equation.params))
        for equation in equations
    )


def _looked_into(equation: JaxprEqn) -> JaxprEqn:
    names = _CALLS.get(equation.primitive.name, ())
    if not names or not _has_operators([equation]):
        return equation
    return equation.replace(params=equation.params | {name: _called(equation.params[name]) for name in names})


def _called(jaxpr: Any) -> Any:
    if isinstance(jaxpr, tuple):
        return tuple(map(_called, jaxpr))
    if jaxpr not in _rewritten:
        _rewritten[jaxpr] = with_runs(jaxpr) if isinstance(jaxpr, Jaxpr) else jaxpr.map_jaxpr(with_runs)
    return _rewritten[jaxpr]
