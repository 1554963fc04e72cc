"""`fuse` on a decoder of your own. This one is not a Llama, and has random weights.

Attention and the MLP read the same normalised input, in parallel, as in GPT-J and Falcon. It has one KV
head, a dense cache, biases, RoPE on half of each head, and `[in, out]` weights, as Flax keeps them.
"""

import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import infiniops_jax as ops

LAYERS, HIDDEN, MLP, HEADS, HEAD_SIZE, VOCABULARY, STEPS = 4, 512, 1024, 8, 64, 4096, 8
rng = np.random.default_rng(0)


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float16)


def linear(inputs: int, outputs: int) -> tuple[jax.Array, jax.Array]:
    return normal(inputs, outputs), normal(outputs)


angles = np.outer(np.arange(STEPS), 1e4 ** -np.linspace(0, 1, HEAD_SIZE // 4, endpoint=False))
weights = {
    "embedding": normal(VOCABULARY, HIDDEN),
    "cos_sin": jnp.asarray(np.hstack([np.cos(angles), np.sin(angles)]), jnp.float32),
    "layers": [
        (
            linear(HIDDEN, (HEADS + 2) * HEAD_SIZE),
            normal(HEADS * HEAD_SIZE, HIDDEN),
            linear(HIDDEN, 2 * MLP),
            normal(MLP, HIDDEN),
        )
        for _ in range(LAYERS)
    ],
    "head": normal(HIDDEN, VOCABULARY),
}


def step(weights: Any, state: Any) -> Any:
    token, length, caches = state
    x, new_caches = ops.embedding(token, weights["embedding"]), []
    for (qkv, attention_out, gate_up, down), cache in zip(weights["layers"], caches, strict=True):
        normed = ops.rms_norm(x, None)
        heads = ops.gemm(normed, *qkv).reshape(1, 1, HEADS + 2, HEAD_SIZE)
        q, k, v = jnp.split(heads, [HEADS, HEADS + 1], axis=2)
        q, k = ops.rotary_embedding(length[None], q, k, HEAD_SIZE, weights["cos_sin"], is_neox=False)
        out, *cache = ops.flash_attn_with_kvcache(q, cache[0], cache[1], k, v, cache_seqlens=length)
        # `x + ...` would end the run, so each gemm adds x as its `c`.
        x = ops.gemm(out.reshape(1, -1), attention_out, x)
        x = ops.gemm(ops.silu_and_mul(ops.gemm(normed, *gate_up)), down, x)
        new_caches.append(cache)
    logits = ops.gemm(ops.rms_norm(x, None), weights["head"], preferred_element_type=jnp.float32)
    return ops.argmax(logits, -1), length + 1, new_caches


def decode(step: Callable[..., Any]) -> list[int]:
    caches = [[jnp.zeros((1, STEPS, 1, HEAD_SIZE), jnp.float16) for _ in "kv"] for _ in range(LAYERS)]
    state, tokens = (jnp.array([1]), jnp.array([0]), caches), []
    compiled = jax.jit(step, donate_argnums=1)
    for _ in range(STEPS):
        state = compiled(weights, state)
        tokens.append(state[0].item())
    return tokens


logging.basicConfig(format="%(message)s")
logger = logging.getLogger("infiniops_jax")
logger.setLevel(logging.DEBUG)  # It says which runs were made, and what ended each.
logger.addFilter(lambda record: record.getMessage().startswith("fuse"))

for name, function in {"plain": step, "fused": ops.fuse(step)}.items():
    print(f"{name}: {decode(function)}")
