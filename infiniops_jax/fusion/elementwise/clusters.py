"""Groups the elementwise equations of a run into clusters, each of which is one program."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from infiniops_jax.fusion.elementwise.assembler import Program, assemble
from infiniops_jax.fusion.elementwise.operations import (
    is_broadcast,
    is_elementwise,
    operations_of,
)
from infiniops_jax.fusion.elementwise.operator import call_of
from infiniops_jax.fusion.jaxprs import Atom, renamed, variables, without_dead
from infiniops_jax.fusion.views import is_identity, is_view

_OUTSIDE = -1  # The place of whatever reads the run's outputs.


@dataclass(eq=False)
class _Cluster:
    """Some equations, by their places in the run, and the program that computes them."""

    places: list[int]
    program: Program
    is_open: bool = True  # Until another step reads one of its values, and so must come after it.


def with_programs(jaxpr: Jaxpr) -> Jaxpr:
    """The same run, of operators and views alone. Each program takes the place of its last equation."""
    equations = without_dead(_reading_in_place(jaxpr.eqns), jaxpr.outvars)
    operations = {place: operations_of(each) for place, each in enumerate(equations) if _computes(each)}
    readers: dict[Var, set[int]] = defaultdict(set, {var: {_OUTSIDE} for var in variables(jaxpr.outvars)})
    for place, equation in enumerate(equations):
        for var in variables(equation.invars):
            readers[var].add(place)

    def joined(parts: Sequence[_Cluster], last: int) -> _Cluster | None:
        places = sorted([last, *(place for part in parts for place in part.places)])
        outputs = [var for place in places for var in equations[place].outvars if readers[var] - {*places}]
        if len({_shape(var) for var in outputs}) > 1:
            return None
        listed = [operation for place in places for operation in operations[place]]
        program = assemble(listed, outputs)
        return _Cluster(places, program) if program else None

    makers: dict[Var, _Cluster] = {}
    for place, equation in enumerate(equations):
        sources = dict.fromkeys(makers[var] for var in variables(equation.invars) if var in makers)
        if place in operations:
            parts = [source for source in sources if source.is_open]
            choices = [parts, *([part] for part in parts if len(parts) > 1), []]
            cluster = next(filter(None, (joined(choice, place) for choice in choices)))
            makers.update((equations[member].outvars[0], cluster) for member in cluster.places)
        for source in sources:
            source.is_open = False

    programs = {cluster.places[-1]: cluster.program for cluster in makers.values()}
    return jaxpr.replace(
        eqns=[
            call_of(programs[place], equation) if place in programs else equation
            for place, equation in enumerate(equations)
            if place in programs or place not in operations
        ]
    )


def _computes(equation: JaxprEqn) -> bool:
    """A view computes nothing, unless it must make an array of a constant."""
    return not variables(equation.invars) if is_view(equation) else is_elementwise(equation)


def _reading_in_place(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Drops the identities, and lets elementwise equations read what a broadcast would repeat.

    The broadcast itself stays, in case an operator or a view reads it.
    """
    same_as: dict[Var, Atom] = {}
    repeated: dict[Var, Atom] = {}  # Each is a scalar, or has as many axes as its broadcast.
    kept = []
    for original in equations:
        equation = original.replace(invars=renamed(original.invars, same_as))
        if not _computes(equation):
            if is_identity(equation):
                same_as[equation.outvars[0]] = equation.invars[0]
            else:
                kept.append(equation)
            continue
        operands = renamed(equation.invars, repeated)
        if is_broadcast(equation) and 0 < len(_shape(operands[0])) < len(_shape(equation.outvars[0])):
            kept.append(_with_new_axes(operands[0], equation))
            operands = [*kept[-1].outvars]
        if is_broadcast(equation) or is_identity(equation):
            repeated[equation.outvars[0]] = operands[0]
        kept.append(equation.replace(invars=operands))
    return kept


def _with_new_axes(source: Any, broadcast: JaxprEqn) -> JaxprEqn:
    """The view of `source` that has the broadcast's new axes, each of size 1."""
    sizes = dict(zip(broadcast.params["broadcast_dimensions"], _shape(source), strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(broadcast.params["shape"])))
    view = Var(jax.core.ShapedArray(shape, source.aval.dtype))
    return broadcast.replace(invars=[source], outvars=[view], params=broadcast.params | {"shape": shape})


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape
