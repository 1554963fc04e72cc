"""One request for text, from its body to the last byte of its answer."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from infiniops_jax.server.admission import OpenRequests, read_body
from infiniops_jax.server.answer import Answer, Job
from infiniops_jax.server.encoding import LAST_EVENT, event
from infiniops_jax.server.errors import ApiError, bad_field
from infiniops_jax.server.fields import Fields
from infiniops_jax.server.generation import Generation, Updates
from infiniops_jax.server.metrics import Metrics
from infiniops_jax.server.served_model import ServedModel

T = TypeVar("T")
Reader = Callable[[Fields, ServedModel], Job]
# An event costs far more than a token does, and takes the GIL from the engine's thread. So all streams
# together send about this many, and a busy server puts several tokens in each.
_EVENTS_PER_SECOND = 4000
_LONGEST_PAUSE_SECONDS = 0.25
# Going to a worker and back costs more than such small jobs do.
_MOST_TOKENS_ON_THE_LOOP, _MOST_BYTES_ON_THE_LOOP = 128, 16384
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Resources(NamedTuple):
    """What all exchanges share."""

    open_requests: OpenRequests
    workers: Executor  # For all that may take long, so that the event loop never does.
    metrics: Metrics


class Exchange(Response):
    """A response that does the work while it is being sent, so that it can stop when its client goes."""

    def __init__(self, read: Reader, model: ServedModel, resources: Resources) -> None:
        super().__init__()
        self._read, self._model, self._start = read, model, time.monotonic()
        self._open_requests, self._workers, self._metrics = resources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect), self._open_requests.holding(1):
            body = await read_body(Request(scope, receive))
            await _until_disconnected(self._answer(body, scope, receive, send), receive)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        job = await self._call(self._read_job, body, is_quick=len(body) <= _MOST_BYTES_ON_THE_LOOP)
        count, most = len(job.prompts) * job.params.n, self._open_requests.limit
        if count > most:  # A 429 would have the client try again for ever.
            name = "n" if job.params.n > 1 else "prompt"
            raise bad_field(name, f"makes {count:,} choices in all, and the server holds at most {most:,}")
        with self._open_requests.holding(count - 1):
            # If this is cancelled, the worker drops the handles, which aborts them.
            answer = await self._call(Answer, job, self._model, is_quick=job.starts_quickly)
            self._metrics.prompt_tokens.inc(answer.prompt_tokens)
            pause = self._stream_pause if job.streaming else lambda: _LONGEST_PAUSE_SECONDS
            with Generation(answer.handles, job.params.n, pause, self._metrics, self._start) as generation:
                if job.streaming:
                    await self._stream(job, answer, generation, send)
                else:
                    content = await self._call(answer.whole, await _all_updates(generation))
                    await Response(content, media_type="application/json")(scope, receive, send)

    def _read_job(self, body: bytes) -> Job:
        fields = Fields.of_body(body)
        self._model.require_name(fields.take("model", str))
        try:
            return self._read(fields, self._model)
        except RecursionError:
            raise ApiError(400, "The body is nested too deeply.", code="invalid_value") from None

    async def _stream(self, job: Job, answer: Answer, generation: Generation, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while updates := await generation.read():
                is_quick = not job.params.prompt_logprobs and _size(updates) <= _MOST_TOKENS_ON_THE_LOOP
                if text := await self._call(answer.events, updates, is_quick=is_quick):
                    await write(text)
        except ApiError as error:  # The status has been sent.
            await write(event(error.body()) + LAST_EVENT, more=False)
        else:
            await write(answer.usage_event() + LAST_EVENT, more=False)

    def _stream_pause(self) -> float:
        running = min(self._open_requests.count, self._model.llm.max_num_seqs)
        return min(running / _EVENTS_PER_SECOND, _LONGEST_PAUSE_SECONDS)

    async def _call(self, function: Callable[..., T], *arguments: Any, is_quick: bool = False) -> T:
        """On a worker, unless it `is_quick`."""
        if is_quick:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)


def _size(updates: Updates) -> int:
    """Their tokens. A choice counts as one more, since it may have none."""
    size = len(updates)
    for own in updates.values():
        for update in own:
            size += len(update.token_ids)
    return size


async def _all_updates(generation: Generation) -> Updates:
    gathered: Updates = {}
    while updates := await generation.read():
        for index, own in updates.items():
            gathered.setdefault(index, []).extend(own)
    return gathered


async def _until_disconnected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """In this task. In a new one, no request of a burst would start until all of them had been received."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    deadline, watcher = asyncio.timeout(None), asyncio.create_task(watch())
    try:
        async with deadline:
            await work
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        watcher.cancel()
