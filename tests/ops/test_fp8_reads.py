"""Both attention operators read every fp8 value exactly: subnormals, the largest, and NaN."""

import numpy as np
import pytest

from infiniops_jax import flash_attn_varlen_func, flash_attn_with_kvcache
from support.fp8 import FP8

CODES, HEAD_SIZE = np.arange(256), 64


def lone_keys_by_kvcache(run, q, k, v):
    operands = (x[:, None] for x in (q, k, v))
    return run(flash_attn_with_kvcache, *operands, softmax_scale=1.0, return_softmax_lse=True)


def lone_keys_by_varlen(run, q, k, v):
    bounds = np.arange(len(q) + 1)
    return run(
        flash_attn_varlen_func, q, k, v, bounds, bounds, 1, 1, softmax_scale=1.0, return_attn_probs=True
    )[:2]


@pytest.mark.parametrize("attend", [lone_keys_by_kvcache, lone_keys_by_varlen])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("cache_dtype", FP8)
def test_every_value(run, attend, dtype, cache_dtype):
    """With one key, the output is its value, and the LSE is its score."""
    stored = CODES.astype(np.uint8).view(cache_dtype)
    exact = stored.astype(np.float32)
    q, cache = (np.zeros((len(CODES), 1, HEAD_SIZE), kind) for kind in (dtype, cache_dtype))
    own_channel = CODES, 0, CODES % HEAD_SIZE
    q[own_channel], cache[own_channel] = 1, stored

    out, _ = attend(run, q, np.zeros_like(cache), cache)
    np.testing.assert_array_equal(out.reshape(q.shape).astype(np.float32), cache.astype(np.float32))

    _, lse = attend(run, q, cache, np.zeros_like(cache))
    has_a_score = ~np.isinf(exact)
    np.testing.assert_allclose(lse.ravel()[has_a_score], exact[has_a_score], rtol=1e-6, atol=1e-6)
