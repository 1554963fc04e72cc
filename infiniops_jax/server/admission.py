"""Bounds the work that the server holds: how many requests are open, and how large each body is."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request

from infiniops_jax.server import limits
from infiniops_jax.server.errors import ApiError


class OpenRequests:
    """A count with a limit, for the event loop's thread. Each sample of each prompt counts as one."""

    def __init__(self, limit: int) -> None:
        self.count, self.limit = 0, limit

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if self.count + count > self.limit:
            message = f"The queue is full: this would pass the limit of {self.limit:,} open requests."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self.count += count
        try:
            yield
        finally:
            self.count -= count


async def read_body(request: Request) -> bytes:
    # A web page may post any other type to this machine without the browser asking us first.
    kind = request.headers.get("content-type", "")
    if kind.partition(";")[0].strip().lower() != "application/json":
        message = f"The Content-Type header must be application/json, got {kind!r:.100}."
        raise ApiError(415, message, code="unsupported_media_type")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        message = f"The body did not arrive within {limits.STALL_SECONDS} seconds."
        raise ApiError(408, message, code="request_timeout", headers={"Connection": "close"}) from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        message = f"The body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes."
        raise ApiError(413, message, code="request_too_large")
