"""Attention cases. The reference sees plain sequences, and never a page or a table."""

import jax.numpy as jnp
import numpy as np

from support import assert_rounded, in_float64


@in_float64
def _masked_attention(q, k, v, visible, scale):
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    weights = jnp.where(visible, jnp.exp(scale * jnp.einsum("qhd,khd->hqk", q, k)), 0)
    weights /= jnp.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return [jnp.einsum("hqk,khd->qhd", weights, values) for values in (v, abs(v))]


def bounds(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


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
        query_owner, key_owner = (
            np.repeat(np.arange(len(n)), n) for n in (self.query_lengths, self.key_lengths)
        )
        queries_after = bounds(self.query_lengths)[query_owner + 1] - np.arange(len(self.q))
        keys_after = bounds(self.key_lengths)[key_owner + 1] - np.arange(len(self.k))
        visible = (query_owner[:, None] == key_owner) & ~np.isin(query_owner, zero)[:, None]
        if causal:
            visible &= keys_after >= queries_after[:, None]
        scale = self.q.shape[-1] ** -0.5 if scale is None else scale
        exact, terms = _masked_attention(self.q, self.k, self.v, visible, scale=scale)
        exact = np.where(np.isin(query_owner, nan)[:, None, None], np.nan, exact)
        # The contract rounds each weight to the dtype, which is half a unit of every term. A score
        # near 15 also carries float32's noise into its exponent.
        noise = float(jnp.finfo(self.dtype).eps) / 2 + 2e-5
        assert_rounded(out.reshape(self.q.shape), exact, self.dtype, terms, noise)
