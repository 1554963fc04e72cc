"""Attention cases. The reference sees plain sequences, and never a page or a table."""

import jax.numpy as jnp
import numpy as np

from support import assert_rounded
from support.attention_cases import bounds
from support.references import wide


def _masked_attention(q, k, v, visible, scale):
    """The result, and the size of its terms."""
    q, k, v = (np.repeat(wide(x), q.shape[1] // x.shape[1], axis=1).swapaxes(0, 1) for x in (q, k, v))
    weights = np.where(visible, np.exp(scale * q @ k.swapaxes(1, 2)), 0)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return [(weights @ values).swapaxes(0, 1) for values in (v, abs(v))]


class Sequences:
    """Random queries, keys and values, each packed end to end."""

    def __init__(self, rng, dtype, query_lengths, key_lengths, heads=4, kv_heads=2, head_size=64):
        def normal(*shape, spread=1):
            return (spread * rng.standard_normal(shape, np.float32)).astype(dtype)

        self.rng, self.dtype = rng, dtype
        self.query_lengths, self.key_lengths = (
            np.array(query_lengths, np.int32),
            np.array(key_lengths, np.int32),
        )
        # A few keys get most of the weight, so that losing any part of a sequence shows.
        self.q = normal(sum(query_lengths), heads, head_size, spread=3)
        self.k, self.v = (normal(sum(key_lengths), kv_heads, head_size) for _ in "kv")

    def paged(self, page_size, leave_out=0, width=None):
        """Shuffled pages that lack each sequence's last keys. Unused slots and entries hold junk."""
        counts = -(-self.key_lengths // page_size)
        free = iter(self.rng.permutation(counts.sum() + 2))
        table = self.rng.choice(np.int32([-1, 2**31 - 1, 0]), (len(counts), width or counts.max() + 1))
        caches = np.full((2, counts.sum() + 2, page_size, *self.k.shape[1:]), np.nan, self.dtype)
        for row, (count, start) in enumerate(zip(counts, bounds(self.key_lengths), strict=False)):
            table[row, :count] = [next(free) for _ in range(count)]
            keys = np.arange(self.key_lengths[row] - leave_out)
            caches[:, table[row, keys // page_size], keys % page_size] = (
                self.k[start + keys],
                self.v[start + keys],
            )
        return caches[0], caches[1], table

    def last_keys(self, count):
        index = bounds(self.key_lengths)[1:, None] + np.arange(-count, 0)
        return self.k[index], self.v[index]

    def check(self, out, causal, scale=None, nan=(), zero=()):
        """`nan` and `zero` list the sequences whose rows must be that."""
        scale = self.q.shape[-1] ** -0.5 if scale is None else scale
        exact, terms = np.zeros((2, *self.q.shape))
        query_bounds, key_bounds = bounds(self.query_lengths), bounds(self.key_lengths)
        for row, (queries, keys) in enumerate(zip(self.query_lengths, self.key_lengths, strict=True)):
            own, own_keys = slice(*query_bounds[row : row + 2]), slice(*key_bounds[row : row + 2])
            if row in nan:
                exact[own] = np.nan
            elif row not in zero:
                visible = np.tri(queries, keys, keys - queries if causal else keys, bool)
                exact[own], terms[own] = _masked_attention(
                    self.q[own], self.k[own_keys], self.v[own_keys], visible, scale
                )
        # The contract rounds each weight to the dtype, which is half a unit of every term. A score
        # near 15 also carries float32's noise into its exponent.
        noise = float(jnp.finfo(self.dtype).eps) / 2 + 2e-5
        assert_rounded(out.reshape(self.q.shape), exact, self.dtype, terms, noise)
