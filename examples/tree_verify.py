"""Speculative decoding with a tree: score all its nodes in one pass, and keep the accepted path in the cache.

The model is one attention layer with random weights. Its vocabulary is so small that guesses often hold.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import infiniops_jax as ops

VOCABULARY, HEADS, HEAD_SIZE, PAGE_SIZE = 4, 2, 16, 16
WIDTH = HEADS * HEAD_SIZE
BLOCK_TABLE = np.array([[2, 0, 3, 1]], np.int32)  # One sequence, with room for 64 tokens.

rng = np.random.default_rng(1)
EMBEDDING = rng.standard_normal((VOCABULARY, WIDTH), np.float32)
QKV = rng.standard_normal((WIDTH, 3 * WIDTH), np.float32) / 3
HEAD = rng.standard_normal((WIDTH, VOCABULARY), np.float32)
angles = np.arange(64)[:, None] * 0.5 ** np.arange(HEAD_SIZE // 2)
COS_SIN = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)

# Node 0 is the last token that was accepted. The others are guesses, each of what follows its parent.
PARENTS = [None, 0, 0, 0, 1, 2, 2, 3, 6]
GUESSES = [0, 2, 3, 2, 0, 2, 2, 2]  # A draft model would make these anew for each pass.
MASK = np.eye(len(PARENTS), dtype=bool)  # A node sees itself and its ancestors.
for node, parent in enumerate(PARENTS[1:], 1):
    MASK[node] |= MASK[parent]
DEPTHS = MASK.sum(1, dtype=np.int32) - 1


@jax.jit
def verify(tokens: jax.Array, length: jax.Array, caches: list[Any]) -> jax.Array:
    """Appends every node to the cache, and returns the model's token after each."""
    x = ops.embedding(tokens[None], EMBEDDING)
    q, k, v = jnp.split(ops.gemm(x, QKV).reshape(1, -1, 3 * HEADS, HEAD_SIZE), 3, axis=2)
    # Siblings share a position, so RoPE takes the depth and not the index.
    q, k = ops.rotary_embedding(length + DEPTHS[None], q, k, HEAD_SIZE, COS_SIN, True)
    q, k, v = (heads.astype(jnp.float16) for heads in (q, k, v))
    out = ops.flash_attn_with_kvcache(
        q, caches[0], caches[1], k, v, cache_seqlens=length, block_table=BLOCK_TABLE, tree_mask=MASK
    )
    return ops.argmax(ops.gemm(out.reshape(x.shape).astype(x.dtype), HEAD), -1)[0]


@jax.jit
def keep(on_path: jax.Array, length: jax.Array, caches: list[Any]) -> None:
    """Moves each node of the path to the slot of its depth. What lies beyond the new length is never read."""
    pages = jnp.asarray(BLOCK_TABLE[0])
    sources, targets = length + jnp.arange(len(DEPTHS)), length + DEPTHS
    k, v = (cache[pages[sources // PAGE_SIZE], sources % PAGE_SIZE] for cache in caches)
    slots = pages[targets // PAGE_SIZE] * PAGE_SIZE + targets % PAGE_SIZE
    ops.reshape_and_cache_flash(k, v, caches[0], caches[1], jnp.where(on_path, slots, -1))


def generate(first_token: int, count: int) -> tuple[list[int], int, list[Any]]:
    """At least `count` tokens of greedy decoding, the passes that they took, and the caches."""
    shape = (BLOCK_TABLE.size, PAGE_SIZE, HEADS, HEAD_SIZE)
    caches = [jax.new_ref(jnp.zeros(shape, jnp.float16)) for _ in "kv"]
    tokens, passes = [first_token], 0
    while len(tokens) < count:
        tree, length = [tokens[-1], *GUESSES], jnp.int32(len(tokens) - 1)
        wanted = verify(jnp.array(tree), length, caches).tolist()
        path = [0]
        for node, parent in enumerate(PARENTS):
            if parent == path[-1] and tree[node] == wanted[path[-1]]:
                path.append(node)
        keep(MASK[path[-1]], length, caches)
        tokens += [wanted[node] for node in path]
        passes += 1
    return tokens, passes, caches


if __name__ == "__main__":
    tokens, passes, _ = generate(first_token=1, count=30)
    print(f"{len(tokens) - 1} new tokens in {passes} passes:", *tokens[1:])
