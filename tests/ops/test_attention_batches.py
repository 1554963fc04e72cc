"""Batches as serving has them, large enough for a GPU to split, reorder and distribute their work."""

from dataclasses import replace

import numpy as np
import pytest

from infiniops_jax import flash_attn_varlen_func, flash_attn_with_kvcache
from support import assert_same_bits
from support.attention_cases import KvcacheCase, VarlenCase

pytestmark = pytest.mark.providers("cpu", "cuda")

# A prompt's chunk, decoding rows of which one is long, a few drafted tokens, and an empty row.
MIXED_STEP = VarlenCase(
    lengths=((1, 130), (70, 1500), (1, 4001), (0, 9), (5, 2100), (1, 1)), causal=True, page_size=16, padding=3
)
LAYOUTS = {
    "pages of 16": {},
    "pages of 48": {"page_size": 48, "dtype": "float16", "layer": 1},
    "pages of 7": {"page_size": 7, "group": 7, "kv_heads": 1},
    "side by side": {"page_size": None, "group": 1},
    "fp8": {"fp8": "float8_e4m3fn", "scales": "per head"},
    "biases": {"window_size": (1300, 0), "softcap": 20.0, "alibi": "per sequence"},
}


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mixed_step(run_and_check, layout, head_size):
    run_and_check(replace(MIXED_STEP, head_size=head_size, **LAYOUTS[layout]))


@pytest.mark.parametrize(("queries", "head_size"), [(4, 128), (9, 64), (16, 128), (70, 200)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_drafted_tokens_on_long_caches(run_and_check, layout, queries, head_size):
    case = KvcacheCase(
        lengths=(2500, -1, 0, 1023),
        queries=queries,
        new_tokens=queries,
        rotary_pairs=24,
        causal=True,
        page_size=16,
        group=4,
        head_size=head_size,
    )
    run_and_check(replace(case, **LAYOUTS[layout]))


@pytest.mark.smoke
@pytest.mark.parametrize(
    "case",
    [
        VarlenCase(lengths=((40, 1300), (1, 1100), (130, 130)), causal=True, page_size=16, head_size=128),
        KvcacheCase(lengths=(1300, 7), leftpad=(5, 2), queries=9, new_tokens=9, rotary_pairs=8),
    ],
    ids=["varlen", "kvcache"],
)
def test_many_rows_with_split_keys(run_and_check, case):
    run_and_check(case)


@pytest.mark.parametrize("entry", [0, 100, 250])
def test_a_bad_page_in_any_piece_spoils_only_its_sequence(run_and_check, entry):
    table = MIXED_STEP.arguments()["block_table"]
    table[2, entry] = 10**6
    out, *_ = run_and_check(MIXED_STEP, block_table=table)
    assert np.flatnonzero(np.isnan(out).any((1, 2))).tolist() == [71]


@pytest.mark.parametrize("page_size", [None, 16, 256])
@pytest.mark.parametrize("window_size", [(-1, 0), (150, 0)])
def test_nan_round_a_sequence_changes_no_bit(run, page_size, window_size):
    """Every other sequence is NaN, and so is what lies past a length or left of a window."""
    keys = [127, 128, 129, 143, 144, 145, 192, 255, 256, 257, 406, 1153]
    lengths = tuple(pair for count in keys for pair in ((33, count), (3, 50)))
    case = VarlenCase(lengths=lengths, page_size=page_size, window_size=window_size, head_size=128)
    clean, spoilt = (replace(case, junk=junk).arguments() for junk in (1.0, np.nan))
    for odd in range(1, len(lengths), 2):
        spoilt["q"][slice(*spoilt["cu_seqlens_q"][odd : odd + 2])] = np.nan
        own = spoilt["block_table"][odd, 0] if page_size else slice(*spoilt["cu_seqlens_k"][odd : odd + 2])
        spoilt["k"][own] = spoilt["v"][own] = np.nan
    kept = np.arange(len(clean["q"])) % 36 < 33
    expected, actual = (run(flash_attn_varlen_func, **given)[0][kept] for given in (clean, spoilt))
    assert np.isfinite(expected.astype(np.float32)).all()
    assert_same_bits(actual, expected)


@pytest.mark.providers("cuda")
@pytest.mark.parametrize(("sequences", "kv_heads", "page_size"), [(150, 3, 16), (700, 1, None)])
def test_prompts_whose_keys_overflow_the_l2(run_and_check, rng, sequences, kv_heads, page_size):
    lengths = tuple((n, n) for n in rng.integers(1, 400, sequences).tolist())
    run_and_check(
        VarlenCase(lengths=lengths, kv_heads=kv_heads, head_size=128, causal=True, page_size=page_size)
    )


@pytest.mark.providers("cuda")
@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 1), (40, 8), (1100, 2)])
def test_ragged_decode_with_one_long_row(run_and_check, rng, batch, kv_heads):
    lengths = rng.integers(-1, 200, batch)
    lengths[batch // 2] = 40_000 // kv_heads
    case = KvcacheCase(lengths=tuple(lengths.tolist()), kv_heads=kv_heads, page_size=16, new_tokens=1)
    run_and_check(replace(case, head_size=128, rotary_pairs=64))


@pytest.mark.providers("cuda")
@pytest.mark.parametrize("kind", ["varlen", "kvcache"])
def test_the_order_in_which_blocks_take_work_changes_no_bit(run, kind):
    shared = {"kv_heads": 8, "group": 4, "head_size": 128, "page_size": 16, "causal": True}
    if kind == "varlen":
        lengths = (300, 3000), (1, 9000), *((n, 3 * n) for n in range(1, 120, 7))
        operator, case = flash_attn_varlen_func, VarlenCase(lengths=lengths, **shared)
    else:
        operator, case = flash_attn_with_kvcache, KvcacheCase(lengths=(9000, 40, 700), queries=8, **shared)
    arguments = case.arguments()
    first, *others = (run(operator, **arguments)[0] for _ in range(8))
    for other in others:
        assert_same_bits(other, first)
