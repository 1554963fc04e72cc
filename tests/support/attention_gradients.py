"""Attention's gradients in NumPy, one sequence and head at a time, and FlashAttention's rule for them."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from support import FLOAT32_NOISE
from support.attention_cases import bounds

NAMES = ("dq", "dk", "dv")
_TIMES_PLAIN = 3
_ENOUGH_ROWS = 32  # With fewer, plain attention may be nearly exact by luck.


def gradients_of(operator, q, k, v, dout, dlse=None, **options):
    """What is tested. With no `dlse`, the call does not return its LSE."""

    def forward(q, k, v):
        results = operator(q, k, v, **options, return_attn_probs=dlse is not None)
        return results if dlse is None else results[:2]

    return jax.vjp(forward, q, k, v)[1](dout if dlse is None else (dout, dlse))


def _behind(queries, keys):
    return np.arange(keys - queries, keys)[:, None] - np.arange(keys)


def _visible(queries, keys, window):
    behind, (left, right) = _behind(queries, keys), window
    return ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def _of_one_head(q, k, v, dout, dlse, slope, *, scale, softcap, window, rounded):
    """`rounded` follows each step that plain attention would store. Rows that are not seen hold zeros."""
    scores, slant = rounded(rounded(q * scale) @ k.T), 1
    if softcap:
        tanh = rounded(np.tanh(scores / softcap))
        scores, slant = rounded(softcap * tanh), 1 - tanh * tanh
    scores = rounded(scores - (slope * abs(_behind(*scores.shape))).astype(scores.dtype))
    scores = np.where(_visible(*scores.shape, window), scores, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True, initial=-1e30))
    weights = rounded(weights / np.maximum(weights.sum(1, keepdims=True), 1e-30))
    dweights = rounded(dout @ v.T)
    dscores = weights * (dweights - (weights * dweights).sum(1, keepdims=True) + dlse[:, None])
    dscores = rounded(rounded(dscores) * slant)
    gradients = rounded(dscores @ k) * scale, dscores.T @ rounded(q * scale), weights.T @ dout
    sizes = abs(scale) * weights * (abs(dout) @ abs(v).T + abs(dlse[:, None]))
    # A kernel makes each score again, and that sum's noise enters an exponent that the LSE cannot correct.
    shaken = weights * (1 + abs(np.where(weights > 0, scores, 0)))
    return [*map(rounded, gradients)], [sizes @ abs(k), sizes.T @ abs(q), shaken.T @ abs(dout)]


@dataclass(frozen=True)
class GradientCase:
    """Packed sequences. Every row that must reach no gradient holds `junk`, in operands and cotangents."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    dtype: str = "bfloat16"
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softmax_scale: float | None = None
    softcap: float = 0.0
    alibi: str | None = None  # "per head" or "per sequence"
    lse: bool = False  # Whether it has a cotangent.
    deterministic: bool = False
    padding: tuple[int, int, int] = (3, 2, 5)  # The rows after the queries, and before and after the keys.
    junk: float = np.nan
    seed: int = 0

    @property
    def _window(self):
        return self.window_size[0], 0 if self.causal else self.window_size[1]

    def rows(self, sequence):
        """Those of its queries, and those of its keys."""
        key_bounds = self.padding[1] + bounds(self.keys)
        return [slice(*each[sequence : sequence + 2]) for each in (bounds(self.queries), key_bounds)]

    def seen(self):
        """Which queries see a key, and which keys are seen."""
        of_queries = np.zeros(sum(self.queries) + self.padding[0], bool)
        of_keys = np.zeros(sum(self.keys) + sum(self.padding[1:]), bool)
        for sequence, lengths in enumerate(zip(self.queries, self.keys, strict=True)):
            (queries, keys), visible = self.rows(sequence), _visible(*lengths, self._window)
            of_queries[queries], of_keys[keys] = visible.any(1), visible.any(0)
        return of_queries, of_keys

    def arguments(self):
        """For `gradients_of`, with `flash_attn_varlen_func`."""
        rng, (of_queries, of_keys) = np.random.default_rng(self.seed), self.seen()

        def tokens(seen, heads, spread=1):
            drawn = spread * rng.standard_normal((len(seen), heads, self.head_size), np.float32)
            return np.where(seen[:, None, None], drawn, self.junk).astype(self.dtype)

        dlse = np.where(of_queries, 4 * rng.standard_normal((self.heads, len(of_queries))), self.junk)
        slopes = rng.uniform(0.01, 0.3, (len(self.queries), self.heads)[self.alibi == "per head" :])
        return {
            "q": tokens(of_queries, self.heads, spread=2),
            "k": tokens(of_keys, self.kv_heads),
            "v": tokens(of_keys, self.kv_heads),
            "dout": tokens(of_queries, self.heads),
            "dlse": dlse.astype(np.float32) if self.lse else None,
            "cu_seqlens_q": bounds(self.queries),
            "cu_seqlens_k": self.padding[1] + bounds(self.keys),
            "max_seqlen_q": max(self.queries, default=0),
            "max_seqlen_k": max(self.keys, default=0),
            "alibi_slopes": slopes.astype(np.float32) if self.alibi else None,
            **{name: getattr(self, name) for name in ("causal", "window_size", "softmax_scale", "softcap")},
            "deterministic": self.deterministic,
        }

    def _reference(self, wide, rounded):
        """The gradients, and the sizes of the terms that each is a sum of."""
        arguments, (of_queries, of_keys) = self.arguments(), self.seen()
        q, k, v, dout = (
            np.where(seen[:, None, None], arguments[name].astype(wide), 0)
            for name, seen in (("q", of_queries), ("k", of_keys), ("v", of_keys), ("dout", of_queries))
        )
        dlse = np.where(of_queries, arguments["dlse"] if self.lse else np.zeros((self.heads, 1)), 0).astype(
            wide
        )
        slopes = np.broadcast_to(arguments["alibi_slopes"] if self.alibi else 0, (len(self.keys), self.heads))
        scale = self.head_size**-0.5 if self.softmax_scale is None else self.softmax_scale
        of_head = partial(
            _of_one_head, scale=scale, softcap=self.softcap, window=self._window, rounded=rounded
        )
        gradients, terms = ([np.zeros_like(x) for x in (q, k, v)] for _ in range(2))
        for (sequence, head), slope in np.ndenumerate(slopes):
            queries, keys = self.rows(sequence)
            own, shared = (queries, head), (keys, head * self.kv_heads // self.heads)
            found = of_head(q[own], k[shared], v[shared], dout[own], dlse[head, queries], slope)
            for totals, parts in zip((gradients, terms), found, strict=True):
                for total, where, part in zip(totals, (own, shared, shared), parts, strict=True):
                    total[where] += part
        return [*map(rounded, gradients)], terms

    def check(self, gradients, nan_queries=slice(0), nan_keys=slice(0), ignored=None):
        """Those rows must be NaN, and the rows of the sequence `ignored` may be anything.

        The error may be three times that of plain attention in the same dtype. The floor is one unit in
        the last place of the largest gradient, and float32's noise. Long sequences have small gradients,
        so each is also judged alone.
        """
        exact, terms = self._reference(np.float64, lambda x: x)
        plain, _ = self._reference(np.float32, lambda x: x.astype(self.dtype).astype(np.float32))
        long = [
            i for i, each in enumerate(zip(self.queries, self.keys, strict=True)) if min(each) >= _ENOUGH_ROWS
        ]
        for index, (name, found) in enumerate(zip(NAMES, gradients, strict=True)):
            assert (found.dtype, found.shape) == (jnp.dtype(self.dtype), exact[index].shape)
            found, side = np.asarray(found, np.float64), min(index, 1)
            is_judged, nan_rows = np.ones(len(found), bool), (nan_queries, nan_keys)[side]
            is_judged[nan_rows] = False
            if ignored is not None:
                is_judged[self.rows(ignored)[side]] = False
            assert np.isnan(found[nan_rows]).all(), f"{name} of a bad row is not NaN"
            assert not found[is_judged & ~self.seen()[side]].any(), f"{name} of an unseen row is not 0"
            for rows in (slice(None), *(self.rows(sequence)[side] for sequence in long)):
                error, of_plain, largest, summed = (
                    np.max(abs(x[rows][is_judged[rows]]), initial=0)
                    for x in (found - exact[index], plain[index] - exact[index], exact[index], terms[index])
                )
                floor = float(jnp.finfo(self.dtype).eps) * largest + FLOAT32_NOISE * summed
                assert error <= _TIMES_PLAIN * of_plain + floor, (
                    f"{name}[{rows}] is off by {error:.3g}, plain by {of_plain:.3g}, floor {floor:.3g}"
                )


def as_batch(case):
    """Its arguments for `flash_attn_func`. Its sequences must be alike, with no padding."""
    arguments = {name: x for name, x in case.arguments().items() if "seqlen" not in name}
    for name in ("q", "k", "v", "dout"):
        arguments[name] = np.stack(np.split(arguments[name], len(case.queries)))
    if case.lse:
        arguments["dlse"] = np.stack(np.split(arguments["dlse"], len(case.queries), 1))
    return arguments


def as_packed(batches):
    return [np.concatenate(np.asarray(each)) for each in batches]
