"""How many of the best tokens the device reports, and how the host reads them."""

import math

import numpy as np

from infiniops_jax.engine.request import MAX_TOP_LOGPROBS, TopLogprobs


def padded_count(count: int, vocabulary: int) -> int:
    """Each size compiles once."""
    return min(next(size for size in (0, 1, 8, MAX_TOP_LOGPROBS) if size >= count), vocabulary)


def as_dicts(top: np.ndarray) -> list[TopLogprobs]:
    """From `[rows, 2, count]` tokens and bits. Tokens that are ruled out are left out."""
    logprobs = top[:, 1].view(np.float32)
    rows = map(zip, top[:, 0].tolist(), logprobs.tolist())
    if np.isneginf(logprobs).any():
        return [{token: logprob for token, logprob in row if logprob > -math.inf} for row in rows]
    return list(map(dict, rows))
