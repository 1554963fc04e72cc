"""Small calls of every operator, for the tests of what JAX does with them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import infiniops_jax as ops
from support import FLOAT32_NOISE, assert_same_bits


@dataclass
class Draw:
    rng: np.random.Generator

    def floats(self, *shape, dtype="float16"):
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def positive(self, *shape):
        return self.rng.uniform(0.25, 1, shape).astype(np.float32)

    def ints(self, end, *shape):
        return self.rng.integers(end, size=shape, dtype=np.int32)

    def distinct(self, end, *shape):
        return self.rng.choice(end, shape, replace=False).astype(np.int32)

    def bounds(self, longest, count):
        return np.cumsum([0, *self.ints(longest + 1, count)], dtype=np.int32)


@dataclass(eq=False)
class Call:
    """`operands` gives each one's values, and its spec on a mesh of "data" and "model" axes."""

    operator: Callable
    operands: Callable
    options: dict = field(default_factory=dict)
    outputs: tuple = ()  # Their specs.
    written: tuple = ()

    def draw(self, rng):
        return {name: value for name, (value, _) in self.operands(Draw(rng)).items()}

    @property
    def specs(self):
        return {name: spec for name, (_, spec) in self.operands(Draw(np.random.default_rng(0))).items()}

    @property
    def result_specs(self):
        return [*self.outputs, *(self.specs[name] for name in self.written)]

    @cache  # noqa: B019  One function, so that `jit` compiles it once for all tests.
    def on(self, implementation):
        """A function from a dict of operands to a list of results."""
        call = partial(self.operator, **self.options, implementation=implementation)
        return lambda operands: jax.tree.leaves(call(**operands))


def assert_same_results(actual, expected):
    """Equal but for the order of sums, which may move a rounding: of a result, or of attention's weights."""
    assert len(actual) == len(expected)
    for found, wanted in zip(jax.device_get(actual), jax.device_get(expected), strict=True):
        if wanted.dtype not in (np.float16, np.float32):
            assert_same_bits(found, wanted)
            continue
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        largest = np.max(abs(wanted), initial=0, where=np.isfinite(wanted))
        unit = max(float(jnp.finfo(wanted.dtype).eps), FLOAT32_NOISE)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2 * unit * float(largest))


WHOLE, ROWS, BOTH = P(), P("data"), P("data", "model")
TOKENS = P("data", None, "model")  # [batch, tokens, heads, head_size], and a dense cache.
PACKED, PAGES, STACKED_PAGES = P(None, "model"), P(None, None, "model"), P(None, None, None, "model")
CACHES = ("k_cache", "v_cache")

CALLS = {
    "rms_norm": Call(
        ops.rms_norm,
        lambda d: {"input": (d.floats(4, 2, 16), BOTH), "weight": (d.floats(16), WHOLE)},
        outputs=(BOTH,),
    ),
    "fused_add_rms_norm": Call(
        ops.fused_add_rms_norm,
        lambda d: {
            "input": (d.floats(4, 16), ROWS),
            "residual": (d.floats(4, 16), ROWS),
            "weight": (d.floats(16), WHOLE),
        },
        written=("input", "residual"),
    ),
    "silu_and_mul": Call(ops.silu_and_mul, lambda d: {"input": (d.floats(4, 2, 16), BOTH)}, outputs=(BOTH,)),
    "argmax": Call(ops.argmax, lambda d: {"input": (d.floats(4, 9, 2), TOKENS)}, {"dim": 1}, (BOTH,)),
    "sample": Call(
        ops.sample,
        lambda d: {
            "logits": (d.floats(4, 2, 300), BOTH),
            "key": (d.ints(2**31, 4, 2, 2).astype(np.uint32), BOTH),
            "temperature": (d.positive(4, 2), BOTH),
            "top_k": (d.ints(40, 4, 2), BOTH),
            "top_p": (d.positive(), WHOLE),
        },
        outputs=(BOTH, BOTH),
    ),
    "sample_one_key": Call(
        ops.sample,
        lambda d: {"logits": (d.floats(4, 20), ROWS), "key": (d.ints(2**31, 2).astype(np.uint32), WHOLE)},
        {"top_p": 0.9},
        (ROWS, ROWS),
    ),
    "copy": Call(
        ops.copy,
        lambda d: {"src": (d.floats(1, 6, dtype="float32"), PACKED), "out": (d.floats(4, 3, 6), TOKENS)},
        written=("out",),
    ),
    "embedding": Call(
        ops.embedding,
        lambda d: {"input": (d.ints(30, 4, 3), ROWS), "weight": (d.floats(30, 16), PACKED)},
        outputs=(TOKENS,),
    ),
    "embedding_max_norm": Call(
        ops.embedding,
        lambda d: {"input": (d.ints(10, 6), WHOLE), "weight": (d.floats(10, 16), WHOLE)},
        {"max_norm": 3.5},
        (WHOLE,),
        ("weight",),
    ),
    "linear": Call(
        ops.gemm,
        lambda d: {
            "a": (d.floats(2, 3, 16), ROWS),
            "b": (d.floats(3, 10, 16), PACKED),
            "c": (d.floats(10), P("model")),
            "layer": (d.ints(3), WHOLE),
        },
        {"trans_b": True, "beta": 0.5},
        (TOKENS,),
    ),
    "batched_gemm": Call(
        ops.gemm,
        lambda d: {
            "a": (d.floats(2, 8, 4), TOKENS),
            "b": (d.floats(2, 8, 5), ROWS),
            "c": (d.floats(4, 1), P("model")),
        },
        {"trans_a": True, "alpha": 2.0},
        (BOTH,),
    ),
    "rotary": Call(
        ops.rotary_embedding,
        lambda d: {
            "positions": (d.ints(9, 2, 3), ROWS),
            "query": (d.floats(2, 3, 4 * 8), TOKENS),
            "key": (d.floats(2, 3, 2, 8), TOKENS),
            "cos_sin_cache": (d.floats(9, 8), WHOLE),
        },
        {"head_size": 8, "is_neox": True},
        written=("query", "key"),
    ),
    "rotary_one_key_head": Call(
        ops.rotary_embedding,
        lambda d: {
            "positions": (d.ints(9, 4), ROWS),
            "query": (d.floats(4, 2, 8), BOTH),
            "key": (d.floats(4, 8), ROWS),
            "cos_sin_cache": (d.floats(9, 4), WHOLE),
        },
        {"head_size": 8, "is_neox": False},
        written=("query", "key"),
    ),
    "cache_write": Call(
        ops.reshape_and_cache_flash,
        lambda d: {
            **{name: (d.floats(6, 2, 8), PACKED) for name in ("key", "value")},
            **{
                name: (d.floats(2, 5, 4, 2, 8, dtype=jnp.float8_e4m3fn), STACKED_PAGES)
                for name in ("key_cache", "value_cache")
            },
            "slot_mapping": (d.distinct(20, 4), WHOLE),
            **{name: (d.positive(2), P("model")) for name in ("k_scale", "v_scale")},
            "layer": (d.ints(2), WHOLE),
        },
        {"kv_cache_dtype": "fp8"},
        written=("key_cache", "value_cache"),
    ),
    "dense_decode": Call(
        ops.flash_attn_with_kvcache,
        lambda d: {
            "q": (d.floats(2, 2, 4, 8), TOKENS),
            **{name: (d.floats(2, 11, 2, 8), TOKENS) for name in CACHES},
            "cache_seqlens": (3 + d.ints(8, 2), ROWS),
            "cache_leftpad": (d.ints(3, 2), ROWS),
            "alibi_slopes": (d.positive(2, 4), BOTH),
        },
        {"causal": True, "return_softmax_lse": True},
        (TOKENS, BOTH),
    ),
    "dense_append_one_kv_head": Call(
        ops.flash_attn_with_kvcache,
        lambda d: {
            "q": (d.floats(2, 1, 4, 8), TOKENS),
            **{name: (d.floats(2, 11, 1, 8), ROWS) for name in CACHES},
            **{name: (d.floats(2, 1, 1, 8), ROWS) for name in "kv"},
            "cache_seqlens": (d.ints(10, 2), ROWS),
        },
        outputs=(TOKENS,),
        written=CACHES,
    ),
    "paged_append": Call(
        ops.flash_attn_with_kvcache,
        lambda d: {
            "q": (d.floats(2, 2, 4, 8), PAGES),
            **{name: (d.floats(2, 7, 4, 2, 8), STACKED_PAGES) for name in CACHES},
            **{name: (d.floats(2, 2, 2, 8), PAGES) for name in "kv"},
            **{name: (d.floats(12, 2), WHOLE) for name in ("rotary_cos", "rotary_sin")},
            "cache_seqlens": (d.ints(11, 2), WHOLE),
            "block_table": (d.distinct(7, 2, 3), WHOLE),
            "alibi_slopes": (d.positive(4), P("model")),
            "layer": (d.ints(2), WHOLE),
        },
        {"causal": True},
        (PAGES,),
        CACHES,
    ),
    "packed_prefill": Call(
        ops.flash_attn_varlen_func,
        lambda d: {
            "q": (d.floats(10, 4, 8), PACKED),
            **{name: (d.floats(14, 2, 8), PACKED) for name in "kv"},
            "cu_seqlens_q": (d.bounds(3, 3), WHOLE),
            "cu_seqlens_k": (1 + d.bounds(4, 3), WHOLE),
            "alibi_slopes": (d.positive(3, 4), PACKED),
        },
        {"max_seqlen_q": 3, "max_seqlen_k": 4, "causal": True, "return_attn_probs": True},
        (PACKED, P("model")),
    ),
    "paged_prefill": Call(
        ops.flash_attn_varlen_func,
        lambda d: {
            "q": (d.floats(10, 4, 8), PACKED),
            **{name: (d.floats(2, 7, 4, 2, 8, dtype=jnp.float8_e5m2), STACKED_PAGES) for name in "kv"},
            "cu_seqlens_q": (d.bounds(3, 3), WHOLE),
            "cu_seqlens_k": (d.bounds(8, 3), WHOLE),
            "block_table": (d.ints(7, 3, 2), WHOLE),
            **{name: (d.positive(2), P("model")) for name in ("k_scale", "v_scale")},
            "layer": (d.ints(2), WHOLE),
        },
        {"max_seqlen_q": 3, "max_seqlen_k": 8},
        (PACKED,),
    ),
}
