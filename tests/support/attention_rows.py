"""The query rows that an attention call must give, in float64, and FlashAttention's tolerance."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from support import FLOAT32_NOISE


@dataclass(frozen=True)
class ScoringOptions:
    """The options that both operators share, under their own names."""

    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: np.ndarray | None = None
    tree_mask: np.ndarray | None = None  # Only `flash_attn_with_kvcache` has it.
    tanh_error: float = 0.0  # No option: that of a provider whose tanh is coarser than float32.

    def distances(self, queries, keys):
        """[queries, keys]: how far each key is to the right of each query. The last two line up."""
        return np.arange(keys) - np.arange(keys - queries, keys)[:, None]

    def visible(self, queries, keys, sequence=0):
        if self.tree_mask is not None:
            tree = self.tree_mask[sequence] if self.tree_mask.ndim == 3 else self.tree_mask
            return np.hstack([np.ones((queries, keys), bool), tree])[:, queries:]
        left, right = self.window_size
        right, distances = 0 if self.causal else right, self.distances(queries, keys)
        return ((left < 0) | (distances >= -left)) & ((right < 0) | (distances <= right))

    def scale(self, head_size):
        return head_size**-0.5 if self.softmax_scale is None else self.softmax_scale

    def bias(self, sequence, queries, keys):
        if self.alibi_slopes is None:
            return np.zeros(())
        slopes = self.alibi_slopes[sequence] if self.alibi_slopes.ndim == 2 else self.alibi_slopes
        return -slopes.astype(np.float64)[:, None, None] * abs(self.distances(queries, keys))


def _by_group(left, right):
    """[heads, rows, n] @ [kv_heads, n, m], where neighbouring heads share a KV head."""
    heads, rows, inner = left.shape
    grouped = left.reshape(len(right), heads // len(right) * rows, inner)
    return (grouped @ right).reshape(heads, rows, right.shape[-1])


def _softmax(q, k, scoring, bias, visible, rounded):
    """The weights and the LSE. `rounded` is applied wherever a naive version would store."""
    scores = rounded(_by_group(rounded(q), rounded(k * scoring.scale(q.shape[-1])).swapaxes(1, 2)))
    if scoring.softcap:
        scores = rounded(scoring.softcap * np.tanh(scores / scoring.softcap))
    scores = np.where(visible, scores + bias.astype(scores.dtype), -np.inf)
    sees_any = visible.any(-1, keepdims=True)
    largest = np.where(sees_any, scores.max(-1, keepdims=True, initial=-np.inf), 0)
    weights = np.exp(scores - largest)
    total = np.where(sees_any, weights.sum(-1, keepdims=True), 1)
    return rounded(weights / total), np.where(sees_any, largest + np.log(total), np.inf)[..., 0]


class ExpectedRows:
    """`[tokens, heads, head_size]` and its LSE. Rows start as padding: zeros, with LSE +inf."""

    def __init__(self, shape, dtype, multiple):
        """`multiple` is how many times a naive version's error the operator may have."""
        self.dtype, self.multiple = jnp.dtype(dtype), multiple
        self.out, self.out_tolerance = np.zeros(shape), np.zeros(shape)
        self.lse, self.lse_tolerance = np.full(shape[:2], np.inf), np.zeros(shape[:2])
        self.may_be_nan, self.unspecified = np.zeros((2, shape[0]), bool)

    def spoil(self, rows):
        self.out[rows] = self.lse[rows] = np.nan

    def attend(self, rows, q, k, v, scoring, sequence):
        """Fill `rows` from one sequence. A key that is lost, as on a bad page, is given as NaN."""
        visible = scoring.visible(len(q), len(k), sequence)
        lost = np.isnan(k).any((1, 2)) | np.isnan(v).any((1, 2))
        nan_queries = np.isnan(q.astype(np.float32)).any((1, 2))
        spoilt = (visible & (lost | nan_queries[:, None])).any(-1)
        q = np.where(nan_queries[:, None, None], 0, q.astype(np.float32))
        k, v = (np.where(lost[:, None, None], 0, x) for x in (k, v))
        q, k, v = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k, v))
        bias = scoring.bias(sequence, *visible.shape)

        weights, lse = _softmax(q, k, scoring, bias, visible, lambda x: x)
        exact = _by_group(weights, v)
        naive_weights, _ = _softmax(q, k, scoring, bias, visible, self._rounded)
        naive = self._rounded(_by_group(naive_weights, self._rounded(v)))

        # The floor is two units in the last place of the terms, and FlashAttention's own 1e-5.
        floor = 2 * float(jnp.finfo(self.dtype).eps) * _by_group(weights, abs(v)) + 1e-5
        tolerance = self.multiple * abs(naive - exact).max(initial=0) + floor
        self.out[rows] = exact.swapaxes(0, 1)
        self.out_tolerance[rows] = (tolerance * visible.any(-1)[:, None]).swapaxes(0, 1)

        # The LSE is float32 whatever the inputs are: each score's noise counts by its weight.
        products = abs(scoring.scale(q.shape[-1])) * _by_group(abs(q), abs(k).swapaxes(1, 2))
        noise = FLOAT32_NOISE * (products + abs(bias) + scoring.softcap + np.log(k.shape[1] + 2))
        noise += scoring.tanh_error * scoring.softcap
        self.lse[rows], self.lse_tolerance[rows] = lse.T, (weights * noise).sum(-1).T

        self.spoil(rows[spoilt])
        self.may_be_nan[rows] = spoilt.any() or nan_queries.any()  # NaN may spread within its sequence.
        if scoring.tree_mask is not None:  # Even a key that it hides from every query is read.
            self.may_be_nan[rows] |= lost.any()

    def _rounded(self, x):
        return x.astype(self.dtype).astype(np.float32)

    def check(self, out, lse=None):
        """`out` is [tokens, heads, head_size], and `lse` [tokens, heads]."""
        assert out.dtype == self.dtype
        self._compare("out", out, self.out, self.out_tolerance)
        if lse is not None:
            assert lse.dtype == np.float32
            self._compare("lse", lse, self.lse, self.lse_tolerance)

    def _compare(self, name, actual, exact, tolerance):
        assert actual.shape == exact.shape
        actual = actual.astype(np.float64)
        with np.errstate(invalid="ignore"):
            right = (actual == exact) | (abs(actual - exact) <= tolerance)
        right |= np.isnan(actual) & np.isnan(exact)
        right[self.may_be_nan] |= np.isnan(actual[self.may_be_nan])
        right[self.unspecified] = True
        if not right.all():
            wrong = np.argwhere(~right)
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{name}{list(at)} is {actual[at]}, not {exact[at]} +- {tolerance[at]:.3g}. "
                f"{len(wrong)} of {right.size} values are wrong, in tokens {np.unique(wrong[:, 0])[:20]}"
            )
