"""The rotation that `rotary_embedding` and the cache append have in common."""

import jax
import jax.numpy as jnp


def rotate_pairs(
    heads: jax.Array, cos: jax.Array, sin: jax.Array, is_neox: bool, start: int = 0
) -> jax.Array:
    """Rotate one pair of channels for each float32 angle, from channel `start` on, and round once."""
    middle, end = start + cos.shape[-1], start + 2 * cos.shape[-1]
    at_x, at_y = (
        (slice(start, middle), slice(middle, end))
        if is_neox
        else (slice(start, end, 2), slice(start + 1, end, 2))
    )
    wide = heads.astype(jnp.float32)
    x, y = wide[..., at_x], wide[..., at_y]
    return wide.at[..., at_x].set(x * cos - y * sin).at[..., at_y].set(y * cos + x * sin).astype(heads.dtype)
