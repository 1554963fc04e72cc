"""Arrays of over 2**31 elements, of which only the last few matter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_rounded, assert_same_bits
from support.attention_cases import KvcacheCase
from support.fp8 import as_stored
from support.kvcache import check_kvcache
from support.references import gated, normalized, product, rotated
from support.varlen import check_varlen

pytestmark = pytest.mark.providers("cpu", "cuda")


def after_zeros(tail, implementation):
    """`tail`, after enough rows of zeros to put all of it past element 2**31."""
    rows = -(-(2**31) // tail[0].size)
    if implementation != "cpu":
        return jnp.pad(jnp.asarray(tail), [(rows, 0)] + [(0, 0)] * (tail.ndim - 1))
    # Pages of host memory that nobody touches cost nothing, and JAX borrows an aligned array.
    size = (rows + len(tail)) * tail[0].nbytes
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    whole = memory[start : start + size].view(tail.dtype).reshape(-1, *tail.shape[1:])
    whole[rows:] = tail
    return jax.device_put(whole, may_alias=True)


def unwritten(shape, dtype, implementation):
    """The workspace of a call with nothing to do. Unlike zeros, it touches no page of memory."""
    nothing = jnp.zeros((0, 0))
    results = nothing, jax.ShapeDtypeStruct(shape, dtype)
    return jax.ffi.ffi_call(f"infiniops_{implementation}_silu_and_mul", results)(
        nothing, present=np.int64(1)
    )[1]


def last_rows(array, count):
    # XLA:CPU may widen a whole array of a narrow float to slice it. NumPy borrows it.
    return np.array((np.asarray(array) if array.device.platform == "cpu" else array)[-count:])


def test_reading_weights(implementation, normal):
    tail, a = normal("float16", 1, 24, 64), normal("float16", 2, 64)
    stacked = after_zeros(tail, implementation)
    out = ops.gemm(a, stacked, trans_b=True, layer=len(stacked) - 1, implementation=implementation)
    exact, terms = product(a, tail[0].T)
    assert_rounded(np.asarray(out), exact, "float16", terms)
    del stacked

    table = after_zeros(tail[0], implementation)
    out = ops.embedding(len(table) - 24 + np.arange(24), table, implementation=implementation)
    assert_same_bits(np.asarray(out), tail[0])


@pytest.mark.attention
@pytest.mark.providers("cpu", "cuda", "flash_attn")
@pytest.mark.parametrize("far", ["page", "layer", "cache row"])
def test_reading_a_cache(implementation, limits, far):
    case = KvcacheCase(
        lengths=(70,),
        spare=0,
        page_size=None if far == "cache row" else 16,
        batch_idx=far == "cache row",
        layer=0 if far == "layer" else None,
        fp8="float8_e5m2",  # A byte an element, and one array for both K and V.
    )
    near = limits.fit(case).arguments()
    near["v_cache"] = near["k_cache"]
    cache = after_zeros(near["k_cache"], implementation)
    index = {"page": "block_table", "layer": "layer", "cache row": "cache_batch_idx"}[far]
    moved = near | {index: near[index] + len(cache) - len(near["k_cache"])}
    moved |= {"k_cache": cache, "v_cache": cache, "implementation": implementation}
    check_kvcache(jax.device_get(ops.flash_attn_with_kvcache(**moved)), **near)

    if far != "cache row":

        def as_varlen(given):
            operands = given["q"][0], given["k_cache"], given["v_cache"], np.int32([0, 1]), np.int32([0, 70])
            return (*operands, 1, 70), {name: given[name] for name in ("block_table", "layer")}

        (operands, options), (near_operands, near_options) = as_varlen(moved), as_varlen(near)
        out = ops.flash_attn_varlen_func(*operands, **options, implementation=implementation)
        check_varlen(np.asarray(out), *near_operands, **near_options)


def test_writing_a_cache(implementation, normal):
    pages, (k, v) = 2**31 // (16 * 2 * 64) + 1, normal("bfloat16", 2, 16, 2, 64)

    @partial(jax.jit, donate_argnums=0)
    def fill_the_last_page(caches, slots, table):
        caches = ops.reshape_and_cache_flash(k, v, *caches, slots, "fp8_e5m2", implementation=implementation)
        appended = k[None, 15:], v[None, 15:]
        return ops.flash_attn_with_kvcache(
            k[None, :1],
            *caches,
            *appended,
            cache_seqlens=15,
            block_table=table,
            implementation=implementation,
        )[1:]

    caches = [unwritten((pages, 16, 2, 64), "float8_e5m2", implementation) for _ in "kv"]
    caches = fill_the_last_page(caches, 16 * (pages - 1) + np.arange(15), np.int32([[pages - 1]]))
    for cache, tokens in zip(caches, (k, v), strict=True):
        assert_same_bits(last_rows(cache, 1)[0], as_stored(tokens, cache.dtype, None))


# These read and write every row, which takes a CPU too long. They share a test, and so a process,
# to bound the memory that the test processes hold on one GPU.
@pytest.mark.providers("cuda")
def test_operators_on_every_row(implementation, normal):
    tail, table = normal("float16", 3, 1024), normal("float32", 1, 64)
    x = after_zeros(tail, implementation)

    def last(operator, *args):
        results = jax.tree.leaves(partial(operator, implementation=implementation)(*args))
        return last_rows(results[0], 3)

    assert_rounded(last(ops.rms_norm, x, None), normalized(tail, None, 1e-6), "float16")
    assert_rounded(last(ops.fused_add_rms_norm, x, x, None), normalized(tail + tail, None, 1e-6), "float16")
    assert_rounded(last(ops.silu_and_mul, x), gated(tail), "float16")
    np.testing.assert_array_equal(last(ops.argmax, x, -1), tail.argmax(-1))
    greedy = partial(ops.sample, top_p=1e-6)
    np.testing.assert_array_equal(last(greedy, x, jax.random.key(0)), tail.argmax(-1))
    assert_same_bits(last(ops.copy, x, jnp.zeros_like(x)), tail)
    assert_same_bits(last(ops.copy, x, jnp.zeros(x.shape, "bool")), tail != 0)

    exact, terms = rotated(tail.reshape(3, 16, 64), table)
    out = last(ops.rotary_embedding, np.zeros(len(x), np.int32), x, None, 64, table, True)
    assert_rounded(out.reshape(3, 16, 64), exact, "float16", terms)

    exact, terms = product(tail[:1], tail.T)
    out = ops.gemm(tail[:1], x, trans_b=True, implementation=implementation)
    assert_rounded(np.asarray(out)[:, -3:], exact, "float16", terms)
