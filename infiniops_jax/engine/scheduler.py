"""Decides what each step computes. Plain Python: it needs no device.

It plans ahead of the results: a step is planned before the tokens of the step before have been read.
The device runs steps in order, so a page that is released can go to the very next step.
"""

import math
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from infiniops_jax.engine.draft_plan import DraftPlan
from infiniops_jax.engine.pool import PagePool, page_digest, pages_for
from infiniops_jax.engine.request import Call, TopLogprobs
from infiniops_jax.engine.shapes import Limits, StepKind, StepShape, bucket
from infiniops_jax.engine.waiting import Progress, WaitingQueue

# A call is first given room for at most this many new tokens a request.
_LIKELY_NEW_TOKENS = 512
# A limit above that says nothing about an answer that may end by itself. The pool starts with room for these.
_SHORT_ANSWER_TOKENS = 64
# Rows take pages for this many tokens together, so that the steps between need no new table.
_TOKENS_AHEAD = 128
# With this many rows running for each request that waits, those are the stragglers of a job.
_ROWS_PER_STRAGGLER = 16


class Step(NamedTuple):
    """One launch of the model. Each list has an entry for each row, which computes tokens `start` to `end`.

    An object for each row would keep Python's garbage collector busy.
    """

    rows: list[Progress]
    starts: list[int]
    ends: list[int]
    # In the step before. The device has that row's token, if the host has not read it yet.
    indices_before: Sequence[int]
    new_tokens: int  # The first rows make one each. Only the last row can be within its prompt.
    kind: StepKind
    repeats: bool  # It decodes the rows of the last step, in the same pages.
    # The rows whose prompts it scores, each with the positions whose logits that takes: index, start, end.
    scored: Sequence[tuple[int, int, int]] = ()
    is_constrained: bool = False  # A grammar picks among the tokens of a row.
    draft_plan: DraftPlan = DraftPlan()

    @property
    def shape(self) -> StepShape:
        return self.kind.shape


@dataclass
class Totals:
    """Counts that only grow. They outlive a scheduler."""

    queried_tokens: int = 0  # Of the requests that have started, each time that they did.
    cached_tokens: int = 0  # Those of them whose pages were there.
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """A continuous-batching scheduler. Each step decodes all running requests, and fills up with prompts."""

    def __init__(self, pool: PagePool, limits: Limits, prefix_caching: bool, totals: Totals) -> None:
        self.pool, self._limits, self._prefix_caching, self._totals = pool, limits, prefix_caching, totals
        self._page_size = limits.page_size
        self._lookahead = 0  # A page's contents also depend on this many tokens after it.
        self.waiting = WaitingQueue()
        self.running: list[Progress] = []  # Oldest first. Only the last can be within its prompt.
        self._may_need_sampler: set[Progress] = set()  # Of those.
        self._unrecorded: deque[Step] = deque()
        self.longest = 0  # The tokens that a row of the block table must have room for.
        self._repeatable = False
        self._last_decode: Step | None = None  # Until the next request starts.

    def add(self, call: Call) -> None:
        """Each request must fit the pool alone. The pool and the table are sized now: a change compiles."""
        arrivals = [
            Progress(each, call, shares_pages=self._prefix_caching or bool(each.group))
            for each in call.requests
            if not each.finish_reason
        ]
        lengths = [min(each.request.max_length, each.length + _LIKELY_NEW_TOKENS) - 1 for each in arrivals]
        is_busy = bool(self.running or self.waiting)
        self.longest = max([self.longest if is_busy else 0, *lengths])
        self.pool.growth = self._limits.busy_pool_growth if is_busy else self._limits.pool_growth
        for progress in arrivals:
            self.waiting.append(progress)

        first = arrivals[: self._limits.max_rows]
        digests = [digest for progress in first for digest in self._digests(progress)]
        shared = len(digests) - len(set(digests))
        pages = sum(pages_for(_likely_length(progress), self._page_size) for progress in first) - shared
        self.pool.grow(bucket(pages, self.pool.size, self.pool.growth))

    def plan(self) -> Step | None:
        """The next step, or `None` if there is none until more results are recorded."""
        self.drop_ended()
        self._make_way_for_awaited()
        self._provide_pages()
        counts = self._fill_step()
        self.pool.drop_released()
        if not counts:
            return None
        step = self._next_step(counts)
        self._repeatable = not step.shape.tokens and step.new_tokens == len(self.running)
        self._last_decode = None if step.shape.tokens else step
        self._unrecorded.append(step)
        return step

    def record(self, step: Step, tokens: Sequence[int], logprobs: Sequence[float]) -> list[Progress]:
        """Take the oldest step's results, a row each. Gives the requests that got a token or ended."""
        updated = self._take_results(step, tokens, logprobs)
        self._unrecorded.popleft()
        self.drop_ended()
        return updated

    def record_scores(
        self, progress: Progress, start: int, logprobs: list[float], top_logprobs: list[TopLogprobs]
    ) -> bool:
        """Take a row's scores from the oldest step, before `record`. `False` means that it has failed."""
        request, has_nan = progress.request, any(map(math.isnan, logprobs))
        if has_nan and progress.shares_pages:
            self._quarantine(progress)
        if progress.is_abandoned or request.finish_reason:
            return True
        if has_nan:
            request.fail_on_logits("the prompt")
        elif request.scores:
            request.scores.add(start, logprobs, top_logprobs)
        return not has_nan

    def drop_ended(self) -> None:
        """Release the requests that need no more steps."""
        ended = [p for p in self.running if p.request.finish_reason or p.length == p.request.max_length]
        for progress in ended:
            self._release(progress)

    def forms_of(self, kind: StepKind, all_of_them: bool) -> list[StepKind]:
        """What to compile for a step of this kind: the likely forms, or all."""
        return [kind]

    def _take_results(self, step: Step, tokens: Sequence[int], logprobs: Sequence[float]) -> list[Progress]:
        within_prompt = None if step.new_tokens == len(step.rows) else step.rows[-1]
        return self._add_tokens(zip(step.rows, tokens, logprobs, strict=False), within_prompt)

    def _add_tokens(
        self, results: Iterable[tuple[Progress, int, float]], within_prompt: Progress | None = None
    ) -> list[Progress]:
        """Gives a row for each token that counted."""
        updated, page_size, lookahead = [], self._page_size, self._lookahead
        for progress, token, logprob in results:
            request, is_finite = progress.request, math.isfinite(logprob)
            if not is_finite and progress.shares_pages:
                self._quarantine(progress)
            if progress.is_abandoned or progress is within_prompt or request.finish_reason:
                continue
            updated.append(progress)
            if is_finite:
                request.add(token, logprob)
            else:
                request.fail_on_logprob(logprob)
            if request.error:
                self.pool.forget(progress.digests[progress.borrowed :])
            elif progress.shares_pages and len(request.tokens) % page_size == lookahead and progress.pages:
                self._publish(progress, first=len(request.tokens) // page_size - 1)
        return updated

    def _fill_step(self) -> list[int]:
        """Start what fits. Gives the tokens that each row of the step lacks."""
        rows, most = self.running, self._limits.max_tokens
        counts = [progress.length - progress.stored for progress in rows]
        total = sum(counts)
        while total < most and not self._leaves_other_answers(total) and self._admit():
            counts.append(rows[-1].length - rows[-1].stored)
            total += counts[-1]
        return counts

    def _next_step(self, counts: list[int]) -> Step:
        return self._repeated() if self._repeatable else self._new_step(counts)

    def _new_step(self, counts: list[int], may_decode: bool = True) -> Step:
        rows, limits = self.running[: len(counts)], self._limits
        counts[-1] -= max(sum(counts) - limits.max_tokens, 0)
        if counts[0] == 1:
            counts[-1] -= limits.overhang(len(rows), sum(counts), counts[-1])
        starts, indices_before = [p.stored for p in rows], [p.row_index for p in rows]
        ends = list(map(operator.add, starts, counts))
        new_tokens = len(rows) - (ends[-1] < rows[-1].length)
        scored, has_extras, is_constrained = [], False, False
        if self._may_need_sampler:
            scored = _scored(rows, starts, ends)
            has_extras = any(row.request.extras for row in rows[:new_tokens])
            is_constrained = any(row.request.grammar for row in rows[:new_tokens])

        shape = limits.shape(len(rows), sum(counts), self.longest, may_decode and not scored)
        if self._last_decode and not shape.tokens:
            steps_left = max([progress.request.max_length - progress.length for progress in rows])
            shape = limits.draining(shape, self._last_decode.shape.rows, steps_left)
        if scored or has_extras:
            kind = StepKind(shape, samples=False, gives_logits=True)
        else:
            kind = StepKind(shape, any(progress.request.sampling.temperature for progress in rows))
        for index, progress in enumerate(rows):
            progress.stored, progress.row_index = ends[index], index
            progress.length += index < new_tokens
        return Step(rows, starts, ends, indices_before, new_tokens, kind, False, scored, is_constrained)

    def _repeated(self) -> Step:
        last = self._last_decode
        assert last
        for progress in last.rows:
            progress.stored = progress.length
            progress.length += 1
        ends = [end + 1 for end in last.ends]
        return last._replace(starts=last.ends, ends=ends, indices_before=range(len(ends)), repeats=True)

    def _quarantine(self, source: Progress) -> None:
        """Keep a row's pages from every other request, because its logits were not finite.

        Attention multiplies masked values by zero, so one token's NaN also reaches the tokens before it
        in its step. Whoever borrowed pages that the row wrote starts again without the prefix cache.
        So does the row itself if it borrowed any, since the fault may then be another's.
        """
        first, in_flight = source.borrowed, (row for step in self._unrecorded for row in step.rows)
        affected = [
            progress
            for progress in dict.fromkeys([*in_flight, *self.running])
            if progress is source
            or (
                progress.borrowed > first
                and progress.digests[first : first + 1] == source.digests[first : first + 1]
            )
        ]
        for progress in reversed(affected):
            self.pool.forget(progress.digests)
            progress.shares_pages = False
            if progress.borrowed and not progress.is_abandoned and not progress.request.finish_reason:
                self._start_again(progress)

    def _start_again(self, progress: Progress) -> None:
        progress.is_abandoned = True
        if progress.pages:
            self._release(progress)
        self.waiting.prepend(Progress(progress.request, progress.call, shares_pages=False))

    def _make_way_for_awaited(self) -> None:
        """Preempt what nobody waits for, such as half-read streams, while it holds up an awaited call."""
        if not ((head := self.waiting.head()) and head.call.is_awaited):
            return
        for progress in [progress for progress in reversed(self.running) if not progress.call.is_awaited]:
            has_rows = len(self.running) + self.waiting.count(head.call) <= self._limits.max_rows
            if has_rows and self._fits(head, self._cached_prefix(head)):
                return
            self._preempt(progress)

    def _preempt(self, progress: Progress) -> None:
        """It is recomputed later from its tokens so far."""
        self._totals.preemptions += 1
        self._release(progress)
        self.waiting.prepend(progress)

    def _provide_pages(self) -> None:
        """Give each decoding row room for its next token. If need be, preempt the newest not awaited."""
        if not (short := self._short_of_pages()):
            return
        if not self.waiting:
            # Within the table's reach, or the step at which it widens would depend on the pool's size.
            reach = self._limits.table_reach(max(self.longest, *(p.length for p in self.running)))
            ahead = {p: min(p.length + _TOKENS_AHEAD, p.request.max_length - 1, reach) for p in self.running}
            if sum(self._lacking(*pair) for pair in ahead.items()) <= self.pool.available_without_growing:
                for progress, length in ahead.items():
                    self._extend(progress, length)
        for progress in short:
            while progress.pages and self._lacking(progress, progress.length) > self.pool.available:
                self._preempt(min(reversed(self.running), key=lambda other: other.call.is_awaited))
            if progress.pages:
                self._extend(progress, progress.length)

    def _short_of_pages(self) -> list[Progress]:
        page_size = self._page_size
        return [progress for progress in self.running if progress.length > len(progress.pages) * page_size]

    def _leaves_other_answers(self, tokens: int) -> bool:
        """Whether a prompt's other answers start a step later, to spare much padding in one of `tokens`.

        Each computes only the prompt's last page, so together they make a small step.
        """
        if not (self.running and (group := self.running[-1].request.group)):
            return False
        limits, padded = self._limits, self._limits.padded_tokens(tokens)
        if padded <= limits.saturating_tokens or tokens + self._page_size <= padded:
            return False
        others = [progress.request.group for progress in islice(self.waiting, limits.max_rows)]
        if (more := len(others) * self._page_size) + tokens > limits.max_tokens or set(others) != {group}:
            return False
        return limits.padded_tokens(tokens + more) > padded + limits.padded_tokens(more)

    def _admit(self) -> bool:
        """Start the next request if it fits, with pages for all of its tokens."""
        if len(self.running) == self._limits.max_rows or not (progress := self.waiting.head()):
            return False
        if progress.length > len(progress.request.tokens):  # It was preempted with results on their way.
            return False
        if not self._fits(progress, shared := self._cached_prefix(progress)):
            return False
        self.waiting.remove_first(progress.call)
        self.running.append(progress)
        if progress.request.extras or progress.request.computes_scores:
            self._may_need_sampler.add(progress)
        self._last_decode = None
        self.pool.hold(shared)
        progress.pages.extend(shared)
        progress.borrowed, progress.stored = len(shared), len(shared) * self._page_size
        self._totals.queried_tokens += progress.length
        self._totals.cached_tokens += progress.stored
        self._extend(progress, progress.length)
        self._publish(progress, first=len(shared))
        return True

    def _cached_prefix(self, progress: Progress) -> list[int]:
        # The last token is always computed, for its logits. So are those that are still to be scored.
        unscored = progress.request.first_unscored
        known = progress.length - 1 if unscored is None else unscored
        return self.pool.find(self._digests(progress)[: known // self._page_size])

    def _fits(self, progress: Progress, shared: list[int]) -> bool:
        needed = self._lacking(progress, progress.length) - self.pool.count_held(shared)
        # A page is left for each running request, or this one would soon be preempted.
        if needed + len(self.running) > self.pool.available:
            return False
        if len(self.running) < self._limits.saturating_tokens:
            return True
        # Left to a wave of their own, stragglers would cost more steps than preempting as many does.
        if not any(islice(self.waiting, len(self.running) // _ROWS_PER_STRAGGLER, None)):
            return True
        # One more row makes such a step no more efficient, so it is not worth the risk of a preemption.
        spare, rows = self.pool.available - needed, [*self.running, progress]
        if spare >= len(rows) * pages_for(_LIKELY_NEW_TOKENS, self._page_size):
            return True
        return spare * self._page_size >= sum(_likely_length(each) + 1 - each.length for each in rows)

    def _lacking(self, progress: Progress, length: int) -> int:
        return max(0, pages_for(length, self._page_size) - len(progress.pages))

    def _extend(self, progress: Progress, length: int) -> None:
        progress.pages.extend(self.pool.take(self._lacking(progress, length)))
        self.longest = max(self.longest, length)
        self._repeatable = False

    def _release(self, progress: Progress) -> None:
        self.running.remove(progress)
        self._may_need_sampler.discard(progress)
        self.pool.withdraw(progress.pages[(progress.stored - self._lookahead) // self._page_size :])
        self.pool.release(progress.pages)
        del progress.pages[:]
        self._repeatable = False

    def _publish(self, progress: Progress, first: int) -> None:
        """Pages are published before they are stored, so that prompts of one step can share them.

        Nobody finds one too soon: a request starts only once all tokens of those before it are planned,
        and `_release` withdraws the pages that no step came to store.
        """
        for page, digest in zip(progress.pages[first:], self._digests(progress)[first:], strict=False):
            self.pool.publish(page, digest)

    def _digests(self, progress: Progress) -> list[bytes]:
        if not progress.shares_pages:
            return []
        tokens, digests, size = progress.request.tokens, progress.digests, self._page_size
        root = b"" if self._prefix_caching else progress.request.group
        span = size + self._lookahead
        for start in range(len(digests) * size, len(tokens) - span + 1, size):
            digests.append(
                page_digest(digests[-1] if digests else root, tokens[start : start + span].tobytes())
            )
        return digests


def _scored(rows: list[Progress], starts: list[int], ends: list[int]) -> list[tuple[int, int, int]]:
    scored = []
    for index, (row, start, end) in enumerate(zip(rows, starts, ends, strict=True)):
        if (first := row.request.first_unscored) is not None:
            start, end = max(start, first), min(end, row.request.prompt_length - 1)
            if start < end:
                scored.append((index, start, end))
    return scored


def _likely_length(progress: Progress) -> int:
    """Of the tokens that it will store."""
    request = progress.request
    new_tokens = request.max_length - progress.length
    if new_tokens > _LIKELY_NEW_TOKENS:
        new_tokens = _SHORT_ANSWER_TOKENS if request.end_tokens or request.stops_at else _LIKELY_NEW_TOKENS
    return progress.length + new_tokens - 1
