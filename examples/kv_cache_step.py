"""The shortest decode step: append one token to a paged KV cache in place, and attend to it."""

from functools import partial

import jax
import jax.numpy as jnp

import infiniops_jax as ops


@partial(jax.jit, donate_argnames=("k_cache", "v_cache"))
def step(
    q: jax.Array, k: jax.Array, v: jax.Array, k_cache: jax.Array, v_cache: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    block_table = jnp.array([[3, 1], [0, 2]])  # Two sequences, with two pages each.
    return ops.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=block_table
    )


q = jnp.ones((2, 1, 8, 64), jnp.bfloat16)  # [batch, 1, heads, head_size]
k = v = jnp.ones((2, 1, 2, 64), jnp.bfloat16)  # [batch, 1, kv_heads, head_size]
k_cache, v_cache = (jnp.zeros((4, 16, 2, 64), jnp.bfloat16) for _ in "kv")  # 4 pages of 16 tokens

address = k_cache.unsafe_buffer_pointer()
out, k_cache, v_cache = step(q, k, v, k_cache, v_cache, jnp.array([0, 17]))
print("output:", out.shape)
print("changed in place:", k_cache.unsafe_buffer_pointer() == address)
