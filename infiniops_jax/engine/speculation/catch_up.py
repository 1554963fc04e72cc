"""Plans the launches in which a draft model reads the tokens that it has missed.

It runs only before a step that drafts. So it costs nothing while drafting is paused, and never delays a
first token.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from infiniops_jax.engine.draft_plan import CatchUp
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.waiting import Progress

_DRAFTING_LAG = 1  # A draft model's first pass reads the last stored token too.


class CatchUpPlanner:
    """It knows which full pages have the draft model's keys, so that a cached prefix is read once."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._seen_pages: set[int] = set()

    def note_seen(self, progress: Progress, tokens: int) -> None:
        """The draft model has the keys of that many of the row's tokens."""
        self._seen_pages.update(progress.pages[: max(tokens, 0) // self._limits.page_size])

    def note_blank(self, pages: Iterable[int]) -> None:
        self._seen_pages.difference_update(pages)

    def plan(self, step: Step, may_draft: Sequence[bool], longest: int) -> list[CatchUp]:
        """What must run before `step`, which has just been planned."""
        missed = []
        for index, (progress, start, end) in enumerate(zip(step.rows, step.starts, step.ends, strict=True)):
            if not (may_draft and may_draft[index]):
                progress.draft_lag += end - start
                continue
            if progress.draft_lag > _DRAFTING_LAG and (lag := self._lag(progress)) > _DRAFTING_LAG:
                missed.append((progress, lag))
                self.note_seen(progress, progress.stored - 1 - _DRAFTING_LAG)
            progress.draft_lag = _DRAFTING_LAG
        return self._in_launches(missed, longest)

    def _lag(self, progress: Progress) -> int:
        seen = len([*takewhile(self._seen_pages.__contains__, progress.pages)]) * self._limits.page_size
        return min(progress.draft_lag, progress.stored - 1 + progress.pending_drafts - seen)

    def _in_launches(self, missed: list[tuple[Progress, int]], longest: int) -> list[CatchUp]:
        launches: list[list[tuple[Progress, int, int]]] = []
        room = 0
        for progress, lag in missed:
            while lag > _DRAFTING_LAG:
                if not room:
                    launches.append([])
                    room = self._limits.max_tokens
                count = min(lag - _DRAFTING_LAG, room)
                launches[-1].append((progress, lag, count))
                lag, room = lag - count, room - count
        return [self._launch(chunks, longest) for chunks in launches]

    def _launch(self, chunks: list[tuple[Progress, int, int]], longest: int) -> CatchUp:
        rows, distances, counts = map(list, zip(*chunks, strict=True))
        shape = self._limits.shape(len(rows), sum(counts), longest, may_decode=False)
        return CatchUp(rows, distances, counts, StepKind(shape, samples=False, is_catch_up=True))
