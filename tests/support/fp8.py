"""What a cache holds for a token, and what attention reads back."""

import jax.numpy as jnp
import numpy as np

# The name of each format's dtype, and its `kv_cache_dtype`.
FP8 = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


def _per_head(scale):
    return np.asarray(1 if scale is None else scale, np.float32).reshape(-1, 1)


def as_stored(tokens, cache_dtype, scale):
    """`tokens` is [..., heads, head_size]. Only fp8 uses the scale."""
    if jnp.dtype(cache_dtype).name not in FP8:
        return tokens.astype(cache_dtype)
    largest = np.float32(jnp.finfo(cache_dtype).max)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.clip(tokens.astype(np.float32) / _per_head(scale), -largest, largest).astype(cache_dtype)


def as_read(stored, scale):
    values = stored.astype(np.float64)
    return values * _per_head(scale) if stored.dtype.name in FP8 else values
