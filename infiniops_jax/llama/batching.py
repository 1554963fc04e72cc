"""Lays requests out in batches, pages and prompt chunks. Plain Python: it needs no device.

Every size that reaches a compiled step is rounded up to a power of two, so that few are compiled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_BATCH = 256
_LEAST_TABLE_TOKENS = 1024
_LEAST_CHUNK = 32


def bucket(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int

    @property
    def final_length(self) -> int:
        """The most tokens that it stores. Its last one is never fed back."""
        return len(self.prompt) + self.max_new_tokens - 1

    def pages(self, page_size: int) -> int:
        return pages_for(self.final_length, page_size)


class Chunk(NamedTuple):
    """The arrays of `model.Prefill`, and which rows' prompts end in it."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    query_bounds: np.ndarray
    key_bounds: np.ndarray
    last_tokens: np.ndarray
    completes: np.ndarray


class Batch:
    """Requests that run together. Each holds all the pages that it may come to need."""

    def __init__(self, requests: Sequence[Request], page_size: int) -> None:
        self.requests, self._page_size = requests, page_size
        self.rows = bucket(len(requests))
        counts = [request.pages(page_size) for request in requests]
        width = bucket(max(counts), pages_for(_LEAST_TABLE_TOKENS, page_size))
        self.block_table = np.zeros((self.rows, width), np.int32)
        self.pages = 0
        for row, count in enumerate(counts):
            self.block_table[row, :count] = self.pages + np.arange(count)
            self.pages += count
        self.prompt_lengths = self._by_row([len(request.prompt) for request in requests])
        self.final_lengths = self._by_row([request.final_length for request in requests])

    def _by_row(self, values: list[int]) -> np.ndarray:
        return np.pad(np.array(values, np.int32), (0, self.rows - len(values)))

    def chunks(self, most_tokens: int) -> Iterator[Chunk]:
        """All the prompts, end to end, cut into steps."""
        tokens = np.concatenate([request.prompt for request in self.requests])
        ends = np.cumsum(self.prompt_lengths)
        starts = ends - self.prompt_lengths
        rows = np.repeat(np.arange(self.rows), self.prompt_lengths)
        positions = np.arange(len(tokens)) - starts[rows]
        entries, offsets = np.divmod(positions, self._page_size)
        slots = self.block_table[rows, entries] * self._page_size + offsets

        for first in range(0, len(tokens), most_tokens):
            stop = min(first + most_tokens, len(tokens))
            padding = 0, bucket(stop - first, _LEAST_CHUNK) - (stop - first)
            query_ends = ends.clip(first, stop) - first
            keys = ends.clip(None, stop) - starts.clip(None, stop)
            arrays = (
                np.pad(tokens[first:stop], padding),
                np.pad(positions[first:stop], padding),
                np.pad(slots[first:stop], padding, constant_values=-1),
                np.pad(query_ends, (1, 0)),
                np.pad(np.cumsum(keys), (1, 0)),
                (query_ends - 1).clip(0),
                (first < ends) & (ends <= stop),
            )
            yield Chunk(*(array.astype(np.int32) for array in arrays))


def make_batches(requests: Sequence[Request], pool_tokens: int, page_size: int) -> list[Batch]:
    """Runs of requests, in order, each as long as the pool allows."""
    runs: list[list[Request]] = []
    pages, pool_pages = 0, pages_for(pool_tokens, page_size)
    for request in requests:
        if not runs or len(runs[-1]) == MAX_BATCH or pages + request.pages(page_size) > pool_pages:
            runs.append([])
            pages = 0
        runs[-1].append(request)
        pages += request.pages(page_size)
    return [Batch(run, page_size) for run in runs]
