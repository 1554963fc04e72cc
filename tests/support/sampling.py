"""The distribution that `sample` draws from, by sorting in float64, and a test of frequencies."""

import numpy as np
import scipy.special
import scipy.stats


def log_softmax(logits):
    return scipy.special.log_softmax(np.asarray(logits, np.float64), -1)


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0):
    """Of one row's tokens."""
    logits = np.asarray(logits, np.float64)
    kept = np.argsort(-logits, kind="stable")[: 1 if temperature == 0 else top_k or None]
    weights = np.exp((logits[kept] - logits.max()) / (temperature or 1))
    if top_p < 1:
        weights[1 + np.searchsorted(np.cumsum(weights), top_p * weights.sum()) :] = 0
    chances = np.zeros(len(logits))
    chances[kept] = weights / weights.sum()
    return chances


def assert_frequencies(tokens, chances):
    """No token of probability 0 was drawn, and the rest pass a chi-square test at 1e-6."""
    counts = np.bincount(np.ravel(tokens), minlength=len(chances))
    assert not counts[chances == 0].any(), f"drew {np.flatnonzero((chances == 0) & (counts > 0))}"
    # Rare tokens are pooled with those about as likely, until a pool expects some twenty draws.
    order = np.argsort(chances)[np.count_nonzero(chances == 0) :]
    expected = chances[order] / chances.sum() * counts.sum()
    _, pools = np.unique(np.maximum(np.cumsum(expected) // 20, 1), return_inverse=True)
    if pools.max() > 0:
        test = scipy.stats.chisquare(np.bincount(pools, counts[order]), np.bincount(pools, expected))
        assert test.pvalue > 1e-6, test
