"""`flash_attn_with_kvcache` with a `tree_mask`."""

from dataclasses import replace

import numpy as np
import pytest

from infiniops_jax import flash_attn_with_kvcache
from support.attention_cases import KvcacheCase
from support.kvcache import check_kvcache

pytestmark = pytest.mark.providers("cpu", "cuda", "xla")
smoke = pytest.mark.smoke


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("keys", "seen"),
    [(5, ["11101", "11000", "11011"]), (3, ["101", "000", "011"]), (2, ["01", "00", "11"])],
)
def test_three_queries_see_exactly_these_keys(run, keys, seen, causal):
    """With equal scores and a channel for each key, the output draws the mask."""
    tree = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)
    q, v = np.zeros((1, 3, 1, 8), "float16"), np.eye(keys, 8, dtype="float16")[None, :, None]
    seen = np.array([[int(digit) for digit in row.ljust(8, "0")] for row in seen])
    counts = seen.sum(1, keepdims=True)
    out, lse = run(flash_attn_with_kvcache, q, v, v, causal=causal, tree_mask=tree, return_softmax_lse=True)
    np.testing.assert_array_equal(out.reshape(3, 8), (seen / counts.clip(1)).astype("float16"))
    np.testing.assert_allclose(lse.reshape(3, 1), np.where(counts, np.log(counts.clip(1)), np.inf), atol=1e-6)


# The tree's keys start before a tile of keys, at its edge and inside it, and cross into the next.
LENGTHS = (0, 1, 63, 100, 128, -1, 250, 1050)


@pytest.mark.parametrize(
    ("queries", "group", "head_size", "changes"),
    [
        pytest.param(5, 3, 64, {"tree": "shared"}, marks=smoke),
        pytest.param(33, 4, 128, {}, marks=smoke),
        (1, 1, 128, {}),
        (64, 1, 128, {"dtype": "float16", "num_splits": 1}),
        (64, 4, 64, {"softcap": 3.0, "page_size": 7}),
        (64, 3, 256, {"tree": "per sequence"}),
        (26, 2, 200, {"page_size": None, "batch_idx": True, "leftpad": (0, 1, 9, 0, 127, 0, 3, 40)}),
        (9, 7, 128, {"fp8": "float8_e4m3fn", "scales": "per head", "layer": 1}),
        (40, 7, 72, {"fp8": "float8_e5m2", "scales": "scalar", "softmax_scale": -0.1}),
    ],
)
@pytest.mark.parametrize("append", [False, True], ids=["read", "append"])
def test_masks_across_tiles(run_and_check, queries, group, head_size, changes, append):
    shape = {
        "queries": queries,
        "group": group,
        "head_size": head_size,
        "new_tokens": queries if append else None,
    }
    run_and_check(replace(KvcacheCase(lengths=LENGTHS, page_size=16, tree="arbitrary", **shape), **changes))


@pytest.mark.parametrize("queries", [6, 48])
@pytest.mark.parametrize("num_splits", [0, 3])
def test_the_tree_of_a_long_sequence_in_splits(run, queries, num_splits):
    case = KvcacheCase(
        lengths=(4090,), queries=queries, new_tokens=queries, kv_heads=1, group=4, tree="arbitrary"
    )
    arguments = replace(case, num_splits=num_splits).arguments()
    arguments["k"] *= 3  # So that the tree's keys outweigh all the others.
    check_kvcache(run(flash_attn_with_kvcache, **arguments), **arguments)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("queries", [7, 40])
def test_each_of_a_block_s_sequences_has_its_own_mask(run_and_check, queries):
    lengths = tuple(range(7)) * 100
    run_and_check(
        KvcacheCase(lengths=lengths, queries=queries, new_tokens=queries, head_size=8, tree="arbitrary")
    )


@pytest.mark.providers("cpu", "cuda")
def test_a_mask_that_is_a_view_in_a_run(run_fused):
    case = KvcacheCase(lengths=(3, 70), queries=6, new_tokens=6, page_size=16, tree="arbitrary")
    arguments = case.arguments()

    def attend(tree_mask, **others):
        return flash_attn_with_kvcache(**others, tree_mask=tree_mask[:, 2:, 3:])

    padded = np.pad(arguments["tree_mask"], [(0, 0), (2, 0), (3, 0)])
    check_kvcache(run_fused(attend, **arguments | {"tree_mask": padded}), **arguments)
