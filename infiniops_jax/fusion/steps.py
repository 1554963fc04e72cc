"""A run as its handler walks it: a step for each operator, with a view for each operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from infiniops_jax._primitive import application_of
from infiniops_jax.fusion.jaxprs import walk
from infiniops_jax.fusion.views import View, apply_view, is_view
from infiniops_jax.providers.native import NativeProvider, attributes_of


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


class RunPlan(NamedTuple):
    """A run as a list of steps, with the values that enter and leave it."""

    inputs: list[Value]
    steps: list[RunStep]
    outputs: list[Value]


def list_steps(provider: NativeProvider, jaxpr: Jaxpr) -> RunPlan:
    steps: list[RunStep] = []

    def add(step: RunStep) -> None:
        steps.append(step)
        for operand in step.arguments.values():
            operand.value.readers.append(step)

    def copied(operand: ValueView) -> ValueView:
        copy = Value(operand.view.shape, operand.value.dtype)
        add(RunStep("copy", {"present": np.int64(0b11)}, {"src": operand, "out": copy.whole}, [copy]))
        copy.readers.clear()
        return copy.whole

    def apply(equation: JaxprEqn, operands: list[ValueView]) -> list[Any]:
        if is_view(equation):
            (operand,) = operands
            if None in apply_view(equation, operand.view):
                operand = copied(operand)
            return [operand._replace(view=view) for view in apply_view(equation, operand.view) if view]
        application = application_of(equation)
        call, arguments = application.call, {}
        for name, operand in zip(application.given, operands, strict=True):
            is_taken = _has_rows(operand, provider.alignment(call, name))
            arguments[name] = (
                operand if is_taken and _has_pages(application, name, operand) else copied(operand)
            )
        results = [Value(result.shape, result.dtype) for result in call.results]
        replaces = dict(
            zip(results[len(call.outputs) :], (arguments[name] for name in call.written), strict=True)
        )
        workspace = [Value((size,), np.dtype("uint8"))] if (size := provider.workspace_bytes(call)) else []
        add(RunStep(call.operator, attributes_of(call), arguments, results + workspace, replaces))
        return [result.whole for result in results]

    types: list[Any] = [var.aval for var in jaxpr.invars]
    inputs = [Value(each.shape, each.dtype) for each in types]
    outputs = [operand.value for operand in walk(jaxpr, [value.whole for value in inputs], apply)]
    for value in outputs:
        value.leaves = True
    _mark_folds(steps)
    return RunPlan(inputs, steps, outputs)


def _has_rows(operand: ValueView, alignment: int) -> bool:
    """Whether its last axis is contiguous, and each row starts on a multiple of so many bytes."""
    view, item_bytes = operand.view, operand.value.dtype.itemsize
    steps = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    is_aligned = all(step * item_bytes % alignment == 0 for step in (view.offset, *steps))
    return operand.is_whole or (view.strides[-1:] in ((), (1,)) and is_aligned)


def _has_pages(application: Any, name: str, operand: ValueView) -> bool:
    """For a cache, whether all its slots are evenly spaced."""
    shape, strides = operand.view.shape, operand.view.strides
    is_cache = (
        name in application.operator.resident and application.operator.name != "gemm" and len(shape) >= 4
    )
    return not is_cache or strides[-4] == shape[-3] * strides[-3]


def _mark_folds(steps: Sequence[RunStep]) -> None:
    """Finds the neighbours that `csrc/folds/` has. The provider may still run them apart."""

    def mark(index: int, operators: Sequence[str], test: Callable[[list[Value]], bool]) -> bool:
        if index >= 0 and steps[index].operator in operators and test(steps[index].results):
            steps[index].folds = True
            return True
        return False

    def first_is(value: Value) -> Callable[[list[Value]], bool]:
        return lambda values: values[0] is value

    def only_for(reader: RunStep, *names: str) -> Callable[[list[Value]], bool]:
        read = [reader.arguments[name].value for name in names if name in reader.arguments]
        return lambda values: all(v in read and v.readers == [reader] and not v.leaves for v in values)

    for index, step in enumerate(steps):
        if step.operator == "gemm":
            mark(index - 1, ("rms_norm", "fused_add_rms_norm"), first_is(step.arguments["a"].value))
        elif step.operator in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
            mark(index - 1, ("gemm",), only_for(step, "input"))
        elif step.operator == "flash_attn_with_kvcache" and mark(
            index - 1, ("rotary_embedding",), only_for(step, "q", "k")
        ):
            to_rotary = only_for(steps[index - 1], "query", "key")
            if mark(index - 2, ("rms_norm",), to_rotary):
                mark(index - 3, ("rms_norm",), to_rotary)
