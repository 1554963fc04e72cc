"""A run as its handler walks it: a step for each operator, with a view for each operand."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from infiniops_jax.fusion.views import View


@dataclass(eq=False)
class Value:
    """A dense array that comes into the run, or that one step makes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    readers: list["RunStep"] = field(default_factory=list)  # In order, once for each operand.
    leaves: bool = False  # Whether it is an output of the run.

    @property
    def whole(self) -> "ValueView":
        return ValueView(self, View.dense(self.shape))

    @property
    def bytes(self) -> int:
        return self.whole.view.size * self.dtype.itemsize

    def is_only_for(self, step: "RunStep") -> bool:
        return self.readers == [step] and not self.leaves


class ValueView(NamedTuple):
    """An operand of a step: a strided view of a value."""

    value: Value
    view: View

    @property
    def is_whole(self) -> bool:
        return self.view.is_dense and self.view.size == self.value.whole.view.size


@dataclass(eq=False)
class RunStep:
    """One operator call within a run."""

    operator: str
    attributes: dict[str, Any]
    arguments: dict[str, ValueView]
    results: list[Value]  # As its own custom call has them, the workspace included.
    replaces: dict[Value, ValueView] = field(default_factory=dict)  # For each written operand's result.
    folds: bool = False  # Whether it may share a kernel with the next.
    role: str = ""  # Its part in that kernel. See `folds.py`.


class RunPlan(NamedTuple):
    """A run as a list of steps, with the values that enter and leave it."""

    inputs: list[Value]
    steps: list[RunStep]
    outputs: list[Value]
