"""The example calls of the attention operators. Heads are sharded over "model"."""

import jax.numpy as jnp
import numpy as np

from infiniops_jax._primitive import Example, sharded

_CACHES = ("k_cache", "v_cache")
_SCALES = ("k_scale", "v_scale")
_PACKED = sharded(model=1)  # [tokens, heads, head_size]
_HEADS = sharded(model=2)  # [batch, tokens, heads, head_size], or [pages, page_size, heads, head_size]
_BATCH_AND_HEADS = sharded(data=0, model=2)
_STACKED_HEADS = sharded(model=3)  # With a leading layer axis.

DENSE = {
    "batched_prefill": Example(
        lambda d: {
            "q": d.floats(2, 3, 4, d.head_size),
            **{name: d.floats(2, 5, 2, d.head_size) for name in "kv"},
            "alibi_slopes": d.positive(2, 4),
            "causal": True,
            "return_attn_probs": True,
        },
        dict.fromkeys("qkv", _BATCH_AND_HEADS) | {"alibi_slopes": sharded(data=0, model=1)},
        (_BATCH_AND_HEADS, sharded(data=0, model=1)),
    ),
}

VARLEN = {
    "packed_prefill": Example(
        lambda d: {
            "q": d.floats(10, 4, d.head_size),
            **{name: d.floats(14, 2, d.head_size) for name in "kv"},
            "cu_seqlens_q": d.cu_seqlens(3, 3),
            "cu_seqlens_k": 1 + d.cu_seqlens(4, 3),
            "alibi_slopes": d.positive(3, 4),
            "max_seqlen_q": 3,
            "max_seqlen_k": 4,
            "causal": True,
            "return_attn_probs": True,
        },
        dict.fromkeys(("q", "k", "v", "alibi_slopes"), _PACKED),
        (_PACKED, sharded(model=0)),
    ),
    "paged_prefill": Example(
        lambda d: {
            "q": d.floats(10, 4, d.head_size),
            **{name: d.floats(2, 7, d.page_size, 2, d.head_size, dtype=jnp.float8_e5m2) for name in "kv"},
            "cu_seqlens_q": d.cu_seqlens(3, 3),
            "cu_seqlens_k": d.cu_seqlens(2 * d.page_size, 3),
            "block_table": d.ints(7, 3, 2),
            **{name: d.positive(2) for name in _SCALES},
            "layer": d.ints(2),
            "max_seqlen_q": 3,
            "max_seqlen_k": 2 * d.page_size,
        },
        {"q": _PACKED} | dict.fromkeys("kv", _STACKED_HEADS) | dict.fromkeys(_SCALES, sharded(model=0)),
        (_PACKED,),
    ),
    "windowed_prefill": Example(
        lambda d: {
            "q": d.floats(10, 4, d.head_size),
            **{name: d.floats(7, d.page_size, 2, d.head_size) for name in "kv"},
            "cu_seqlens_q": np.array([0, 3, 4, 7], np.int32),
            "cu_seqlens_k": d.page_size * np.array([0, 1, 5, 12], np.int32),
            "block_table": d.ints(7, 3, 8),
            "max_seqlen_q": 3,
            "max_seqlen_k": 8 * d.page_size,
            "window_size": (2 * d.page_size, 0),
            "softcap": 2.0,
        },
        {"q": _PACKED} | dict.fromkeys("kv", _HEADS),
        (_PACKED,),
    ),
}

KVCACHE = {
    "dense_decode": Example(
        lambda d: {
            "q": d.floats(2, 2, 4, d.head_size),
            **{name: d.floats(2, 11, 2, d.head_size) for name in _CACHES},
            "cache_seqlens": 3 + d.ints(8, 2),
            "cache_leftpad": d.ints(3, 2),
            "alibi_slopes": d.positive(2, 4),
            "causal": True,
            "return_softmax_lse": True,
        },
        dict.fromkeys(("q", *_CACHES), _BATCH_AND_HEADS)
        | dict.fromkeys(("cache_seqlens", "cache_leftpad"), sharded(data=0))
        | {"alibi_slopes": sharded(data=0, model=1)},
        (_BATCH_AND_HEADS, sharded(data=0, model=1)),
    ),
    "dense_append_one_kv_head": Example(
        lambda d: {
            "q": d.floats(2, 1, 4, d.head_size),
            **{name: d.floats(2, 11, 1, d.head_size) for name in _CACHES},
            **{name: d.floats(2, 1, 1, d.head_size) for name in "kv"},
            "cache_seqlens": d.ints(10, 2),
        },
        {"q": _BATCH_AND_HEADS} | dict.fromkeys((*_CACHES, "k", "v", "cache_seqlens"), sharded(data=0)),
        (_BATCH_AND_HEADS,),
        _CACHES,
    ),
    "paged_append": Example(
        lambda d: {
            "q": d.floats(2, 2, 4, d.head_size),
            **{name: d.floats(2, 7, d.page_size, 2, d.head_size) for name in _CACHES},
            **{name: d.floats(2, 2, 2, d.head_size) for name in "kv"},
            **{name: d.floats(3 * d.page_size, d.head_size // 4) for name in ("rotary_cos", "rotary_sin")},
            "cache_seqlens": d.ints(3 * d.page_size - 1, 2),
            "block_table": d.distinct(7, 2, 3),
            "alibi_slopes": d.positive(4),
            "layer": d.ints(2),
            "causal": True,
        },
        dict.fromkeys("qkv", _HEADS)
        | dict.fromkeys(_CACHES, _STACKED_HEADS)
        | {"alibi_slopes": sharded(model=0)},
        (_HEADS,),
        _CACHES,
    ),
    "tree_verify": Example(
        lambda d: {
            "q": d.floats(2, 5, 4, d.head_size),
            **{name: d.floats(2, 11, 2, d.head_size) for name in _CACHES},
            **{name: d.floats(2, 5, 2, d.head_size) for name in "kv"},
            "cache_seqlens": d.ints(7, 2),
            "tree_mask": d.ints(2, 2, 5, 5).astype(bool),
        },
        dict.fromkeys(("q", "k", "v", *_CACHES), _BATCH_AND_HEADS)
        | dict.fromkeys(("cache_seqlens", "tree_mask"), sharded(data=0)),
        (_BATCH_AND_HEADS,),
        _CACHES,
    ),
    "paged_tree_verify": Example(
        lambda d: {
            "q": d.floats(2, 3, 4, d.head_size),
            **{name: d.floats(7, d.page_size, 2, d.head_size) for name in _CACHES},
            **{name: d.floats(2, 3, 2, d.head_size) for name in "kv"},
            "cache_seqlens": d.ints(3 * d.page_size - 2, 2),
            "block_table": d.distinct(7, 2, 3),
            "tree_mask": d.ints(2, 3, 3).astype(bool),
        },
        dict.fromkeys(("q", "k", "v", *_CACHES), _HEADS),
        (_HEADS,),
        _CACHES,
    ),
    "windowed_fp8_append": Example(
        lambda d: {
            "q": d.floats(2, 1, 4, d.head_size),
            **{name: d.floats(17, d.page_size, 2, d.head_size, dtype=jnp.float8_e4m3fn) for name in _CACHES},
            **{name: d.floats(2, 1, 2, d.head_size) for name in "kv"},
            "cache_seqlens": d.ints(8 * d.page_size, 2),
            "block_table": d.distinct(17, 2, 8),
            **{name: d.positive(2) for name in _SCALES},
            "window_size": (2 * d.page_size, 0),
            "softcap": 2.0,
            "return_softmax_lse": True,
        },
        dict.fromkeys(("q", "k", "v", *_CACHES), _HEADS) | dict.fromkeys(_SCALES, sharded(model=0)),
        (_HEADS, sharded(model=1)),
        _CACHES,
    ),
}
