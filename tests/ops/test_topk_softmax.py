import numpy as np
import pytest

from infiniops_jax import topk_softmax
from support.experts import assert_routed


@pytest.mark.parametrize(
    ("dtype", "shape", "topk", "renormalize"),
    [
        pytest.param("bfloat16", (3, 128), 8, True, marks=pytest.mark.smoke),
        pytest.param("float32", (2, 5000), 8, False, marks=pytest.mark.smoke),
        ("float32", (1,), 1, False),
        ("float16", (2, 33, 8), 2, True),
        ("bfloat16", (65, 33), 33, False),
        ("float16", (700, 60), 1, False),
        ("float32", (16, 300), 70, True),
        ("bfloat16", (200, 512), 8, False),
        ("float16", (0, 8), 2, False),
    ],
    ids=str,
)
def test_it_matches_the_reference(run, normal, dtype, shape, topk, renormalize):
    logits = (3 * normal("float32", *shape)).astype(dtype)
    assert_routed(run(topk_softmax, logits, topk, renormalize), logits, topk, renormalize)


@pytest.mark.parametrize(
    ("dtype", "experts", "renormalize"),
    [("bfloat16", 11, False), ("float32", 128, True), ("float16", 5000, False)],
)
def test_ties_nans_and_edges(run, dtype, experts, renormalize):
    logits, last = np.full((8, experts), -np.inf, dtype), experts - 1
    logits[1, [5, last]] = 2
    logits[2, [1, 7, last]] = np.inf, -np.nan, np.nan
    logits[3, [3, 8, 9]] = -0.0, 0.0, -0.0
    logits[4, [2, 4]] = 1, np.inf
    logits[5] = 7
    logits[6, [2, 4, 6]] = -60000, 60000, -2
    logits[7] = np.nan
    weights, ids = run(topk_softmax, logits, 3, renormalize)
    assert ids[:4].tolist() == [[0, 1, 2], [5, last, 0], [7, last, 1], [3, 8, 9]]
    assert np.isnan(weights).sum(-1).tolist() == [3, 0, 3, 0, 3, 0, 0, 3]
    assert_routed((weights, ids), logits, 3, renormalize)
