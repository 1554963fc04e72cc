"""The engine's core: add a call, abort one, and take a step. It has no thread and no lock."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Protocol

from infiniops_jax.engine.forecast import coming_kinds
from infiniops_jax.engine.pool import PagePool
from infiniops_jax.engine.request import Call, Request, TopLogprobs
from infiniops_jax.engine.scheduler import Scheduler, Step, Totals
from infiniops_jax.engine.scorer import ScoredChunk
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.waiting import Progress

# A call still counts as awaited for this many steps, so that a reader keeps its row between two reads.
_GRACE_STEPS = 16
# Behind the oldest step, so many keep a GPU busy. Further launches would block, and hold its tokens back.
_ENOUGH_QUEUED_TOKENS = 4096


class StepRunner(Protocol):
    """What the engine needs of a device."""

    pool_pages: int  # The size of the last cache that it allocated, or 0.

    def has_compiled(self, kind: StepKind, pool_pages: int) -> bool: ...
    def expect(self, kinds: Sequence[StepKind], pool_pages: int) -> None: ...
    def launch(self, step: Step, pool_pages: int) -> None: ...
    def resize_cache(self, pages: int) -> None: ...
    def read(self) -> tuple[list[int], list[float]]: ...
    def read_details(
        self, step: Step
    ) -> tuple[list[ScoredChunk], list[tuple[Request, list[TopLogprobs]]]]: ...
    def free_cache(self) -> None: ...


class Engine:
    """The loop of plan, launch and read.

    What it does depends on the order of its calls alone, never on timing, so several processes stay in step.
    """

    def __init__(
        self,
        runner: StepRunner,
        limits: Limits,
        least_pages: int,
        most_pages: int,
        prefix_caching: bool,
        make_scheduler: Callable[[PagePool, Limits, bool, Totals], Scheduler] = Scheduler,
    ) -> None:
        self._make_scheduler = make_scheduler
        self.runner, self._limits, self._prefix_caching = runner, limits, prefix_caching
        self._least_pages, self._most_pages = least_pages, most_pages
        self.calls: dict[Call, None] = {}  # Those that have not ended, oldest first.
        self._in_flight: deque[Step] = deque()
        self._steps_taken, self._has_just_failed = 0, False
        self._grace_ends: OrderedDict[Call, int] = OrderedDict()
        self._foreseen_from: set[tuple[StepKind, int]] = set()  # Since the last call came.
        self.totals = Totals()
        self._new_scheduler(least_pages)

    def add(self, call: Call) -> None:
        call.ended += [request for request in call.requests if request.finish_reason]
        if not call.has_ended:
            self.calls[call] = None
            self._foreseen_from.clear()
            self.scheduler.add(call)

    def abort(self, call: Call) -> None:
        if call not in self.calls:
            return
        for request in call.requests:
            if not request.finish_reason:
                request.finish_reason = "abort"
                call.ended.append(request)
        self._forget(call)
        self.scheduler.drop_ended()

    def set_awaited(self, call: Call, is_awaited: bool) -> None:
        """Say whether a caller is waiting for it. Awaited calls go before the others."""
        self._grace_ends.pop(call, None)
        if is_awaited:
            call.is_awaited = True
            self.scheduler.waiting.note_awaited(call)
        elif call in self.calls:
            self._grace_ends[call] = self._steps_taken + _GRACE_STEPS

    def step(self) -> list[Call]:
        """Launch as many steps as may be in flight, and record the oldest. Gives the calls that changed."""
        self._count_step()
        step = None
        try:
            while self._may_launch() and (step := self.scheduler.plan()):
                self._launch(step, self.scheduler.pool.size)
            return self._record(step := self._in_flight.popleft()) if self._in_flight else []
        except BaseException as error:  # A model's own code may raise anything.
            return self._fail(step, error)

    def reset_prefix_cache(self) -> None:
        """With no call open."""
        self.scheduler.pool.forget_all()

    def fill_pool(self) -> None:
        """Allocate the pool at its full size, which it then keeps."""
        try:
            self.runner.resize_cache(self._most_pages)
        except Exception:
            self.free_cache()  # It may have grown in part.
            raise
        self.scheduler.pool.grow(self._most_pages)

    def free_cache(self) -> None:
        """Open requests are recomputed from their tokens so far, in a new cache of the same size."""
        self.runner.free_cache()
        self._in_flight.clear()
        self._new_scheduler(max(self.runner.pool_pages, self._least_pages))
        for call in self.calls:
            self.scheduler.add(call)

    def _launch(self, step: Step, pages: int) -> None:
        if not self.runner.has_compiled(step.kind, pages):  # Otherwise the device should not wait for this.
            self._look_ahead(step, pages)
        self.runner.launch(step, pages)
        self._in_flight.append(step)
        self._look_ahead(step, pages)

    def _look_ahead(self, step: Step, pages: int) -> None:
        """Tell the runner what to compile next. It has no effect on which steps are taken."""
        if self._limits.compiles_ahead and (step.kind, pages) not in self._foreseen_from:
            self._foreseen_from.add((step.kind, pages))
            kinds = coming_kinds(step, self.scheduler, self._limits, more_may_come=len(self.calls) > 1)
            self.runner.expect([step.kind, *kinds], pages)

    def _count_step(self) -> None:
        self._steps_taken += 1
        while self._grace_ends and next(iter(self._grace_ends.values())) < self._steps_taken:
            self._grace_ends.popitem(last=False)[0].is_awaited = False

    def _may_launch(self) -> bool:
        if self._in_flight and self._in_flight[-1].is_constrained:  # The next masks depend on its tokens.
            return False
        if self._limits.awaits_prompts and any(step.shape.tokens for step in self._in_flight):
            return False
        queued_tokens = sum(step.shape.tokens for step in islice(self._in_flight, 1, None))
        return len(self._in_flight) < self._limits.steps_in_flight and queued_tokens < _ENOUGH_QUEUED_TOKENS

    def _record(self, step: Step) -> list[Call]:
        updated: dict[Call, None] = {}
        results = self.runner.read()
        failed = self._record_details(step) if step.kind.gives_logits else []
        for progress in failed + self.scheduler.record(step, *results):
            updated[call := progress.call] = None
            if progress.request.finish_reason:
                call.ended.append(progress.request)
                if call.has_ended:
                    self._forget(call)
        self._has_just_failed = False
        return list(updated)

    def _record_details(self, step: Step) -> list[Progress]:
        """They go before the step's tokens, by which readers count. Gives the rows that have failed."""
        chunks, best = self.runner.read_details(step)
        for request, top_logprobs in best:
            if not request.finish_reason:
                # This replaces any entry whose token was not kept.
                request.top_logprobs[len(request.logprobs) :] = top_logprobs
        return [chunk.row for chunk in chunks if not self.scheduler.record_scores(*chunk)]

    def _fail(self, step: Step | None, error: BaseException) -> list[Call]:
        """Give a step's error to its newest call, which brought what was new in it, and recompute the rest.

        If that has just been tried, all calls of the step get the error.
        """
        in_step = {row.call for row in step.rows} if step else self.calls
        failed = [call for call in self.calls if call in in_step][0 if self._has_just_failed else -1 :]
        for call in failed:
            call.error = error
            self._forget(call)
        self._has_just_failed = bool(self.calls)
        self.free_cache()  # The step may have deleted it, since it is donated.
        return failed

    def _forget(self, call: Call) -> None:
        del self.calls[call]
        self._grace_ends.pop(call, None)
        self.scheduler.waiting.remove(call)
        if not self.calls:
            self.runner.expect([], self.scheduler.pool.size)

    def _new_scheduler(self, pages: int) -> None:
        pool = PagePool(pages, self._most_pages, keeps_pages=self._prefix_caching)
        self.scheduler = self._make_scheduler(pool, self._limits, self._prefix_caching, self.totals)
