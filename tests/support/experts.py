"""The operators for mixtures of experts in float64 NumPy, with routings to try and bounds on errors."""

import jax.numpy as jnp
import numpy as np

from support import FLOAT32_NOISE, assert_rounded
from support.references import GATES, gated, product, wide

# Roundings are independent, so a sum of their errors is within this many times the root of the sum of
# their bounds' squares. That is certain for up to 16 of them, and about 9 standard deviations for more.
_SPREAD = 4


def top_k_softmax(logits, topk, renormalize=False):
    logits = wide(logits)
    is_nan = np.isnan(logits)
    ids = np.lexsort((-np.where(is_nan, 0, logits), ~is_nan))[..., :topk]
    with np.errstate(invalid="ignore"):
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        chosen = np.take_along_axis(powers, ids, -1)
        return chosen / (chosen if renormalize else powers).sum(-1, keepdims=True), ids.astype(np.int32)


def assert_routed(actual, logits, topk, renormalize=False):
    weights, ids = top_k_softmax(logits, topk, renormalize)
    np.testing.assert_array_equal(actual[1], ids, strict=True)
    with np.errstate(divide="ignore", invalid="ignore"):  # An exponent's error grows with its size.
        terms = np.nan_to_num(weights * (1 - np.log(weights) / 8))
    assert_rounded(np.asarray(actual[0]), weights, "float32", terms)


def grouped_product(mat_a, mat_b, offs):
    """The result for `[groups, K, N]` matrices, and the size of its terms."""
    results, start = np.zeros((2, len(mat_a), mat_b.shape[2])), 0
    for matrix, end in zip(mat_b, offs.tolist(), strict=True):
        if end > start:
            results[:, start:end], start = product(mat_a[start:end], matrix), end
    return results


def assert_grouped(actual, mat_a, mat_b, offs, trans_b=False, dtype=None):
    exact, terms = grouped_product(mat_a, mat_b.mT if trans_b else mat_b, offs)
    assert_rounded(np.asarray(actual), exact, dtype or mat_a.dtype, terms)


def _growing_ends(rows, groups):
    """Each group is longer than the last by the same amount, so that tiles have every height."""
    triangles = np.arange(1, groups + 1).cumsum()
    return triangles * rows // triangles[-1]


def group_ends(rng, rows, groups):
    """By name. Those from "decreasing" on are valid only when traced."""

    def ends(shares, total=rows):
        return np.cumsum(rng.multinomial(total, shares / shares.sum()))

    named = {
        "even": np.arange(1, groups + 1) * rows // groups,
        "random": ends(np.ones(groups)),
        "growing": _growing_ends(rows, groups),
        "skewed": ends(rng.permutation(0.5 ** np.arange(groups))),
        "one group": np.where(np.arange(groups) < groups // 2, 0, rows),
        "rows left over": ends(np.ones(groups), rows // 2),
        "all empty": np.zeros(groups),
        "decreasing": rng.integers(-3, rows + 1, groups),
        "out of range": np.r_[-(2**31), rows // 3, 2**31 - 1, -1, ends(np.ones(groups))][:groups],
    }
    return {name: each.astype(np.int32) for name, each in named.items()}


def routings(rng, tokens, experts, topk):
    """`topk_ids` by name."""
    shape = (tokens, topk)
    uniform = rng.random((tokens, max(experts, topk))).argsort()[:, :topk] % experts
    bad = uniform.copy()
    bad[::5, -1] = np.resize([experts, -2, 2**31 - 1, -(2**31), 2**28], len(bad[::5]))
    growing = np.searchsorted(_growing_ends(uniform.size, experts), rng.permutation(uniform.size), "right")
    named = {
        "uniform": uniform,
        "growing": growing.reshape(shape),
        "all on one expert": np.full(shape, experts - 1),
        "most experts empty": rng.choice(rng.integers(experts, size=3), shape, p=[0.7, 0.29, 0.01]),
        "some slots unused": np.where(rng.random(shape) < 0.4, -1, uniform),
        "no slot used": np.full(shape, -1),
        "bad ids": bad,
    }
    return {name: ids.astype(np.int32) for name, ids in named.items()}


def mixture(x, w1, w2, weights, ids, activation="silu", rounds_weights=(False, False)):
    """The result with nothing rounded, and how far a kernel's float32 sum may be from it.

    A kernel rounds both products and the gate to the dtype of `x`. With `rounds_weights`, it also
    rounds each weight and each scale of `w1` or `w2`.
    """
    info, name = jnp.finfo(x.dtype), f"{activation}_and_mul"
    unit = float(info.eps) / 2

    def rounding(values):
        return np.square(unit * np.maximum(abs(values), float(info.tiny)))

    def project(rows, matrix, is_rounded):
        """The product, and the squared bound on its error."""
        out, terms = product(rows, matrix.T)
        error = rounding(out) + np.square(FLOAT32_NOISE / _SPREAD * terms)
        return out, error + (rounding(out) + 2 * rounding(rows) @ np.square(matrix.T) if is_rounded else 0)

    out, bound = np.zeros((2, *x.shape))
    for expert in np.intersect1d(ids, np.arange(len(w1))):
        (tokens,) = np.nonzero((ids == expert).any(-1))
        down = wide(w2[expert])
        both, error = project(wide(x[tokens]), wide(w1[expert]), rounds_weights[0])
        (gate, up), (gate_error, up_error) = np.split(both, 2, -1), np.split(error, 2, -1)
        activated, ahead = (each * GATES[name](each) for each in (gate, gate + 1e-6))
        inner = gated(both, name)
        inner_error = (
            np.square((ahead - activated) / 1e-6 * up) * gate_error + np.square(activated) * up_error
        )
        inner_error += rounding(inner) + np.square(FLOAT32_NOISE * inner)
        y, error = project(inner, down, rounds_weights[1])
        own = np.where(ids[tokens] == expert, wide(weights[tokens]), 0)
        out[tokens] += own.sum(-1, keepdims=True) * y
        bound[tokens] += abs(own).sum(-1, keepdims=True) * np.sqrt(error + inner_error @ np.square(down.T))
    out[((ids < -1) | (ids >= len(w1))).any(-1)] = np.nan
    return out, _SPREAD * bound


def assert_mixed(actual, x, *arguments, dtype=None, **options):
    exact, bound = mixture(x, *arguments, **options)
    assert_rounded(np.asarray(actual), exact, dtype or x.dtype, bound, noise=1)


def expert_weights(rng, dtype, experts, hidden, width, *layers):
    """`w1` and `w2`, whose products keep about the size of their inputs."""
    return [
        (rng.standard_normal((*layers, experts, rows, columns), np.float32) / columns**0.5).astype(dtype)
        for rows, columns in ((2 * width, hidden), (hidden, width))
    ]
