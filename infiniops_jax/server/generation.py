"""Follows the engine's requests for one HTTP request."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, Self

from infiniops_jax.llama import RequestHandle, Update
from infiniops_jax.server.errors import ApiError
from infiniops_jax.server.metrics import Metrics

Updates = dict[int, list[Update]]  # By the index of their choice.
_UPDATES_PER_TURN = 512  # A few milliseconds' worth, after which other clients get the event loop.


class Generation:
    """The handles of one answer, with `n` choices each. Those that outlive its `with` block are aborted.

    Tasks of its own read the handles, so the engine never waits for a client, however slowly that reads.
    """

    def __init__(self, handles: Sequence[RequestHandle], n: int, metrics: Metrics, start: float) -> None:
        self._handles, self._n, self._metrics, self._start = handles, n, metrics, start
        self._unread: Updates = {}
        self._has_news, self._paused_until = asyncio.Event(), 0.0
        self._tasks: set[asyncio.Future[Any]] = set()
        self._unfinished = len(handles) * n
        self._error: str | None = None

    def __enter__(self) -> Self:
        for index, handle in enumerate(self._handles):
            # This waits during the pauses too. The engine would preempt a request that nobody waits for.
            ending = asyncio.ensure_future(handle)
            self._tasks |= {ending, asyncio.create_task(self._follow(handle, index * self._n, ending))}
        for task in self._tasks:
            task.add_done_callback(self._note_failure)
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._handles:
            handle.abort()
        while self._tasks:
            self._tasks.pop().cancel()
        self._metrics.finished.labels("error" if self._error else "abort").inc(self._unfinished)

    async def read(self, pause: float) -> Updates:
        """The updates since the last call, or none at the end. Later ones gather for `pause` seconds."""
        while self._unfinished and not (self._unread or self._error):
            self._has_news.clear()
            await self._has_news.wait()
        if self._error:
            raise ApiError(500, f"Generation failed: {self._error:.1000}", code="generation_failed")
        unread, self._unread = self._unread, {}
        self._paused_until = time.monotonic() + pause
        self._metrics.new_tokens.inc(sum(len(own) - bool(own[-1].finish_reason) for own in unread.values()))
        return unread

    async def _follow(self, handle: RequestHandle, first_choice: int, ending: asyncio.Future[Any]) -> None:
        count = 0
        async for update in handle:
            if update.error:
                raise RuntimeError(update.error)
            if not count:
                self._metrics.first_token_seconds.observe(time.monotonic() - self._start)
            elif (pause := self._paused_until - time.monotonic()) > 0 and not handle.done():
                await asyncio.wait([ending], timeout=pause)
            elif count % _UPDATES_PER_TURN == 0:
                await asyncio.sleep(0)
            count += 1
            self._unread.setdefault(first_choice + update.sample, []).append(update)
            self._has_news.set()
            if update.finish_reason:
                self._unfinished -= 1
                self._metrics.finished.labels(update.finish_reason).inc()
                self._metrics.request_seconds.observe(time.monotonic() - self._start)

    def _note_failure(self, task: asyncio.Future[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._error = self._error or str(error) or repr(error)
            self._has_news.set()
