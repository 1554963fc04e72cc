"""More rows than the second or third axis of a CUDA grid can have."""

import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_rounded, assert_same_bits
from support.references import first_largest, gated, normalized, product, renormalized, rotated, wide

ROWS = 66_000

pytestmark = pytest.mark.providers("cpu", "cuda")


@pytest.fixture
def half(normal):
    return lambda *shape: normal("float16", *shape)


def test_embedding(run, rng, half):
    weight, ids = half(ROWS, 8), rng.permutation(ROWS)
    assert_same_bits(run(ops.embedding, ids, weight), weight[ids])
    out, table = run(ops.embedding, ids, weight, max_norm=1.0)
    assert_rounded(table, renormalized(weight, ids, 1.0, 2)[0], "float16")
    assert_same_bits(out, table[ids])


def test_norms(run, half):
    x, residual = half(2, ROWS, 8)
    assert_rounded(run(ops.rms_norm, x, None), normalized(x, None, 1e-6), "float16")
    out, total = run(ops.fused_add_rms_norm, x, residual, None)
    assert_same_bits(total, x + residual)
    assert_rounded(out, normalized(total, None, 1e-6), "float16")


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((ROWS, 8), (3, 8)), ((2, 8), (ROWS, 8)), ((ROWS, 1, 8), (ROWS, 2, 8))],
    ids=["rows", "columns", "batch"],
)
def test_gemm(run, half, a_shape, b_shape):
    a, b = half(*a_shape), half(*b_shape)
    exact, terms = product(a, b.swapaxes(-1, -2))
    assert_rounded(run(ops.gemm, a, b, trans_b=True), exact, "float16", terms)


def test_rotary_embedding(run, rng, half):
    positions, q, table = rng.permutation(ROWS), half(ROWS, 1, 8), half(ROWS, 8)
    exact, terms = rotated(q, table[positions])
    assert_rounded(run(ops.rotary_embedding, positions, q, None, 8, table, True)[0], exact, "float16", terms)


def test_reshape_and_cache_flash(run, rng, half):
    tokens, slots = half(2, ROWS, 1, 8), rng.permutation(ROWS)
    caches = run(ops.reshape_and_cache_flash, *tokens, *np.zeros((2, ROWS // 4, 4, 1, 8), "float16"), slots)
    assert_same_bits(np.stack(caches).reshape(tokens.shape)[:, slots], tokens)


def test_attention(run, half):
    q, (k, v) = half(ROWS, 1, 1, 8), half(2, ROWS, 2, 1, 8)
    weights = np.exp((wide(q) * wide(k)).sum(-1, keepdims=True) / 8**0.5)
    exact, terms = ((weights * x).sum(1) / weights.sum(1) for x in (wide(v), abs(wide(v))))

    olds = np.stack([k, v])
    olds[:, :, 1] = np.nan
    decoded, *caches = run(ops.flash_attn_with_kvcache, q, *olds, k[:, 1:], v[:, 1:], cache_seqlens=1)
    assert_same_bits(np.stack(caches), np.stack([k, v]))
    bounds, packed = np.arange(ROWS + 1), (x.reshape(-1, 1, 8) for x in (q, k, v))
    prefilled = run(ops.flash_attn_varlen_func, *packed, bounds, 2 * bounds, 1, 2)
    for out in (decoded[:, 0], prefilled):
        assert_rounded(out, exact, "float16", terms, noise=2**-11 + 2e-5)  # The weights are rounded too.


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_copy(run, half, dtype):
    src = half(ROWS, 1, 3)
    expected = np.broadcast_to(src, (ROWS, 2, 3)).astype(dtype)
    assert_same_bits(run(ops.copy, src, np.zeros_like(expected)), expected)


def test_silu_and_mul(run, half):
    x = half(ROWS, 16)
    assert_rounded(run(ops.silu_and_mul, x), gated(x), "float16")


def test_argmax(run, half):
    x = half(ROWS, 9)
    np.testing.assert_array_equal(run(ops.argmax, x, -1), first_largest(x, -1))


def test_sample(run, half):
    x = half(ROWS, 3)
    tokens, _ = run(ops.sample, x, np.uint32([0, 1]), top_k=2, top_p=0.5)  # The better of two has half.
    np.testing.assert_array_equal(tokens, first_largest(x, -1))
