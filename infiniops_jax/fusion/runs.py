"""Sorts a list of equations into runs, and the rest. It knows nothing of any operator or kernel."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, new_jaxpr_eqn

from infiniops_jax._primitive.jax_internals import accesses_whole_ref, jit_name
from infiniops_jax.fusion.elementwise import is_broadcast
from infiniops_jax.fusion.jaxprs import Atom, as_jaxpr, renamed, variables
from infiniops_jax.fusion.views import as_slices, is_identity, is_view

_logger = logging.getLogger("infiniops_jax")

# Each run makes the views that it reads. It repeats no more than this many from earlier runs for one
# operand, or all runs together could grow as the square of the program.
_MOST_REPEATED_VIEWS = 16


@dataclass(eq=False)
class Run:
    """A sequence of operators, with the views and elementwise work that they read. No output is a view."""

    equations: list[JaxprEqn] = field(default_factory=list)
    inputs: dict[Var, Atom] = field(default_factory=dict)  # What each is outside.
    outputs: list[Var] = field(default_factory=list)
    ended_by: JaxprEqn | None = None  # `None` if it reaches the end of the list.

    @property
    def jaxpr(self) -> Jaxpr:
        return as_jaxpr(list(self.inputs), self.equations, self.outputs)

    def as_equation(self, primitive: Primitive, **params: Any) -> JaxprEqn:
        first, operands = self.equations[0], list(self.inputs.values())
        params["jaxpr"] = self.jaxpr
        return new_jaxpr_eqn(operands, self.outputs, primitive, params, set(), first.source_info, first.ctx)

    def ending(self, otherwise: str) -> str:
        return short_name(self.ended_by) if self.ended_by else otherwise

    def log(self, kind: str, ending: str) -> None:
        if not _logger.isEnabledFor(logging.DEBUG):
            return
        names = Counter(short_name(each) for each in self.equations if not is_view(each))
        place = self.ended_by and source_info_util.summarize(self.ended_by.source_info)
        contents = ", ".join(f"{count} {name}" for name, count in names.items())
        _logger.debug(
            "fuse: %s of %s ends at `%s`%s", kind, contents, ending, f", from {place}" if place else ""
        )


def short_name(equation: JaxprEqn) -> str:
    return (jit_name(equation) or equation.primitive.name).removeprefix("infiniops_")


def find_runs(
    equations: Sequence[JaxprEqn],
    outputs: Sequence[Atom],
    joins: Callable[[JaxprEqn], bool],
    may_join: Callable[[JaxprEqn], bool],
) -> tuple[list[JaxprEqn | Run], list[Atom]]:
    """The same computation as runs and other equations, and its outputs.

    An equation that `joins` goes in the open run. Any other goes before that run, unless it needs a
    value from it, and so ends it. One that `may_join` does not end the run. It goes in the run if
    an equation that joins needs its result, and else after it, where XLA can fuse it with its reader.
    """
    finder = _Finder()
    used = {var for equation in equations for var in variables(equation.invars)} | set(variables(outputs))
    for original in equations:
        equation = original.replace(invars=renamed(original.invars, finder.same_as))
        if is_view(equation) or is_broadcast(equation):
            finder.add_view(equation)
        elif joins(equation):
            finder.join(equation, is_optional=False)
        elif may_join(equation) and any(map(finder.is_from_run, equation.invars)):
            finder.join(equation, is_optional=True)
        elif accesses_whole_ref(equation, "get"):
            finder.get(equation)
        elif accesses_whole_ref(equation, "swap") and equation.outvars[0] not in used:
            finder.swap(equation)
        else:
            finder.emit(equation)
    finder.close(None)
    outputs = renamed(outputs, finder.same_as)
    finder.make_views(outputs)

    needed = set(variables(outputs))
    for item in finder.items:
        needed.update(variables(item.inputs.values() if isinstance(item, Run) else item.invars))
    for run in (item for item in finder.items if isinstance(item, Run)):
        results = (var for each in run.equations for var in each.outvars)
        run.outputs = [var for var in results if var in needed and var not in finder.views]
    return finder.items, outputs


class _Finder:
    """The state of `find_runs`: the items so far, the open run, and the views that are yet to be made."""

    def __init__(self) -> None:
        self.items: list[JaxprEqn | Run] = []
        self.same_as: dict[Var, Atom] = {}
        # These include broadcasts. Each is made only where it is read, in a run or outside.
        self.views: dict[Var, JaxprEqn] = {}
        self._bases: dict[Var, Atom] = {}  # The array that each view is of, through any other views.
        self._views_in_earlier_runs: set[Var] = set()
        self._views_made: set[Var] = set()
        self._contents: dict[Any, Atom] = {}  # What each Ref is known to hold.
        self._open()

    def _open(self) -> None:
        self._run = Run()
        self._members: list[tuple[JaxprEqn, bool]] = []  # With whether each is optional.
        self._results: set[Var] = set()  # Those of the members.
        self._inside: set[Var] = set()  # What the run's equations make. They are added as it closes.
        self._outside: dict[Any, Var] = {}  # The inputs that stand for constants and views.
        self._swaps: dict[Any, JaxprEqn] = {}  # The last of each Ref, put off until after the run.

    def add_view(self, equation: JaxprEqn) -> None:
        self.views.update(dict.fromkeys(equation.outvars, equation))
        self._bases.update(dict.fromkeys(equation.outvars, self._base(equation.invars[0])))

    def join(self, equation: JaxprEqn, is_optional: bool) -> None:
        self._members.append((equation, is_optional))
        self._results.update(equation.outvars)

    def get(self, equation: JaxprEqn) -> None:
        (ref,), (value,) = equation.invars, equation.outvars
        if ref in self._contents:
            self.same_as[value] = self._contents[ref]
        else:
            self.emit(equation)
            self._contents[ref] = value

    def swap(self, equation: JaxprEqn) -> None:
        ref, value = equation.invars
        if ref in self._swaps or self.is_from_run(value):
            self._swaps[ref] = equation
        else:
            self.emit(equation)
        self._contents[ref] = value

    def emit(self, equation: JaxprEqn) -> None:
        if any(var in self._swaps or self.is_from_run(var) for var in variables(equation.invars)):
            self.close(equation)
        for var in variables(equation.invars):
            self._contents.pop(var, None)
        self._append(equation)

    def close(self, ended_by: JaxprEqn | None) -> None:
        self._run.ended_by = ended_by
        members, trailing = self._without_trailing()
        for equation, is_optional in members:
            operands = [self._bring_in(atom, is_elementwise=is_optional) for atom in equation.invars]
            self._add(equation.replace(invars=operands))
        if members:
            self.items.append(self._run)
        for equation in (*trailing, *self._swaps.values()):
            self._append(equation)
        for view in filter(is_view, self._run.equations):
            is_wide = len(view.outvars) > _MOST_REPEATED_VIEWS
            for each in as_slices(self.views[view.outvars[0]]) if is_wide else ():
                self.add_view(each)
            self._views_in_earlier_runs.update(view.outvars)
        self._open()

    def make_views(self, atoms: Sequence[Atom]) -> None:
        for atom in atoms:
            chain = []
            while isinstance(atom, Var) and atom in self.views and atom not in self._views_made:
                chain.append(self.views[atom])
                self._views_made.update(chain[-1].outvars)
                (atom,) = chain[-1].invars
            self.items += reversed(chain)

    def _without_trailing(self) -> tuple[list[tuple[JaxprEqn, bool]], list[JaxprEqn]]:
        """The members that the run needs, and the optional ones that it does not."""
        needed: set[Var] = set()
        members, trailing = [], []
        for equation, is_optional in reversed(self._members):
            if is_optional and needed.isdisjoint(equation.outvars):
                trailing.append(equation)
            else:
                members.append((equation, is_optional))
                needed.update(variables(map(self._base, equation.invars)))
        return members[::-1], trailing[::-1]

    def _append(self, equation: JaxprEqn) -> None:
        self.make_views(equation.invars)
        self.items.append(equation)

    def _add(self, equation: JaxprEqn) -> None:
        self._run.equations.append(equation)
        self._inside.update(equation.outvars)

    def _base(self, atom: Atom) -> Atom:
        return self._bases.get(atom, atom) if isinstance(atom, Var) else atom

    def is_from_run(self, atom: Atom) -> bool:
        base = self._base(atom)
        return isinstance(base, Var) and base in self._results

    def _bring_in(self, atom: Atom, is_elementwise: bool) -> Atom:
        """What it is inside the run, which gets the views that lead to it.

        Elementwise work reads a scalar constant or a broadcast at no cost. For any other reader, they
        are arrays, which XLA makes if it can.
        """
        chain, repeated, is_free, is_from_run = [], 0, is_elementwise, self.is_from_run(atom)
        while isinstance(atom, Var) and atom in self.views and atom not in self._inside:
            view = self.views[atom]
            repeated += atom in self._views_in_earlier_runs
            if repeated > _MOST_REPEATED_VIEWS or not (is_view(view) or is_free or is_from_run):
                break
            is_free = is_free and (is_identity(view) or is_broadcast(view))
            chain.append((atom, view))
            (atom,) = view.invars
        is_at_hand = atom in self._inside if isinstance(atom, Var) else is_free and np.ndim(atom.val) == 0
        source = atom if is_at_hand else self._take_as_input(atom)
        for result, view in reversed(chain):
            self._add(view.replace(invars=[source]))
            source = result
        return source

    def _take_as_input(self, atom: Atom) -> Var:
        if isinstance(atom, Literal):
            var = self._outside.setdefault((id(atom.val), atom.aval), Var(atom.aval))
        elif atom in self.views:  # The run may yet make this view too, so the input has another name.
            self.make_views([atom])
            var = self._outside.setdefault(atom, Var(atom.aval))
        else:
            var = atom
        self._run.inputs[var] = atom
        return var
