"""Streaming clients of `/v1/completions` on loopback, in several processes.

They only note what arrives and when. It is parsed once every client has finished.
"""

import asyncio
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import pairwise
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import numpy as np
from engine_work import Record

HOST = "127.0.0.1"
Chunks = list[tuple[float, bytes]]  # Each with the time at which it came. All processes share that clock.
_barrier: Barrier


class Stream(NamedTuple):
    """One request's times."""

    sent: float
    events: list[float]  # Those that have a choice. Each may carry several tokens.
    ended: float
    tokens: int  # As its `usage` says.


def _message(port: int, body: dict[str, Any]) -> bytes:
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    headers = f"Host: {HOST}:{port}\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n{data}".encode()


async def _client(port: int, messages: Sequence[bytes]) -> list[tuple[float, Chunks]]:
    """The first request's time includes connecting. The others use the same connection."""
    answers, sent = [], time.monotonic()
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        for message in messages:
            writer.write(message)
            head = await reader.readuntil(b"\r\n\r\n")
            if not (head.startswith(b"HTTP/1.1 200") and b"chunked" in head):
                raise RuntimeError(f"The answer is no stream: {head + await reader.read(1000)!r}")
            chunks: Chunks = []
            while size := int(await reader.readuntil(b"\r\n"), 16):
                data = await reader.readexactly(size + 2)
                chunks.append((time.monotonic(), data[:-2]))
            await reader.readexactly(2)
            answers.append((sent, chunks))
            sent = time.monotonic()
    return answers


def parse(sent: float, chunks: Chunks) -> Stream:
    times, tokens, unfinished = [], 0, b""
    for arrival, data in chunks:
        *events, unfinished = (unfinished + data).split(b"\n\n")
        for event in (
            json.loads(event.removeprefix(b"data: ")) for event in events if event != b"data: [DONE]"
        ):
            if "error" in event:
                raise RuntimeError(f"A stream has failed: {event}")
            if event["choices"]:
                times.append(arrival)
            if event.get("usage"):
                tokens = event["usage"]["completion_tokens"]
    return Stream(sent, times, chunks[-1][0], tokens)


def _keep(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier


def _run_clients(port: int, of_each: Sequence[Sequence[bytes]]) -> tuple[list[Stream], float]:
    """One process's part. It also gives the CPU time that it took."""

    async def run() -> list[list[tuple[float, Chunks]]]:
        return await asyncio.gather(*(_client(port, messages) for messages in of_each))

    _barrier.wait()
    start = time.process_time()
    try:
        answers = asyncio.run(run())
        seconds = time.process_time() - start
    finally:
        _barrier.wait()
    return [parse(*answer) for own in answers for answer in own], seconds


def summary(streams: Sequence[Stream], new_tokens: int) -> Record:
    """A request's time per token is that from its first event to its last, over all its tokens but one."""
    if (counts := {stream.tokens for stream in streams}) != {new_tokens}:
        raise ValueError(f"Expected answers of {new_tokens} tokens, got {sorted(counts)}.")
    seconds = max(stream.ended for stream in streams) - min(stream.sent for stream in streams)
    tokens, events = len(streams) * new_tokens, sum(len(stream.events) for stream in streams)
    record = {"tokens_per_s": tokens / seconds, "seconds": seconds, "tokens_per_event": tokens / events}
    delays = {
        "first_token": [stream.events[0] - stream.sent for stream in streams],
        "event_gap": [after - before for stream in streams for before, after in pairwise(stream.events)],
        "token": [(stream.events[-1] - stream.events[0]) / max(new_tokens - 1, 1) for stream in streams],
    }
    for name, values in delays.items():
        record |= {
            f"{name}_p{rank}_ms": 1000 * float(np.percentile(values or [0], rank)) for rank in (50, 99)
        }
    return record


@contextmanager
def clients(
    count: int, processes: int, port: int, timeout: float
) -> Iterator[Callable[[Sequence[dict[str, Any]]], tuple[list[Stream], float]]]:
    """Gives a function that deals bodies out, and returns the streams and the busiest process's CPU time."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(processes)

    def send(bodies: Sequence[dict[str, Any]]) -> tuple[list[Stream], float]:
        messages = [_message(port, body) for body in bodies]
        of_each = [messages[client::count] for client in range(count)]
        shares = [(port, of_each[process::processes]) for process in range(processes)]
        parts = pool.starmap_async(_run_clients, shares, chunksize=1).get(timeout)
        return [stream for streams, _ in parts for stream in streams], max(seconds for _, seconds in parts)

    with context.Pool(processes, _keep, [barrier]) as pool:
        yield send
