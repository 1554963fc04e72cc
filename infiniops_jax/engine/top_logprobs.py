"""How `pick_tokens`'s results reach the host: as one array, which takes one transfer."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine.request import TopLogprobs
from infiniops_jax.ops.pick_tokens import MAX_TOP


def report_shape(rows: int) -> tuple[int, int, int]:
    return rows, 2, 1 + MAX_TOP


def as_report(tokens: jax.Array, logprobs: jax.Array) -> jax.Array:
    return jnp.stack([tokens, logprobs.view(jnp.int32)], 1)


def own_logprobs(report: np.ndarray) -> list[float]:
    return report[:, 1, 0].view(np.float32).tolist()


def as_dicts(report: np.ndarray, count: int) -> list[TopLogprobs]:
    """Each row's best tokens. Those that are ruled out are left out."""
    best = report[:, :, 1 : 1 + count]
    logprobs = best[:, 1].view(np.float32)
    rows = map(zip, best[:, 0].tolist(), logprobs.tolist())
    if np.isneginf(logprobs).any():
        return [{token: logprob for token, logprob in row if logprob > -math.inf} for row in rows]
    return list(map(dict, rows))
