"""Reads a compiled program."""

import math
import re
from collections import Counter
from typing import NamedTuple


def custom_calls(compiled):
    return Counter(re.findall(r'custom_call_target="(\w+)"', compiled.as_text()))


class LoweredStep(NamedTuple):
    operator: str
    folds: bool


def runs_of(program):
    """The steps of each run in a lowered or compiled program."""
    step = r'"(\d+)" = \{[^{}]*?folds = (\w+)[^{}]*?operator = "(\w+)"'
    found = (re.findall(step, line) for line in program.as_text().splitlines())
    ordered = (sorted(steps, key=lambda step: int(step[0])) for steps in found if steps)
    return [[LoweredStep(operator, folds == "true") for _, folds, operator in steps] for steps in ordered]


def operator_calls(compiled):
    """As `custom_calls`, but a run counts as the calls that its steps would be."""
    calls = custom_calls(compiled)
    for target in [name for name in calls if name.endswith("_run")]:
        del calls[target]
        calls.update(target.removesuffix("run") + step.operator for run in runs_of(compiled) for step in run)
    return calls


def makers_of(compiled, shapes):
    """The instructions that make a new array as large as one of these shapes."""
    sizes = {math.prod(shape) for shape in shapes}
    moves_nothing = {"parameter", "get-tuple-element", "bitcast"}
    return [
        match.group()
        for match in re.finditer(r"%\S+ = \w+\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
        if math.prod(map(int, match[1].split(","))) in sizes and match[2] not in moves_nothing
    ]


def kernel_calls(lowered):
    """How many calls of our kernels a lowered program has, and whether it has a loop."""
    text = lowered.as_text()
    return len(re.findall(r"custom_call @infiniops_", text)), "stablehlo.while" in text


def collectives(compiled):
    """The operations that move data between devices, each with the largest array that it makes."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return [
        (kind, max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in re.findall(r"\[.*?\]", made)))
        for made, kind in re.findall(rf"%\S+ = (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    ]
