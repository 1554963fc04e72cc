"""Decides what each step computes. Plain Python: it needs no device.

It plans ahead of the results: a step is planned before the tokens that it feeds back have been read.
The device runs steps in order, so a page that is released can go to the very next step.
"""

import math
from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from infiniops_jax.engine.pool import PagePool, page_digest, pages_for
from infiniops_jax.engine.request import Request
from infiniops_jax.engine.shapes import Limits, Shape, bucket

# A call is first given room for at most this many new tokens a request.
_LIKELY_NEW_TOKENS = 512
# A limit above that says nothing about an answer that may end by itself. The pool starts with room for these.
_SHORT_ANSWER_TOKENS = 64
# Rows take pages for this many tokens together, so that the steps between need no new table.
_TOKENS_AHEAD = 128


class Progress:
    """How far the planned steps take a request."""

    def __init__(self, request: Request, shares_pages: bool) -> None:
        self.request = request
        self.shares_pages = shares_pages  # With the prefix cache, both ways.
        self.borrowed = 0  # How many of its first pages came from the prefix cache.
        self.is_abandoned = False  # The request has started again, so these steps' results do not count.
        self.pages = array("i")
        self.digests: list[bytes] = []  # Of the first full pages.
        self.stored = 0  # Tokens whose keys and values the planned steps store.
        self.length = len(request.tokens)  # With the tokens that those steps make.
        self.row = 0  # In the last step.


class Piece(NamedTuple):
    """A row of a step: the tokens from `start` to `end`."""

    progress: Progress
    start: int
    end: int
    makes_token: bool
    row_before: int  # Whose newest token it takes, if the host has not read that yet.


class Step(NamedTuple):
    pieces: list[Piece]
    shape: Shape
    repeats: bool  # It decodes the rows of the last step, in the same pages.


class Scheduler:
    """First come, first served. Every step decodes all running requests, and fills up with prompts."""

    def __init__(self, pool: PagePool, limits: Limits, prefix_caching: bool) -> None:
        self.pool, self._limits, self._prefix_caching = pool, limits, prefix_caching
        self._page_size = limits.page_size
        self.waiting: deque[Progress] = deque()
        self.running: list[Progress] = []  # Oldest first. Only the last can be within its prompt.
        self._unrecorded: deque[Step] = deque()
        self._longest = 0
        self._repeatable = False

    def submit(self, requests: Sequence[Request]) -> None:
        """Each must fit the pool alone. The pool and the table are sized now, since a change compiles."""
        arrivals = [
            Progress(request, self._prefix_caching) for request in requests if not request.finish_reason
        ]
        lengths = [min(each.request.max_length, each.length + _LIKELY_NEW_TOKENS) - 1 for each in arrivals]
        self._longest = max([self._longest if self.running or self.waiting else 0, *lengths])
        self.waiting += arrivals

        first = arrivals[: self._limits.max_rows]
        digests = [digest for progress in first for digest in self._digests(progress)]
        shared = len(digests) - len(set(digests))
        pages = sum(pages_for(_likely_length(progress), self._page_size) for progress in first) - shared
        self.pool.grow(bucket(pages, self.pool.size))

    def plan(self) -> Step | None:
        """The next step, or `None` if there is none until more results are recorded."""
        self.drop_ended()
        self._provide_pages()
        counts: list[int] = []
        budget = self._limits.max_tokens
        while budget and (len(counts) < len(self.running) or self._admit()):
            progress = self.running[len(counts)]
            counts.append(min(progress.length - progress.stored, budget))
            budget -= counts[-1]
        if not counts:
            return None
        counts[-1] -= self._overhang(counts)

        pieces = []
        for row, (progress, count) in enumerate(zip(self.running, counts, strict=True)):
            end = progress.stored + count
            pieces.append(Piece(progress, progress.stored, end, end == progress.length, progress.row))
            progress.stored, progress.length, progress.row = end, max(progress.length, end + 1), row
        shape = self._limits.shape(len(counts), sum(counts), self._longest)
        step = Step(pieces, shape, repeats=self._repeatable)
        self._repeatable = not shape.tokens and pieces[-1].makes_token
        self._unrecorded.append(step)
        return step

    def record(self, step: Step, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Take a step's results, a row each. Steps come in the order in which they were planned."""
        for piece, token, logprob in zip(step.pieces, tokens, logprobs, strict=False):
            progress, is_finite = piece.progress, math.isfinite(logprob)
            if not is_finite and progress.shares_pages:
                self._quarantine(progress)
            if progress.is_abandoned or not piece.makes_token or progress.request.finish_reason:
                continue
            if not is_finite:
                progress.request.fail()
                continue
            progress.request.add(token, logprob)
            if (piece.end + 1) % self._page_size == 0 and progress.pages:
                self._publish(progress, first=piece.end // self._page_size)
        self._unrecorded.popleft()
        self.drop_ended()

    def drop_ended(self) -> None:
        """Release the requests that need no more steps."""
        ended = [p for p in self.running if p.request.finish_reason or p.length == p.request.max_length]
        for progress in ended:
            self._release(progress)
        self._skip_ended_waiting()

    def _quarantine(self, source: Progress) -> None:
        """Keep a row's pages from every other request, because its logits were not finite.

        Attention multiplies masked values by zero, so one token's NaN also reaches the tokens before it
        in its step. Whoever borrowed pages that the row wrote starts again without the prefix cache.
        So does the row itself if it borrowed any, since the fault may then be another's.
        """
        first, in_flight = source.borrowed, (p.progress for step in self._unrecorded for p in step.pieces)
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
        elif progress in self.waiting:
            self.waiting.remove(progress)
        self.waiting.appendleft(Progress(progress.request, shares_pages=False))

    def _skip_ended_waiting(self) -> None:
        while self.waiting and self.waiting[0].request.finish_reason:
            self.waiting.popleft()

    def _provide_pages(self) -> None:
        """Give each decoding row room for its next token. The newest requests make way for the oldest."""
        short = [
            progress for progress in self.running if progress.length > len(progress.pages) * self._page_size
        ]
        if not short:
            return
        if not self.waiting:
            ahead = {p: min(p.length + _TOKENS_AHEAD, p.request.max_length - 1) for p in self.running}
            if sum(self._lacking(*pair) for pair in ahead.items()) <= self.pool.available_without_growing:
                for progress, length in ahead.items():
                    self._extend(progress, length)
        for progress in short:
            while progress.pages and self._lacking(progress, progress.length) > self.pool.available:
                self.waiting.appendleft(self.running[-1])
                self._release(self.running[-1])
            if progress.pages:
                self._extend(progress, progress.length)

    def _admit(self) -> bool:
        """Start the next request if it fits, with pages for all of its tokens."""
        self._skip_ended_waiting()
        if not self.waiting or len(self.running) == self._limits.max_rows:
            return False
        progress = self.waiting[0]
        if progress.length > len(progress.request.tokens):  # It was put back with results on their way.
            return False
        # The last token is always computed, for its logits.
        shared = self.pool.find(self._digests(progress)[: (progress.length - 1) // self._page_size])
        needed = self._lacking(progress, progress.length) - self.pool.count_held(shared)
        # A page is left for each running request, or this one would soon be put back.
        if needed + len(self.running) > self.pool.available:
            return False
        self.running.append(self.waiting.popleft())
        self.pool.hold(shared)
        progress.pages.extend(shared)
        progress.borrowed, progress.stored = len(shared), len(shared) * self._page_size
        self._extend(progress, progress.length)
        self._publish(progress, first=len(shared))
        return True

    def _overhang(self, counts: list[int]) -> int:
        """How many of the last row's tokens to leave to the next step, to spare this one much padding."""
        tokens = sum(counts)
        padded = self._limits.padded_tokens(tokens)
        overhang = tokens - padded // 2
        # The rows that decode need that next step anyway. They must leave the prompt room to get on.
        pays = counts[0] == 1 and 4 * len(counts) <= padded and 8 * tokens < 7 * padded
        pays &= padded > 2 * self._limits.least_tokens  # A short step is bound by the weights alone.
        return overhang if pays and overhang < counts[-1] else 0

    def _lacking(self, progress: Progress, length: int) -> int:
        return max(0, pages_for(length, self._page_size) - len(progress.pages))

    def _extend(self, progress: Progress, length: int) -> None:
        progress.pages.extend(self.pool.take(self._lacking(progress, length)))
        self._longest = max(self._longest, length)
        self._repeatable = False

    def _release(self, progress: Progress) -> None:
        self.running.remove(progress)
        self.pool.withdraw(progress.pages[progress.stored // self._page_size :])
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
        for start in range(len(digests) * size, len(tokens) - size + 1, size):
            digests.append(
                page_digest(digests[-1] if digests else b"", tokens[start : start + size].tobytes())
            )
        return digests


def _likely_length(progress: Progress) -> int:
    """Of the tokens that it will store."""
    request = progress.request
    new_tokens = request.max_length - progress.length
    if new_tokens > _LIKELY_NEW_TOKENS:
        new_tokens = _SHORT_ANSWER_TOKENS if request.end_tokens or request.stops_at else _LIKELY_NEW_TOKENS
    return progress.length + new_tokens - 1
