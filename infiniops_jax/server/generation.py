"""Follows the engine's requests for one HTTP request."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Self

from infiniops_jax.llama import RequestHandle, Update
from infiniops_jax.server.errors import ApiError
from infiniops_jax.server.metrics import Metrics

Updates = dict[int, list[Update]]  # By the index of their choice.


class Generation:
    """The handles of one answer, with `n` choices each. Those that outlive its `with` block are aborted.

    Tasks of its own read the handles, so the engine never waits for a client, however slowly that reads.
    """

    def __init__(
        self,
        handles: Sequence[RequestHandle],
        n: int,
        pause: Callable[[], float],
        metrics: Metrics,
        start: float,
    ) -> None:
        """`pause` gives the seconds for which a handle's tokens gather between two reads."""
        self._handles, self._n, self._pause, self._metrics, self._start = handles, n, pause, metrics, start
        self._unread: Updates = {}
        self._has_news = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._unfinished = len(handles) * n
        self._error: str | None = None

    def __enter__(self) -> Self:
        for index, handle in enumerate(self._handles):
            self._tasks.append(asyncio.create_task(self._follow(handle, index * self._n)))
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._handles:
            handle.abort()
        while self._tasks:
            self._tasks.pop().cancel()
        self._metrics.finished.labels("error" if self._error else "abort").inc(self._unfinished)

    async def read(self) -> Updates:
        """The updates since the last call, or none at the end."""
        while self._unfinished and not (self._unread or self._error):
            self._has_news.clear()
            await self._has_news.wait()
        if self._error:
            raise ApiError(500, f"Generation failed: {self._error:.1000}", code="generation_failed")
        unread, self._unread = self._unread, {}
        return unread

    async def _follow(self, handle: RequestHandle, first_choice: int) -> None:
        has_begun = False
        try:
            async for updates in handle.batches(self._pause):
                for update in updates:
                    self._keep(first_choice + update.sample, update)
                if not has_begun:
                    has_begun = True
                    self._metrics.first_token_seconds.observe(time.monotonic() - self._start)
                self._has_news.set()
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # That of a failed step, and a model's own code may raise anything.
            self._error = self._error or str(error) or repr(error)
            self._has_news.set()

    def _keep(self, choice: int, update: Update) -> None:
        if update.error:
            raise RuntimeError(update.error)
        self._unread.setdefault(choice, []).append(update)
        self._metrics.new_tokens += len(update.token_ids)
        if update.finish_reason:
            self._unfinished -= 1
            self._metrics.finished.labels(update.finish_reason).inc()
            self._metrics.request_seconds.observe(time.monotonic() - self._start)
