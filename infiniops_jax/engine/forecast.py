"""Foresees the shapes of the coming steps from the requests' lengths, so that they can be compiled ahead.

It takes it that every request runs to its limit, finds nothing in the prefix cache and is never preempted.
A wrong guess costs a compile, and changes no step.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from itertools import islice

from infiniops_jax.engine.scheduler import Scheduler, Step
from infiniops_jax.engine.shapes import Limits, StepKind, StepShape


def coming_kinds(step: Step, scheduler: Scheduler, limits: Limits, more_may_come: bool) -> list[StepKind]:
    """Those after `step`, which has just been planned, in the order of their first use."""
    waiting = [*islice(scheduler.waiting, 2 * limits.max_rows + 1)]
    requests = [progress.request for progress in (*step.rows, *waiting)]
    samples = any(request.sampling.temperature for request in requests)
    ends = [left for row in step.rows[: step.new_tokens] if (left := row.request.max_length - row.length)]
    prompts = deque(
        (progress.length - (progress.stored if progress.pages else 0), left)
        for progress in (*step.rows[step.new_tokens :], *waiting)
        if (left := progress.request.max_length - progress.length)
    )
    sees_the_end = len(waiting) <= 2 * limits.max_rows
    shapes = [*_shapes(step.shape, ends, prompts, limits, scheduler.longest, sees_the_end)]

    # Requests that end early or come later take the batch to the sizes next to this one.
    if decode := next((shape for shape in (step.shape, *shapes) if not shape.tokens), None):
        index = limits.row_sizes.index(decode.rows)
        may_shrink = more_may_come or any(request.end_tokens or request.stops_at for request in requests)
        near = limits.row_sizes[max(index - 2 * may_shrink, 0) : index + 1 + more_may_come]
        place = shapes.index(decode) + 1 if decode in shapes else 0
        shapes[place:place] = [decode._replace(rows=rows) for rows in reversed(near)]
    has_extras = any(request.extras for request in requests)
    scores = any(request.first_unscored is not None for request in requests)
    kinds = [
        StepKind(shape, False, True) if has_extras or (scores and shape.tokens) else StepKind(shape, samples)
        for shape in dict.fromkeys(shapes)
    ]
    return [form for kind in kinds for form in scheduler.forms_of(kind, all_of_them=False)]


def _shapes(
    last: StepShape,
    ends: list[int],
    prompts: deque[tuple[int, int]],
    limits: Limits,
    longest: int,
    sees_the_end: bool,
) -> Iterator[StepShape]:
    """`ends` has the steps left to each decoding row, and `prompts` the tokens to read and to make."""
    heapq.heapify(ends)
    now, last_end = 0, max(ends, default=0)
    while prompts or (ends and sees_the_end):
        chunks, budget = [], limits.max_tokens - len(ends)
        for length, _ in islice(prompts, limits.max_rows - len(ends)):
            if not budget:
                break
            chunks.append(min(length, budget))
            budget -= chunks[-1]
        rows = len(ends) + len(chunks)
        if chunks and (ends or chunks[0] == 1):
            chunks[-1] -= limits.overhang(rows, len(ends) + sum(chunks), chunks[-1])
        shape = limits.shape(rows, len(ends) + sum(chunks), longest)
        if not (chunks or last.tokens):
            shape = limits.draining(shape, last.rows, last_end - now)
        yield (last := shape)

        for chunk in chunks:
            length, new_tokens = prompts.popleft()
            if chunk < length:
                prompts.appendleft((length - chunk, new_tokens))
            else:
                heapq.heappush(ends, now + new_tokens)
                last_end = max(last_end, now + new_tokens)
        now = now + 1 if chunks else ends[0]  # Decode steps are alike until a row ends.
        while ends and ends[0] <= now:
            heapq.heappop(ends)
