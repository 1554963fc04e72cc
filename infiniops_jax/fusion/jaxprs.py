"""Small tools for lists of equations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Var

Atom: TypeAlias = Var | Literal


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def opened(jaxpr: Any) -> Jaxpr:
    """For a jaxpr, or a closed one."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def has_static_shapes(equation: JaxprEqn) -> bool:
    """False where `jax.export` has made a size symbolic. A run's strides and offsets are constants."""
    types: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    return not any(jax.export.is_symbolic_dim(size) for each in types for size in each.shape)


def without_dead(equations: Sequence[JaxprEqn], outputs: Iterable[Atom]) -> list[JaxprEqn]:
    needed, kept = set(variables(outputs)), []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def as_jaxpr(inputs: Sequence[Var], equations: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> Jaxpr:
    """For equations that have no effects."""
    return Jaxpr([], inputs, outputs, equations, debug_info=DebugInfo("fuse", "run", None, None))


def walk(jaxpr: Jaxpr, inputs: Sequence[Any], apply: Callable[[Any, list[Any]], Iterable[Any]]) -> list[Any]:
    """Pass any kind of value through a jaxpr that has no literals."""
    values: dict[Any, Any] = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        results = apply(equation, [values[var] for var in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [values[var] for var in jaxpr.outvars]
