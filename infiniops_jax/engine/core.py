"""Joins the scheduler to the device, for any number of open calls, and outlives their errors."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from infiniops_jax.engine.pool import PagePool
from infiniops_jax.engine.request import Request
from infiniops_jax.engine.scheduler import Scheduler, Step
from infiniops_jax.engine.shapes import Limits


class StepRunner(Protocol):
    def launch(self, step: Step, pool_pages: int) -> None: ...
    def read(self) -> tuple[list[int], list[float]]: ...
    def reset(self) -> None: ...


class Engine:
    """What it does depends on the calls alone, never on timing, so several processes stay in step."""

    def __init__(
        self, runner: StepRunner, limits: Limits, least_pages: int, most_pages: int, prefix_caching: bool
    ) -> None:
        self.runner, self._limits = runner, limits
        self._new_scheduler = lambda: Scheduler(PagePool(least_pages, most_pages), limits, prefix_caching)
        self.scheduler = self._new_scheduler()
        self._in_flight: deque[Step] = deque()
        self._calls: dict[object, Sequence[Request]] = {}
        self._lock = threading.Lock()
        self._interrupted = False

    @contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        """Within it, `advance` works on these requests too. Leaving it cancels them."""
        call = object()
        try:
            with self._turn():
                self._calls[call] = requests
                self.scheduler.submit(requests)
            yield
        finally:
            self._calls.pop(call, None)
            for request in requests:
                request.finish_reason = request.finish_reason or "cancelled"
            # The collector may close a stream in the middle of a turn. The next plan drops it then.
            if not self._lock.locked() and not self._interrupted:
                with self._turn():
                    self.scheduler.drop_ended()

    def advance(self) -> None:
        """Send as many steps as may be in flight, and record the oldest one's tokens."""
        with self._turn():
            while self._may_send() and (step := self.scheduler.plan()):
                self.runner.launch(step, self.scheduler.pool.size)
                self._in_flight.append(step)
            if self._in_flight:
                self.scheduler.record(self._in_flight.popleft(), *self.runner.read())

    def as_ended(self, requests: Sequence[Request]) -> Iterator[int]:
        """Advance until all have ended, and yield each one's index as it does."""
        # Requests start in order, so a step need only look at those that have started.
        started: list[int] = []
        upcoming = 0
        while True:
            while upcoming < len(requests) and (
                requests[upcoming].logprobs or requests[upcoming].finish_reason
            ):
                started.append(upcoming)
                upcoming += 1
            for index in [index for index in started if requests[index].finish_reason]:
                started.remove(index)
                yield index
            if not started and upcoming == len(requests):
                return
            self.advance()

    def _may_send(self) -> bool:
        if self._limits.awaits_prompts and any(step.shape.tokens for step in self._in_flight):
            return False
        return len(self._in_flight) < self._limits.steps_in_flight

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._interrupted:
                self._start_over()
            self._interrupted = True
            yield
            self._interrupted = False

    def _start_over(self) -> None:
        """An error or Ctrl-C may have left anything half done, and deleted the donated cache."""
        self.runner.reset()
        self._in_flight.clear()
        self.scheduler = self._new_scheduler()
        for requests in list(self._calls.values()):
            for request in requests:
                request.mend()
            self.scheduler.submit(requests)
