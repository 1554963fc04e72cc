"""Bad arguments are refused at trace time, by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops


def ones(*shape, dtype="bfloat16"):
    return np.ones(shape, dtype)


def ints(*values):
    return np.array(values)


CACHE = ones(4, 16, 2, 8)
GOOD = {
    ops.embedding: {"input": ints(0, 4), "weight": ones(5, 8)},
    ops.rms_norm: {"input": ones(2, 8), "weight": ones(8)},
    ops.fused_add_rms_norm: {"input": ones(2, 8), "residual": ones(2, 8), "weight": ones(8)},
    ops.gemm: {"a": ones(2, 8), "b": ones(8, 4)},
    ops.rotary_embedding: {
        "positions": ints(0, 9),
        "query": ones(2, 32),
        "key": ones(2, 16),
        "head_size": 8,
        "cos_sin_cache": ones(10, 8),
        "is_neox": True,
    },
    ops.reshape_and_cache_flash: {
        "key": ones(2, 2, 8),
        "value": ones(2, 2, 8),
        "key_cache": CACHE,
        "value_cache": CACHE,
        "slot_mapping": ints(63, -5),
    },
    ops.flash_attn_varlen_func: {
        "q": ones(5, 4, 8),
        "k": CACHE,
        "v": CACHE,
        "cu_seqlens_q": ints(0, 2, 5),
        "cu_seqlens_k": ints(0, 17, 20),
        "max_seqlen_q": 3,
        "max_seqlen_k": 40,
        "block_table": ints([0, 1], [2, 99]),
    },
    ops.flash_attn_with_kvcache: {
        "q": ones(2, 1, 4, 8),
        "k_cache": CACHE,
        "v_cache": CACHE,
        "k": ones(2, 1, 2, 8),
        "v": ones(2, 1, 2, 8),
        "cache_seqlens": ints(15, -1),
        "block_table": ints([0, 99], [-1, -1]),
    },
    ops.copy: {"src": ones(8), "out": ones(2, 8)},
    ops.silu_and_mul: {"input": ones(2, 8)},
    ops.gelu_and_mul: {"input": ones(2, 8)},
    ops.gelu_tanh_and_mul: {"input": ones(2, 8)},
    ops.argmax: {"input": ones(2, 8)},
    ops.sample: {"logits": ones(2, 8), "key": ones(2, dtype="uint32")},
    ops.topk_softmax: {"gating_output": ones(2, 8), "topk": 2},
    ops.fused_experts: {
        "hidden_states": ones(2, 8),
        "w1": ones(3, 8, 8),
        "w2": ones(3, 8, 4),
        "topk_weights": ones(2, 1),
        "topk_ids": ints([2], [-1]),
    },
    ops.grouped_mm: {"mat_a": ones(5, 8), "mat_b": ones(3, 8, 4), "offs": ints(0, 2, 4)},
}

TREE = {"tree_mask": np.ones((1, 1), bool)}
DENSE = {"block_table": None}
FP8_CACHE = CACHE.astype("float8_e4m3fn")
FP8_WRITE = {"key_cache": FP8_CACHE, "value_cache": FP8_CACHE, "kv_cache_dtype": "fp8"}


def rotary(rows, pairs):
    return {"rotary_cos": ones(rows, pairs), "rotary_sin": ones(rows, pairs)}


BAD = [
    (ops.embedding, {"input": ints(0, 5)}, ValueError, "`input` must be from 0 to 4, got 5"),
    (ops.embedding, {"input": ints(2**32)}, ValueError, "got 4294967296"),
    (ops.embedding, {"input": ones(2)}, TypeError, "`input` must be int32 or int64, got bfloat16"),
    (ops.embedding, {"input": [0, 1]}, TypeError, "`input` must be an array, got list"),
    (ops.embedding, {"weight": ones(5)}, ValueError, "`weight` must be [vocabulary, width], got [5]"),
    (ops.embedding, {"padding_idx": -6}, ValueError, "`padding_idx` must be from -5 to 4, got -6"),
    (ops.rms_norm, {"weight": ones(7)}, ValueError, "`weight` must be [8], got [7]"),
    (ops.rms_norm, {"weight": ones(8, dtype="float16")}, TypeError, "be bfloat16 or float32, got float16"),
    (ops.rms_norm, {"input": ones(8, dtype="float32")}, TypeError, "`weight` must be float32, got bfloat16"),
    (ops.rms_norm, {"input": ones(8, dtype="int32")}, TypeError, "got int32"),
    (ops.rms_norm, {"epsilon": "small"}, TypeError, "`epsilon` must be a number, got 'small'"),
    (ops.rms_norm, {"implementation": "gpu"}, ValueError, "`implementation` must be None or one of"),
    (ops.fused_add_rms_norm, {"residual": ones(1, 8)}, ValueError, "`residual` must be [2, 8], got [1, 8]"),
    (ops.gemm, {"trans_b": True}, ValueError, "`b` must be [N, 8], got [8, 4]"),
    (ops.gemm, {"c": ones(3, 2, 4)}, ValueError, "`c` must broadcast to [2, 4], got [3, 2, 4]"),
    (ops.gemm, {"layer": 0}, ValueError, "`b` must be [layers, 8, N], got [8, 4]"),
    (ops.gemm, {"b": ones(3, 8, 4), "layer": 3}, ValueError, "`layer` must be from 0 to 2, got 3"),
    (ops.gemm, {"preferred_element_type": "float16"}, TypeError, "got float16"),
    (ops.rotary_embedding, {"positions": ints(0, 10)}, ValueError, "`positions` must be from 0 to 9, got 10"),
    (ops.rotary_embedding, {"query": ones(3, 32)}, ValueError, "`query` must be [2, heads * head_size]"),
    (ops.rotary_embedding, {"key": ones(2, 24)}, ValueError, "multiple of the 3 of `key`, got 4"),
    (ops.rotary_embedding, {"rope_dim_offset": 1}, ValueError, "must fit in `head_size`, got 8"),
    (ops.rotary_embedding, {"cos_sin_cache": ones(10, 7)}, ValueError, "even width above 0, got 7"),
    (ops.reshape_and_cache_flash, {"slot_mapping": ints(64)}, ValueError, "from 0 to 63, got 64"),
    (ops.reshape_and_cache_flash, {"slot_mapping": ints(0, 1, 2)}, ValueError, "at most the 2 tokens"),
    (ops.reshape_and_cache_flash, {"kv_cache_dtype": "int4"}, ValueError, "got 'int4'"),
    (ops.flash_attn_varlen_func, {"dropout_p": 0.1}, ValueError, "`dropout_p` must be 0, got 0.1"),
    (ops.flash_attn_varlen_func, {"cu_seqlens_q": ints(0, 3, 2)}, ValueError, "not decrease, got 2 after 3"),
    (ops.flash_attn_varlen_func, {"cu_seqlens_q": ints(0, 3, 6)}, ValueError, "from 0 to 5, got 6"),
    (ops.flash_attn_varlen_func, {"cu_seqlens_q": ints(1, 2, 5)}, ValueError, "must start at 0, got 1"),
    (
        ops.flash_attn_varlen_func,
        {"max_seqlen_q": 2},
        ValueError,
        "is 2, but `cu_seqlens_q` has a sequence of 3",
    ),
    (ops.flash_attn_varlen_func, {"cu_seqlens_k": ints(0, 33, 34)}, ValueError, "holds 32 keys a row"),
    (ops.flash_attn_varlen_func, {"cu_seqlens_k": ints(0, 1, 18)}, ValueError, "from 0 to 3, got 99"),
    (ops.flash_attn_varlen_func, {"q": ones(5, 3, 8)}, ValueError, "multiple of the 2 KV heads, got 3"),
    (ops.flash_attn_with_kvcache, {"cache_seqlens": ints(32, 0)}, ValueError, "from 0 to 31, got 32"),
    (ops.flash_attn_with_kvcache, {"cache_seqlens": ints(16, -1)}, ValueError, "from 0 to 3, got 99"),
    (ops.flash_attn_with_kvcache, {"v": None}, ValueError, "all of `k`, `v` and `cache_seqlens`"),
    (ops.flash_attn_with_kvcache, {"v_cache": CACHE[:3]}, ValueError, "`v_cache` must be [4, 16, 2, 8]"),
    *(
        (operator, changes, error, text)
        for operator in (ops.flash_attn_varlen_func, ops.flash_attn_with_kvcache)
        for changes, error, text in [
            ({"window_size": 4}, TypeError, "`window_size` must be (left, right), got 4"),
            ({"window_size": (0.5, 0)}, TypeError, "`window_size` must be an integer, got 0.5"),
            ({"softcap": -1.0}, ValueError, "`softcap` must be from 0 to 1e+20, got -1.0"),
            ({"softcap": 1e39}, ValueError, "`softcap` must be from 0 to 1e+20, got 1e+39"),
            ({"alibi_slopes": ones(4)}, TypeError, "`alibi_slopes` must be float32, got bfloat16"),
            ({"alibi_slopes": ones(3, 4, dtype="f")}, ValueError, "must be [4] or [2, 4], got [3, 4]"),
        ]
    ),
    *(
        (ops.flash_attn_with_kvcache, *case)
        for case in [
            ({"num_splits": 129}, ValueError, "`num_splits` must be from 0 to 128, got 129"),
            ({"num_splits": -1}, ValueError, "got -1"),
            ({"tree_mask": ints([1])}, TypeError, "`tree_mask` must be bool, got int32"),
            ({"tree_mask": np.ones((1, 1, 1), bool)}, ValueError, "[1, 1] or [2, 1, 1], got [1, 1, 1]"),
            (TREE | {"q": ones(2, 65, 4, 8)}, ValueError, "`tree_mask` is for up to 64 queries, got 65"),
            (TREE | {"window_size": (4, -1)}, ValueError, "`tree_mask` excludes `window_size`"),
            (TREE | {"window_size": (-1, 0), "causal": True}, ValueError, "excludes `window_size`"),
            (TREE | {"alibi_slopes": ones(4, dtype="f")}, ValueError, "`tree_mask` excludes `alibi_slopes`"),
            (TREE | rotary(16, 4), ValueError, "`tree_mask` excludes `rotary_cos`"),
            ({"cache_batch_idx": ints(0, 1)}, ValueError, "`cache_batch_idx` is for a dense cache"),
            ({"cache_leftpad": ints(0, 0)}, ValueError, "`cache_leftpad` is for a dense cache"),
            (DENSE | {"cache_batch_idx": ints(4, 0)}, ValueError, "must be from 0 to 3, got 4"),
            (DENSE | {"cache_batch_idx": ints(0)}, ValueError, "`cache_batch_idx` must be [2], got [1]"),
            (DENSE | {"cache_leftpad": ints(16, 0)}, ValueError, "its row's length of 15, got 16"),
            (DENSE | {"cache_leftpad": ints(-1, 0)}, ValueError, "its row's length of 15, got -1"),
            ({"rotary_cos": ones(16, 4)}, ValueError, "rotary needs all of"),
            (rotary(16, 4) | {"k": None, "v": None}, ValueError, "new keys in `k`"),
            (rotary(15, 4), ValueError, "`rotary_cos` must have 16 rows for `cache_seqlens`, got 15"),
            (rotary(16, 5), ValueError, "from 1 to 4 columns, got 5"),
            (rotary(16, 4) | {"rotary_sin": ones(16, 3)}, ValueError, "`rotary_sin` must be [16, 4]"),
            ({"k_cache": FP8_CACHE}, TypeError, "`v_cache` must be float8_e4m3fn, got bfloat16"),
            (
                {"k_cache": FP8_CACHE, "v_cache": FP8_CACHE, "k_scale": ones(3, dtype="f")},
                ValueError,
                "`k_scale` must be a scalar, [1] or [2], got [3]",
            ),
        ]
    ),
    *(
        (ops.reshape_and_cache_flash, *case)
        for case in [
            ({"kv_cache_dtype": "fp8"}, ValueError, "'auto' or 'bfloat16' for bfloat16 caches, got 'fp8'"),
            ({"kv_cache_dtype": "float16"}, ValueError, "for bfloat16 caches, got 'float16'"),
            (FP8_WRITE | {"kv_cache_dtype": "bfloat16"}, ValueError, "e4m3fn caches, got 'bfloat16'"),
            (FP8_WRITE | {"kv_cache_dtype": "auto"}, ValueError, "for float8_e4m3fn caches, got 'auto'"),
            (FP8_WRITE | {"kv_cache_dtype": "fp8_e5m2"}, ValueError, "caches, got 'fp8_e5m2'"),
            (FP8_WRITE | {"k_scale": ones(2)}, TypeError, "`k_scale` must be float32, got bfloat16"),
            (FP8_WRITE | {"k_scale": 1.0, "v_scale": ones(2, dtype="f")}, ValueError, "as `k_scale` is"),
        ]
    ),
    (ops.embedding, {"max_norm": "one"}, TypeError, "`max_norm` must be a number, got 'one'"),
    (ops.embedding, {"max_norm": 1.0, "norm_type": np.nan}, ValueError, "must be a number, got nan"),
    (ops.gemm, {"a": ones(3, 2, 8), "b": ones(2, 8, 4)}, ValueError, "`b` must be [3, 8, N], got [2, 8, 4]"),
    (ops.gemm, {"a": ones(8), "trans_a": True}, ValueError, "`a` must be [..., K, M], got [8]"),
    (ops.copy, {"src": ones(8, dtype="complex64")}, TypeError, "got complex64"),
    (ops.copy, {"src": ones(3)}, ValueError, "`src` must broadcast to [2, 8], got [3]"),
    (ops.silu_and_mul, {"input": ones(2, 7)}, ValueError, "[..., 2 * width], got [2, 7]"),
    (ops.gelu_and_mul, {"input": ones()}, ValueError, "`input` must be [..., 2 * width], got []"),
    (ops.gelu_tanh_and_mul, {"input": ints(1, 2)}, TypeError, "float16 or bfloat16, got int32"),
    (ops.argmax, {"dim": 2}, ValueError, "`dim` must be from -2 to 1, got 2"),
    (ops.argmax, {"input": ones(2, 0), "dim": 1}, ValueError, "must not be empty, got [2, 0]"),
    (ops.sample, {"logits": ones(2, 0)}, ValueError, "`logits` must be [..., vocabulary], with 1 to"),
    (ops.sample, {"logits": ints(1, 2)}, TypeError, "`logits` must be float32 or float16 or bfloat16"),
    (ops.sample, {"key": 0}, TypeError, "`key` must be a JAX random key, or uint32 data"),
    (ops.sample, {"key": ones(3, dtype="uint32")}, TypeError, "2 or 4 words a key, got uint32 [3]"),
    (ops.sample, {"key": ones(3, 2, dtype="uint32")}, ValueError, "one key or one a row, [2], got [3]"),
    (ops.sample, {"temperature": -0.5}, ValueError, "`temperature` must be at least 0, got -0.5"),
    (ops.sample, {"temperature": np.array([1, np.nan])}, ValueError, "must be at least 0, got nan"),
    (ops.sample, {"temperature": None}, TypeError, "`temperature` must be an array, got NoneType"),
    (ops.sample, {"top_k": ints(3, -1)}, ValueError, "`top_k` must be at least 0, got -1"),
    (ops.sample, {"top_k": 2.0}, TypeError, "`top_k` must be int32 or int64, got float64"),
    (ops.sample, {"top_k": ints(1, 2, 3)}, ValueError, "a scalar or one value a row, [2], got [3]"),
    (ops.sample, {"top_p": 0}, ValueError, "`top_p` must be above 0 and at most 1, got 0"),
    (ops.sample, {"top_p": 1.0000001}, ValueError, "at most 1, got 1.0000001"),
    (ops.sample, {"top_p": True}, TypeError, "`top_p` must be a float or an integer, got bool"),
    (ops.topk_softmax, {"topk": 9}, ValueError, "`topk` must be from 1 to the 8 experts, got 9"),
    (ops.topk_softmax, {"topk": 0}, ValueError, "got 0"),
    (ops.topk_softmax, {"gating_output": ones()}, ValueError, "must be [..., experts], got []"),
    *(
        (ops.fused_experts, *case)
        for case in [
            ({"topk_ids": ints([3], [0])}, ValueError, "`topk_ids` must be from -1 to 2, got 3"),
            ({"topk_ids": ints([0], [-2])}, ValueError, "got -2"),
            ({"topk_ids": ints(0, 1)}, ValueError, "`topk_ids` must be [2, topk], got [2]"),
            ({"topk_weights": ones(2, 2)}, ValueError, "`topk_weights` must be [2, 1], got [2, 2]"),
            ({"w1": ones(3, 4, 8)}, ValueError, "`w1` must be [3, 8, 8], got [3, 4, 8]"),
            ({"w2": ones(3, 4, 8)}, ValueError, "`w2` must be [experts, 8, width], got [3, 4, 8]"),
            ({"w2": ones(3, 8, 4, dtype="f")}, TypeError, "`w2` must be bfloat16, got float32"),
            ({"w1": ones(0, 8, 8), "w2": ones(0, 8, 4)}, ValueError, "a width, got [0, 8, 4]"),
            ({"layer": 0}, ValueError, "`w2` must be [layers, experts, 8, width], got [3, 8, 4]"),
            ({"w1": ones(1, 3, 8, 8), "w2": ones(1, 3, 8, 4), "layer": 1}, ValueError, "0 to 0, got 1"),
            ({"activation": "relu"}, ValueError, "one of 'silu', 'gelu', 'gelu_tanh', got 'relu'"),
            ({"preferred_element_type": "float16"}, TypeError, "of `hidden_states`, got float16"),
        ]
    ),
    (ops.grouped_mm, {"offs": ints(0, 3, 2)}, ValueError, "`offs` must not decrease, got 2 after 3"),
    (ops.grouped_mm, {"offs": ints(0, 3, 6)}, ValueError, "`offs` must be from 0 to 5, got 6"),
    (ops.grouped_mm, {"offs": ints(0, 3)}, ValueError, "`offs` must be [3], got [2]"),
    (ops.grouped_mm, {"mat_a": ones(3, 5, 8)}, ValueError, "`mat_a` must be [M, K], got [3, 5, 8]"),
    (ops.grouped_mm, {"trans_b": True}, ValueError, "`mat_b` must be [groups, N, 8], got [3, 8, 4]"),
]


def name_of(value):
    return "+".join(value) if isinstance(value, dict) else getattr(value, "__name__", "")


@pytest.mark.parametrize("operator", GOOD, ids=name_of)
def test_good_arguments_trace_with_no_effect(operator):
    jaxpr = jax.make_jaxpr(lambda: operator(**GOOD[operator]))()
    assert [str(eqn.primitive) for eqn in jaxpr.eqns].count(f"infiniops_{operator.__name__}") == 1
    assert not jaxpr.effects


@pytest.mark.parametrize(("operator", "changes", "error", "text"), BAD, ids=name_of)
def test_bad_arguments_are_named(operator, changes, error, text):
    with pytest.raises(error, match=f"^{operator.__name__}: ") as raised:
        operator(**GOOD[operator] | changes)
    assert text in str(raised.value)


@pytest.mark.parametrize(
    ("operator", "changes"),
    [
        (
            ops.flash_attn_with_kvcache,
            DENSE | {"cache_batch_idx": ints(3, 99), "cache_leftpad": ints(15, 99)},
        ),
        (ops.flash_attn_with_kvcache, {"cache_seqlens": ints(19, -1), "block_table": ints([99, 0], [9, 9])}),
        (ops.flash_attn_varlen_func, {"cu_seqlens_k": ints(0, 21, 24), "block_table": ints([99, 1], [2, 9])}),
    ],
    ids=name_of,
)
def test_only_the_entries_that_a_row_uses_are_checked(operator, changes):
    """Here, not those of a padding row, nor the pages that are wholly left of the window."""
    jax.eval_shape(lambda: operator(**GOOD[operator] | changes, window_size=(3, 0)))
    if changes["block_table"] is not None:
        with pytest.raises(ValueError, match="`block_table` must be from 0 to 3, got 99"):
            operator(**GOOD[operator] | changes, window_size=(4, 0))


def test_a_static_option_must_not_be_traced():
    with pytest.raises(TypeError, match="`epsilon` must be static"):
        jax.jit(ops.rms_norm)(ones(2, 8), ones(8), 1e-5)


def test_device_indices_are_read_only_outside_a_trace():
    ids, weight = jnp.array([7]), ones(5, 8)
    assert jnp.isnan(jax.jit(lambda: ops.embedding(ids, weight))()).all()
    with jax.disable_jit(), pytest.raises(ValueError, match="got 7"):
        jax.jit(ops.embedding)(ids, weight)


def test_a_traced_int64_index_does_not_wrap_into_range():
    with jax.enable_x64():
        assert jnp.isnan(jax.jit(ops.embedding)(ints(2**32), ones(5, 8))).all()
