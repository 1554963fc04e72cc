"""fp8 caches: their formats, their scales, and how a token is stored in one."""

from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import read
from infiniops_jax.ops._checks import Checks

# By the names that `kv_cache_dtype` takes.
FORMATS = {
    "fp8": jnp.dtype(jnp.float8_e4m3fn),
    "fp8_e4m3": jnp.dtype(jnp.float8_e4m3fn),
    "fp8_e5m2": jnp.dtype(jnp.float8_e5m2),
}


def is_fp8(array: Any) -> bool:
    return array.dtype in FORMATS.values()


def check_scales(check: Checks, cache: jax.Array, k_scale: Any, v_scale: Any) -> dict[str, jax.Array | None]:
    """The two operands, each `[1]`, `[kv_heads]` or absent. Only an fp8 cache has scales."""
    scales: dict[str, jax.Array | None] = {"k_scale": None, "v_scale": None}
    shapes = []
    for name, given in (("k_scale", k_scale), ("v_scale", v_scale)):
        if given is not None and is_fp8(cache):
            scales[name] = scale = jnp.atleast_1d(read(check.floats(name, given, jnp.float32)))
            shapes.append(list(scale.shape))
            check.require(
                scale.shape in ((1,), cache.shape[-2:-1]),
                f"`{name}` must be a scalar, [1] or [{cache.shape[-2]}], got {shapes[-1]}",
            )
    if len(shapes) == 2:
        check.require(
            shapes[0] == shapes[1], f"`v_scale` must be {shapes[0]}, as `k_scale` is, got {shapes[1]}"
        )
    return scales


def as_stored(tokens: jax.Array, cache: jax.Array, scale: jax.Array | None) -> jax.Array:
    """`[..., kv_heads, head_size]` in the dtype of the cache."""
    if not is_fp8(cache):
        return tokens
    # Without the barriers, XLA may skip the tokens' own rounding, and multiply by a reciprocal.
    values = jax.lax.optimization_barrier(tokens).astype(jnp.float32)
    if scale is not None:
        values /= jax.lax.optimization_barrier(jnp.broadcast_to(scale[:, None], tokens.shape))
    largest = float(jnp.finfo(cache.dtype).max)
    return values.clip(-largest, largest).astype(cache.dtype)
