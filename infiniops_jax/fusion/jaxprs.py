"""Small tools for lists of equations."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Var

Atom: TypeAlias = Var | Literal


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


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


def evaluate(equation: JaxprEqn, *arrays: Any) -> list[Any]:
    """For an equation that has no effects."""
    inputs = [Var(atom.aval) for atom in equation.invars]
    alone = as_jaxpr(inputs, [equation.replace(invars=[*inputs])], equation.outvars)
    return jax.core.eval_jaxpr(alone, [], *arrays)


def walk(jaxpr: Jaxpr, inputs: Sequence[Any], apply: Callable[[Any, list[Any]], Iterable[Any]]) -> list[Any]:
    """Pass any kind of value through a jaxpr that has no literals."""
    values: dict[Any, Any] = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        results = apply(equation, [values[var] for var in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [values[var] for var in jaxpr.outvars]


class ByStructure:
    """A jaxpr that equals another trace of the same computation, so that the two compile once."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        numbers: dict[Var, int] = {}

        def identify(atom: Atom) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return atom.aval, numbers.setdefault(atom, len(numbers))

        def identify_all(*atoms: Atom) -> Hashable:
            return tuple(map(identify, atoms))

        inputs = identify_all(*jaxpr.constvars, *jaxpr.invars)
        equations = tuple(
            (each.primitive, tuple(each.params.items()), identify_all(*each.invars, *each.outvars), each.ctx)
            for each in jaxpr.eqns
        )
        self._key = inputs, equations, identify_all(*jaxpr.outvars)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByStructure) and self._key == other._key


@functools.lru_cache(maxsize=256)
def jitted(run: Callable[..., list[Any]], structure: ByStructure) -> Callable[..., list[Any]]:
    """`run(jaxpr, *arrays)`, compiled."""
    return jax.jit(functools.partial(run, structure.jaxpr))
