"""What a planned step has beyond a plain one, when the engine speculates."""

from collections.abc import Sequence
from typing import NamedTuple

from infiniops_jax.engine.shapes import StepKind
from infiniops_jax.engine.waiting import Progress


class CatchUp(NamedTuple):
    """One launch of a draft model on tokens that it has missed. Each list has an entry for each row."""

    rows: list[Progress]
    # A chunk begins this many tokens before the row's stored length, which only the device knows.
    distances: list[int]
    counts: list[int]
    kind: StepKind


class DraftPlan(NamedTuple):
    """A step's rows that decode come first, and those that have just started come last."""

    decoding_rows: int = 0  # The device has their tokens.
    continuing_rows: int = 0  # It has their lengths. They include those that decode.
    may_draft: Sequence[bool] = ()  # For each row, if the step drafts.
    catch_ups: Sequence[CatchUp] = ()  # They run before the step.
    may_be_last: bool = False  # If all drafts so far hold, every request ends with it.
