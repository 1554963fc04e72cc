"""The options of both attention operators, at the edges where libraries have gone wrong."""

from dataclasses import replace

import numpy as np
import pytest

from infiniops_jax import flash_attn_varlen_func, flash_attn_with_kvcache
from support.attention_cases import KvcacheCase, VarlenCase
from support.fp8 import FP8
from support.kvcache import check_kvcache

pytestmark = pytest.mark.attention

EVERY_BIAS = {"window_size": (150, 3), "softcap": 5.0, "alibi": "per sequence"}


SMOKE = {
    "kvcache-biases": KvcacheCase(lengths=(700, 0, 33), queries=3, page_size=16, **EVERY_BIAS),
    "kvcache-rotary": KvcacheCase(
        lengths=(600, 5),
        queries=2,
        new_tokens=3,
        rotary_pairs=11,
        batch_idx=True,
        leftpad=(70, 5),
        causal=True,
    ),
    "kvcache-wide": KvcacheCase(lengths=(700, 0, 33), queries=5, new_tokens=5, group=7, causal=True),
    "varlen-biases": VarlenCase(lengths=((70, 300), (0, 4), (5, 2)), padding=3, head_size=128, **EVERY_BIAS),
    **{
        f"kvcache-{name}": KvcacheCase(
            lengths=(900, 17),
            new_tokens=1,
            rotary_pairs=64,
            rotary_interleaved=False,
            head_size=128,
            page_size=16,
            fp8=dtype,
            scales="per head",
        )
        for dtype, name in FP8.items()
    },
    **{
        f"varlen-{name}": VarlenCase(
            lengths=((70, 150), (3, 3)), dtype="float16", page_size=7, causal=True, fp8=dtype, scales="scalar"
        )
        for dtype, name in FP8.items()
    },
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", SMOKE)
def test_each_kind_of_kernel(run_and_check, name):
    run_and_check(SMOKE[name])


@pytest.mark.parametrize(
    ("keys", "mask", "seen"),
    [
        (5, {"causal": True}, ["11100", "11110", "11111"]),
        (2, {"causal": True}, ["00", "10", "11"]),
        (5, {"window_size": (1, 0)}, ["01100", "00110", "00011"]),
        (5, {"window_size": (0, -1)}, ["00111", "00011", "00001"]),
        (5, {"window_size": (1, 9), "causal": True}, ["01100", "00110", "00011"]),
        (1, {"window_size": (5, 1)}, ["0", "1", "1"]),
    ],
)
def test_three_queries_see_exactly_these_keys(run, limits, keys, mask, seen):
    """With equal scores and a channel for each key, the output draws the mask."""
    size = limits.head_size(8)
    q, v = np.zeros((3, 1, size), "float16"), np.eye(keys, size, dtype="float16")[:, None]
    seen = np.array([[int(digit) for digit in row.ljust(size, "0")] for row in seen])
    counts = seen.sum(1, keepdims=True)
    varlen = run(flash_attn_varlen_func, q, v, v, np.int32([0, 3]), np.int32([0, keys]), 3, keys, **mask)
    kvcache, lse = run(flash_attn_with_kvcache, q[None], v[None], v[None], return_softmax_lse=True, **mask)
    for out in (varlen, kvcache):
        np.testing.assert_array_equal(out.reshape(3, size), (seen / counts.clip(1)).astype("float16"))
    np.testing.assert_allclose(lse.reshape(3, 1), np.where(counts, np.log(counts.clip(1)), np.inf), atol=1e-6)


@pytest.mark.providers("cpu", "cuda", "flash_attn")
@pytest.mark.parametrize("window_size", [(63, 0), (64, 64), (0, 0), (-1, 15), (2**31 - 1, 2**31 - 1)])
def test_window_edges_across_tiles_when_lengths_differ(run_and_check, window_size):
    shared = {"window_size": window_size, "page_size": 16, "dtype": "float16", "kv_heads": 1}
    run_and_check(VarlenCase(lengths=((130, 257), (200, 65), (1, 64), (64, 1)), **shared))
    run_and_check(KvcacheCase(lengths=(1000, 128, 65, 3), queries=18, **shared))


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    "changes",
    [
        {"queries": 17, "group": 1, "new_tokens": 70, "rotary_pairs": 20},
        {"queries": 4, "group": 7, "head_size": 128, "lengths": (5000,)},
        {"queries": 8, "group": 8, "head_size": 128, "lengths": (700, 63, 64, 0) * 9},
        {"queries": 8, "group": 5, "head_size": 256, "dtype": "float16", **EVERY_BIAS},
        {"queries": 16, "group": 4, "head_size": 40, "fp8": "float8_e4m3fn", "rotary_pairs": 8},
        {"queries": 3, "group": 16, "head_size": 136, "fp8": "float8_e5m2", "scales": "per head"},
    ],
    ids=lambda changes: f"{changes['queries']}x{changes['group']}",
)
def test_17_to_64_rows_for_a_kv_head(run_and_check, changes):
    case = KvcacheCase(
        lengths=(1500, 0, -1, 61, 125), new_tokens=changes["queries"], page_size=16, causal=True
    )
    run_and_check(replace(case, **changes))


@pytest.mark.providers("cpu", "cuda", "flash_attn")
@pytest.mark.parametrize("num_splits", [2, 33, 128])
def test_splits_with_no_keys_or_none_in_the_window(run_and_check, num_splits):
    case = KvcacheCase(lengths=(1, 0, 17, -1, 1500), page_size=16, spare=40, num_splits=num_splits)
    run_and_check(replace(case, window_size=(20, 0) if num_splits == 33 else (-1, -1)))


@pytest.mark.providers("cpu", "cuda", "flash_attn")
def test_a_table_for_millions_of_keys(run, limits):
    """The workspace must do for the table's length, and the last entry must be reached."""
    case = KvcacheCase(lengths=(4_000_000, 3), page_size=64, window_size=(999, 0), new_tokens=1, spare=0)
    arguments = limits.fit(replace(case, lengths=(1024, 3))).arguments()
    short = arguments["block_table"]
    table = np.full((2, 4_000_000 // limits.page(64) + 1), -1, np.int32)
    table[0, -short.shape[1] :], table[1, 0] = short[0], short[1, 0]
    changes = {"block_table": table, "cache_seqlens": np.int32(case.lengths)}
    # Without ALiBi or rotary, moving a row along by whole pages changes nothing.
    check_kvcache(run(flash_attn_with_kvcache, **arguments | changes), **arguments)


@pytest.mark.providers("cpu", "cuda", "flash_attn")
def test_a_row_of_130_000_keys(run_and_check):
    run_and_check(KvcacheCase(lengths=(130_000, 2), page_size=16, kv_heads=1, head_size=8))


def test_an_append_stores_tokens_that_are_left_of_the_window(run_and_check):
    run_and_check(KvcacheCase(lengths=(40, 0), new_tokens=300, window_size=(2, 0), page_size=16))


@pytest.mark.parametrize("page_size", [None, 16])
def test_an_append_that_overruns_by_one_token_stores_none(run_and_check, limits, page_size):
    most = 2 * limits.page(16) - 3
    case = KvcacheCase(lengths=(most,) * 3, new_tokens=3, page_size=page_size, spare=0)
    out, *_ = run_and_check(case, cache_seqlens=np.int32([most, most + 1, most]))
    assert np.isnan(out).all((1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "changes",
    [
        {"cache_seqlens": np.int32([20, 21])},  # The rotary tables end at 20.
        {"cache_leftpad": np.int32([3, 10])},
        {"cache_leftpad": np.int32([3, -1])},
        {"cache_batch_idx": np.int32([0, 7])},
        {"cache_batch_idx": np.int32([0, -1])},
    ],
    ids=lambda changes: "".join(f"{name}={value[1]}" for name, value in changes.items()),
)
def test_a_bad_position_pad_or_cache_row_spoils_only_its_sequence(run_and_check, changes):
    case = KvcacheCase(lengths=(20, 9), new_tokens=1, rotary_pairs=8, leftpad=(3, 9), spare=5, junk=1.0)
    out, *_ = run_and_check(case, **changes)
    assert np.isnan(out).all((1, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize(
    "case",
    [
        KvcacheCase(lengths=(0, 0), spare=0),
        KvcacheCase(lengths=(0,), spare=0, page_size=16),
        KvcacheCase(lengths=(5,), queries=0),
        VarlenCase(lengths=(), padding=4),
        VarlenCase(lengths=((0, 0), (0, 9))),
        VarlenCase(lengths=((3, 0),), page_size=16, spare=0),
    ],
    ids=["no-capacity", "no-pages", "no-queries", "only-padding", "no-tokens", "no-keys"],
)
def test_empty_operands(run_and_check, case):
    run_and_check(case)


@pytest.mark.parametrize("page", [0, 1, 2], ids=["read", "first written", "last written"])
def test_an_append_across_pages_with_a_bad_one(run_and_check, limits, page):
    length = 2 * limits.page(16) - 1
    case = KvcacheCase(lengths=(length, length), new_tokens=2, page_size=16)
    table = limits.fit(case).arguments()["block_table"]
    table[1, page] = -1
    out, *_ = run_and_check(case, block_table=table)
    assert np.isnan(out).all((1, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize("window_size", [(2**20, -1), (-1, 2**20), (4, -1)])
def test_under_any_window_queries_rotate_by_their_own_positions(run_and_check, window_size):
    run_and_check(
        KvcacheCase(lengths=(3, 1), queries=9, new_tokens=1, rotary_pairs=8, window_size=window_size)
    )


@pytest.mark.parametrize("softmax_scale", [-0.1, 0.0])
def test_a_scale_that_is_not_positive_keeps_the_softcap_and_alibi(run_and_check, softmax_scale):
    run_and_check(KvcacheCase(lengths=(70, 1), queries=3, softmax_scale=softmax_scale, **EVERY_BIAS))


def test_an_append_to_a_cache_with_fewer_slots_than_a_group_has_heads(run_and_check):
    run_and_check(KvcacheCase(lengths=(1, 0), new_tokens=1, group=8, spare=0, rotary_pairs=8))


def test_the_lse_of_causal_alibi_has_no_shift(run_and_check):
    run_and_check(KvcacheCase(lengths=(3000, 5), queries=2, causal=True, alibi="per head"))
    run_and_check(VarlenCase(lengths=((70, 900), (5, 2)), window_size=(2000, 0), alibi="per sequence"))


@pytest.mark.smoke
@pytest.mark.parametrize("page_size", [None, 16])
def test_grouped_decoding_by_varlen_with_empty_sequences_and_padding(run_and_check, page_size):
    lengths = (0, 50), (1, 900), (0, 0), (1, 0), (1, 3)
    run_and_check(VarlenCase(lengths=lengths, padding=3, spare=0, group=4, causal=True, page_size=page_size))


@pytest.mark.smoke
def test_paged_sequences_that_see_no_key_beside_a_long_one(run_and_check):
    lengths = (200, 200), *[(1, 0)] * 40, (70, 2)
    run_and_check(VarlenCase(lengths=lengths, page_size=16, causal=True))
