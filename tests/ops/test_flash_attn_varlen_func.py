import numpy as np
import pytest

from infiniops_jax import flash_attn_varlen_func
from support.attention import Sequences
from support.attention_cases import bounds

pytestmark = pytest.mark.attention

# Whole prompts round the edges of tiles, a later chunk, more queries than keys, and empty ones.
QUERIES = [1, 65, 0, 200, 33, 9, 3]
KEYS = [1, 65, 7, 200, 290, 4, 0]


def attend(run, case, page_size=None, **changes):
    k, v, table = case.paged(page_size) if page_size else (case.k, case.v, None)
    arguments = {
        "q": case.q,
        "k": k,
        "v": v,
        "cu_seqlens_q": bounds(case.query_lengths),
        "cu_seqlens_k": bounds(case.key_lengths),
        "max_seqlen_q": int(case.query_lengths.max()),
        "max_seqlen_k": int(case.key_lengths.max()),
        "causal": True,
        "block_table": table,
    }
    return run(flash_attn_varlen_func, **arguments | changes)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (8, 2), (7, 1)])
def test_paged_causal_prefill(run, rng, limits, dtype, head_size, heads, kv_heads):
    case = Sequences(rng, dtype, QUERIES, KEYS, heads, kv_heads, head_size)
    case.check(attend(run, case, limits.page(16)), causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("head_size", "page_size"), [(128, None), (8, 1), (72, 7), (256, 256), (200, None)])
def test_other_layouts_and_head_sizes(run, rng, limits, causal, head_size, page_size):
    case = Sequences(rng, "bfloat16", QUERIES, KEYS, head_size=limits.head_size(head_size))
    case.check(attend(run, case, limits.page(page_size), causal=causal), causal)


@pytest.mark.providers("cpu", "xla")
@pytest.mark.parametrize("head_size", [59, 64])
def test_float32(run, rng, head_size):
    case = Sequences(rng, "float32", QUERIES, KEYS, head_size=head_size)
    case.check(attend(run, case, page_size=16), causal=True)


@pytest.mark.parametrize("scale", [0.05, 0.0, -0.1])
def test_softmax_scale(run, rng, scale):
    case = Sequences(rng, "float16", [70], [200])
    case.check(attend(run, case, softmax_scale=scale), True, scale)


def test_a_long_prompt(run, rng):
    case = Sequences(rng, "bfloat16", [1100], [1100], 4, 1, 128)
    case.check(attend(run, case), causal=True)


def test_many_short_sequences(run, rng, limits):
    lengths = rng.integers(0, 9, size=100)
    case = Sequences(rng, "bfloat16", lengths, lengths + 2)
    case.check(attend(run, case, limits.page(4)), causal=True)


@pytest.mark.smoke
def test_rows_past_the_last_sequence_are_zeros(run, rng, limits):
    case = Sequences(rng, "bfloat16", [70, 5], [150, 5], head_size=128)
    out = attend(
        run, case, limits.page(16), q=np.pad(case.q, [(0, 90), (0, 0), (0, 0)], constant_values=np.nan)
    )
    case.check(out[:75], causal=True)
    assert (out[75:] == 0).all()


@pytest.mark.parametrize("layer", [1, 2, -1])
def test_layer(run, rng, limits, layer):
    case = Sequences(rng, "bfloat16", [20, 5], [40, 5])
    *caches, table = case.paged(limits.page(16))
    k, v = (np.stack([np.full_like(cache, np.nan), cache]) for cache in caches)
    out = attend(run, case, k=k, v=v, block_table=table, layer=np.int32(layer))
    case.check(out, causal=True, nan=[] if layer == 1 else [0, 1])


@pytest.mark.smoke
@pytest.mark.parametrize("page", [-1, 10**9])
def test_a_bad_page_spoils_only_its_sequence(run, rng, limits, page):
    case = Sequences(rng, "bfloat16", [4, 6, 8], [30, 100, 8])
    k, v, table = case.paged(limits.page(16))
    table[1, 0] = page
    case.check(attend(run, case, k=k, v=v, block_table=table), causal=True, nan=[1])


@pytest.mark.parametrize(
    ("changes", "nan"),
    [
        ({"cu_seqlens_q": np.int32([0, 4, 2, 18])}, [1, 2]),
        ({"cu_seqlens_q": np.int32([0, 4, 10, 19])}, [2]),
        ({"cu_seqlens_q": np.int32([-(2**31), 4, 10, 18])}, [0, 1, 2]),
        ({"cu_seqlens_k": np.int32([0, 30, 2**31 - 1, 138])}, [1, 2]),
        ({"cu_seqlens_k": np.int32([-5, 30, 130, 138])}, [0, 1, 2]),
        ({"max_seqlen_q": 7}, [2]),
        ({"max_seqlen_k": 99}, [1]),
    ],
)
def test_bad_traced_bounds_give_nan(run, rng, changes, nan):
    case = Sequences(rng, "bfloat16", [4, 6, 8], [30, 100, 8])
    case.check(attend(run, case, **changes), causal=True, nan=nan)


def test_a_length_that_overruns_its_table_gives_nan(run, rng, limits):
    case = Sequences(rng, "bfloat16", [4, 6], [6 * limits.page(16) + 4, 30])
    k, v, table = case.paged(limits.page(16))
    case.check(attend(run, case, k=k, v=v, block_table=table[:, :6]), causal=True, nan=[0])
