"""Gives each value of a run its place: in an operand, in a result, or in the one scratch result."""

import bisect
import heapq
import itertools
import sys
from dataclasses import dataclass
from typing import NamedTuple

from infiniops_jax.fusion.plan import RunPlan, RunStep, Value

_ALIGNMENT = 256


@dataclass(eq=False)
class Place:
    """A buffer that holds one value after another, each written over the one before."""

    values: list[Value]
    is_input: bool = False
    first: int = 0  # The first and last kernel that may use it.
    last: int = 0
    offset: int = 0  # In the scratch result, if it lies there.

    @property
    def is_result(self) -> bool:
        return len(self.values) > 1 if self.is_input else self.values[-1].leaves


class Memory(NamedTuple):
    """The memory layout of a run: each value's buffer, and the size of the scratch result."""

    places: dict[Value, Place]
    scratch_bytes: int


def lay_out(plan: RunPlan) -> Memory:
    # Steps that may fold count as one kernel, so that none of their buffers is reused among them.
    kernels = dict(
        zip(plan.steps, itertools.accumulate((not s.folds for s in plan.steps), initial=0), strict=False)
    )
    places = {value: Place([value], is_input=True) for value in plan.inputs}
    origins = dict(places)  # The input, if any, of which a value is a later state.

    def is_free(place: Place, step: RunStep) -> bool:
        """Whether the step may write over what the place holds."""
        held = place.values[-1]
        if held.leaves:
            return False
        # Each block of a gemm reads all that a folded norm does, so the norm cannot be in place.
        if (step.folds and step.operator == "fused_add_rms_norm") or held is not step.replaces[value].value:
            return not held.readers or kernels[held.readers[-1]] < kernels[step]
        return held.readers[-1] is step and held.readers.count(step) == 1

    for step in plan.steps:
        for value in step.results:
            old = step.replaces.get(value)
            options = [origins.get(old.value), places[old.value]] if old and old.is_whole else []
            if options and options[0]:
                origins[value] = options[0]
            place = next(
                (each for each in options if each and is_free(each, step)), Place([], first=kernels[step])
            )
            place.values.append(value)
            place.last = max(kernels[reader] for reader in (step, *value.readers))
            places[value] = place

    scratch = [
        place for place in dict.fromkeys(places.values()) if not place.is_input and not place.is_result
    ]
    return Memory(places, _pack(scratch))


def _pack(places: list[Place]) -> int:
    """Puts each, in order, in the first gap that holds it. Returns the bytes that they need."""
    gaps = [(0, sys.maxsize)]  # The start and end of each, in order. No two touch.
    live: list[tuple[int, int, int]] = []  # A heap of each place's last kernel, start and end.
    for place in filter(_bytes, places):
        while live and live[0][0] < place.first:
            _free(gaps, *heapq.heappop(live)[1:])
        size = _bytes(place)
        index = next(index for index, (start, end) in enumerate(gaps) if end - start >= size)
        place.offset, end = gaps[index]
        gaps[index : index + 1] = [(place.offset + size, end)] if place.offset + size < end else []
        heapq.heappush(live, (place.last, place.offset, place.offset + size))
    return max((place.offset + _bytes(place) for place in places), default=0)


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect.bisect(gaps, (start, end))
    if gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, end))


def _bytes(place: Place) -> int:
    return -(-place.values[0].bytes // _ALIGNMENT) * _ALIGNMENT
