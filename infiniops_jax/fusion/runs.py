"""Sorts a list of equations into runs, and the rest. It knows nothing of any operator or kernel."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from infiniops_jax._primitive.jax_internals import accesses_whole_ref, jit_name
from infiniops_jax.fusion.jaxprs import Atom, as_jaxpr, renamed, variables
from infiniops_jax.fusion.views import as_slices, is_view

_logger = logging.getLogger("infiniops_jax")

# Each run makes the views that it reads. It repeats no more than this many from earlier runs for one
# operand, or all runs together could grow as the square of the program.
_MOST_REPEATED_VIEWS = 16


@dataclass(eq=False)
class Run:
    """A sequence of operators, with the views that they read. Its outputs are operators' results only."""

    equations: list[JaxprEqn] = field(default_factory=list)
    inputs: dict[Var, Atom] = field(default_factory=dict)  # What each is outside.
    outputs: list[Var] = field(default_factory=list)
    ended_by: JaxprEqn | None = None  # `None` if it reaches the end of the list.

    @property
    def jaxpr(self) -> Jaxpr:
        return as_jaxpr(list(self.inputs), self.equations, self.outputs)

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
    equations: Sequence[JaxprEqn], outputs: Sequence[Atom], joins: Callable[[JaxprEqn], bool]
) -> tuple[list[JaxprEqn | Run], list[Atom]]:
    """The same computation as runs and other equations, and its outputs.

    An equation that `joins` goes in the open run. Any other goes before that run, unless it needs a
    value from it, and so ends it.
    """
    finder = _Finder()
    used = {var for equation in equations for var in variables(equation.invars)} | set(variables(outputs))
    for original in equations:
        equation = original.replace(invars=renamed(original.invars, finder.same_as))
        if is_view(equation):
            finder.add_view(equation)
        elif joins(equation):
            finder.join(equation)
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
        results = (var for each in run.equations if not is_view(each) for var in each.outvars)
        run.outputs = [var for var in results if var in needed]
    return finder.items, outputs


class _Finder:
    """The state of `find_runs`: the items so far, the open run, and the views that are yet to be made."""

    def __init__(self) -> None:
        self.items: list[JaxprEqn | Run] = []
        self.same_as: dict[Var, Atom] = {}
        self._views: dict[Var, JaxprEqn] = {}  # Each is made only where it is read, in a run or outside.
        self._bases: dict[Var, Atom] = {}  # The array that each view is of, through any other views.
        self._views_in_earlier_runs: set[Var] = set()
        self._views_made: set[Var] = set()
        self._contents: dict[Any, Atom] = {}  # What each Ref is known to hold.
        self._open()

    def _open(self) -> None:
        self._run = Run()
        self._inside: set[Var] = set()  # What the run makes.
        self._outside: dict[Any, Var] = {}  # The inputs that stand for constants and views.
        self._swaps: dict[Any, JaxprEqn] = {}  # The last of each Ref, put off until after the run.

    def add_view(self, equation: JaxprEqn) -> None:
        self._views.update(dict.fromkeys(equation.outvars, equation))
        self._bases.update(dict.fromkeys(equation.outvars, self._base(equation.invars[0])))

    def join(self, equation: JaxprEqn) -> None:
        self._add(equation.replace(invars=[self._bring_in(atom) for atom in equation.invars]))

    def get(self, equation: JaxprEqn) -> None:
        (ref,), (value,) = equation.invars, equation.outvars
        if ref in self._contents:
            self.same_as[value] = self._contents[ref]
        else:
            self.emit(equation)
            self._contents[ref] = value

    def swap(self, equation: JaxprEqn) -> None:
        ref, value = equation.invars
        if ref in self._swaps or self._is_from_run(value):
            self._swaps[ref] = equation
        else:
            self.emit(equation)
        self._contents[ref] = value

    def emit(self, equation: JaxprEqn) -> None:
        if any(var in self._swaps or self._is_from_run(var) for var in variables(equation.invars)):
            self.close(equation)
        for var in variables(equation.invars):
            self._contents.pop(var, None)
        self._append(equation)

    def close(self, ended_by: JaxprEqn | None) -> None:
        self._run.ended_by = ended_by
        if self._run.equations:
            self.items.append(self._run)
        for swap in self._swaps.values():
            self._append(swap)
        for view in filter(is_view, self._run.equations):
            is_wide = len(view.outvars) > _MOST_REPEATED_VIEWS
            for each in as_slices(self._views[view.outvars[0]]) if is_wide else ():
                self.add_view(each)
            self._views_in_earlier_runs.update(view.outvars)
        self._open()

    def make_views(self, atoms: Sequence[Atom]) -> None:
        for atom in atoms:
            chain = []
            while isinstance(atom, Var) and atom in self._views and atom not in self._views_made:
                chain.append(self._views[atom])
                self._views_made.update(chain[-1].outvars)
                (atom,) = chain[-1].invars
            self.items += reversed(chain)

    def _append(self, equation: JaxprEqn) -> None:
        self.make_views(equation.invars)
        self.items.append(equation)

    def _add(self, equation: JaxprEqn) -> None:
        self._run.equations.append(equation)
        self._inside.update(equation.outvars)

    def _base(self, atom: Atom) -> Atom:
        return self._bases.get(atom, atom) if isinstance(atom, Var) else atom

    def _is_from_run(self, atom: Atom) -> bool:
        base = self._base(atom)
        return isinstance(base, Var) and base in self._inside

    def _bring_in(self, atom: Atom) -> Var:
        """What it is inside the run, which gets the views that lead to it."""
        chain, repeated = [], 0
        while isinstance(atom, Var) and atom in self._views and atom not in self._inside:
            repeated += atom in self._views_in_earlier_runs
            if repeated > _MOST_REPEATED_VIEWS:
                break
            chain.append((atom, self._views[atom]))
            (atom,) = self._views[atom].invars
        var = atom if isinstance(atom, Var) and atom in self._inside else self._take_as_input(atom)
        for result, view in reversed(chain):
            self._add(view.replace(invars=[var]))
            var = result
        return var

    def _take_as_input(self, atom: Atom) -> Var:
        if isinstance(atom, Literal):
            var = self._outside.setdefault((id(atom.val), atom.aval), Var(atom.aval))
        elif atom in self._views:  # The run may yet make this view too, so the input has another name.
            self.make_views([atom])
            var = self._outside.setdefault(atom, Var(atom.aval))
        else:
            var = atom
        self._run.inputs[var] = atom
        return var
