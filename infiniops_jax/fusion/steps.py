"""Lists the steps of a run."""

from itertools import pairwise
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from infiniops_jax._primitive import application_of
from infiniops_jax.fusion.folds import ROLES, order_for_folds
from infiniops_jax.fusion.jaxprs import walk
from infiniops_jax.fusion.plan import RunPlan, RunStep, Value, ValueView
from infiniops_jax.fusion.views import apply_view, is_view
from infiniops_jax.providers.native import NativeProvider, attributes_of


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
            is_taken &= _has_pages(application, name, operand) and _has_octets(application, name, operand)
            is_taken &= not provider.needs_matrix(call, name) or _is_matrix(operand)
            arguments[name] = operand if is_taken else copied(operand)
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
    return RunPlan(inputs, order_for_folds(steps), outputs)


def _has_rows(operand: ValueView, alignment: int) -> bool:
    """Whether its last axis is contiguous, and each row starts on a multiple of so many bytes."""
    view, item_bytes = operand.view, operand.value.dtype.itemsize
    steps = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    is_aligned = all(step * item_bytes % alignment == 0 for step in (view.offset, *steps))
    return operand.is_whole or (view.strides[-1:] in ((), (1,)) and is_aligned)


def _is_matrix(operand: ValueView) -> bool:
    """Whether all its rows are evenly spaced."""
    view = operand.view
    axes = [(size, stride) for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    return all(outer == size * stride for (_, outer), (size, stride) in pairwise(axes))


def _has_octets(application: Any, name: str, operand: ValueView) -> bool:
    """For a leaf of a quantised weight, whether its last two axes are contiguous together."""
    shape, strides = operand.view.shape, operand.view.strides
    is_packed = (
        name in ("values", "scales") or name.endswith("_scales") or f"{name}_scales" in application.given
    )
    return not is_packed or shape[-2] == 1 or strides[-2] == shape[-1]


def _has_pages(application: Any, name: str, operand: ValueView) -> bool:
    """For a cache, whether all its slots are evenly spaced."""
    shape, strides = operand.view.shape, operand.view.strides
    is_weight = application.operator.name in (*ROLES["gemm"], "fused_experts")
    is_cache = name in application.operator.resident and not is_weight and len(shape) >= 4
    return not is_cache or strides[-4] == shape[-3] * strides[-3]
