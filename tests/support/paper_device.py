"""A device for the engine with no model: a token is a checksum of all that its row can see."""

import math
import zlib
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from infiniops_jax.engine.batch_inputs import DecodeInputs, lay_out
from infiniops_jax.engine.core import Engine
from infiniops_jax.engine.shapes import Limits

VOCABULARY = 7


class Overflow(NamedTuple):
    """A token whose key is NaN. As in attention's kernels, it spoils the earlier keys of its chunk."""

    token: int | None = None
    window: int = 10**6  # A row's result is NaN if one of its last keys is.
    spoils_silently: bool = False  # The spoiled keys are wrong, and not NaN.


NO_OVERFLOW = Overflow()


def _key(before, token, position):
    return zlib.crc32(f"{token} {position}".encode(), before)


def _pick(keys, seed):
    checksum = zlib.crc32(repr((keys, seed)).encode())
    return checksum % VOCABULARY, float(checksum % 2**24)


def alone(request, overflow=NO_OVERFLOW):
    """The tokens and log-probabilities that a request must get."""
    tokens, logprobs, keys = list(request.tokens[: request.prompt_length]), [], []
    while len(tokens) < request.max_length and not (logprobs and tokens[-1] in request.end_tokens):
        if overflow.token in tokens[-overflow.window :]:
            break
        for position in range(len(keys), len(tokens)):
            keys.append(_key(keys[-1] if keys else 0, tokens[position], position))
        token, logprob = _pick(keys, request.sampling.seed)
        tokens.append(token)
        logprobs.append(logprob)
    return tokens, logprobs


class PaperDevice:
    """Like the real one, it sees only the batch inputs, and gets none for a step that repeats."""

    def __init__(self, limits, overflow):
        self.limits, self.overflow, self.steps, self.tokens_computed = limits, overflow, [], 0
        self.pool_pages, self.expected = 0, []
        self.free_cache()

    def free_cache(self):
        self.slots, self.newest, self.inputs, self.reports = {}, [], None, deque()
        self.is_nan = {}

    def has_compiled(self, kind, pool_pages):
        return False

    def expect(self, kinds, pool_pages):
        self.expected.append(kinds)

    def read(self):
        return self.reports.popleft()

    def launch(self, step, pool_pages):
        self.steps.append(step)
        self.pool_pages = pool_pages
        size = self.limits.page_size
        inputs = self.inputs if step.repeats else lay_out(step)
        tokens = [token if token >= 0 else self.newest[~token] for token in inputs.tokens]
        results, written = [], set()
        for row, entries in enumerate(self._rows(inputs, tokens)):
            pages, keys, slots = inputs.block_table[row].tolist(), [], []
            for position in range(entries[-1][1] + 1 if entries else 0):
                slot = pages[position // size] * size + position % size
                assert slot < pool_pages * size
                if position >= entries[0][1]:
                    token, _ = entries[position - entries[0][1]]
                    assert slot not in written
                    written.add(slot)
                    self.slots[slot] = _key(keys[-1] if keys else 0, token, position)
                    self.is_nan[slot] = token == self.overflow.token
                    if self.is_nan[slot]:
                        self._spoil(slots[entries[0][1] :])
                keys.append(self.slots[slot])
                slots.append(slot)
            token, logprob = _pick(keys, int(inputs.sampling.seeds[row, 0]) if inputs.sampling else 0)
            sees_nan = any(self.is_nan[slot] for slot in slots[-self.overflow.window :])
            results.append((token, math.nan if sees_nan else logprob))
        self.tokens_computed += len(written)
        self.newest, logprobs = zip(*results, strict=True)
        self.reports.append((self.newest, logprobs))
        if isinstance(inputs, DecodeInputs):
            self.inputs = inputs._replace(tokens=self.newest, lengths=inputs.lengths + (inputs.lengths >= 0))

    def _spoil(self, slots):
        for slot in slots:
            if self.overflow.spoils_silently:
                self.slots[slot] = 0
            else:
                self.is_nan[slot] = True

    def _rows(self, inputs, tokens):
        """Each row's new (token, position)."""
        if isinstance(inputs, DecodeInputs):
            return [[(t, n)] if n >= 0 else [] for t, n in zip(tokens, inputs.lengths.tolist(), strict=True)]
        chunks = [tokens[a:b] for a, b in pairwise(inputs.query_bounds)]
        lengths = [int(b - a) for a, b in pairwise(inputs.key_bounds)]
        assert all(chunk or not length for chunk, length in zip(chunks, lengths, strict=True))
        return [
            list(zip(chunk, range(length - len(chunk), length), strict=True))
            for chunk, length in zip(chunks, lengths, strict=True)
        ]


def paper_engine(pages, least_pages=None, prefix_caching=True, overflow=NO_OVERFLOW, **changes):
    sizes = {"page_size": 4, "max_rows": 8, "max_tokens": 64, "least_tokens": 4, "steps_in_flight": 3}
    limits = Limits(**sizes | changes, least_pool_tokens=0)
    return Engine(PaperDevice(limits, overflow), limits, least_pages or pages, pages, prefix_caching)
