"""Kernels that overlap must not race."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from support import assert_close_to_plain

HIDDEN, MLP, LAYERS, REPLAYS = 1024, 2048, 3, 1000


def step(weights, x, caches, lengths, angles, activation):
    residual, new_caches = x, []
    for (qkv, out, gate_up, down), cache in zip(weights, caches, strict=True):
        x, residual = ops.fused_add_rms_norm(x, residual, None)
        q, k, v = jnp.split(ops.gemm(x, qkv, trans_b=True).reshape(len(x), 1, 12, 128), [8, 10], axis=2)
        q, k = ops.rotary_embedding(lengths[:, None], q, k, 128, angles, True)
        x, *cache = ops.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=lengths)
        x, residual = ops.fused_add_rms_norm(
            ops.gemm(x.reshape(len(x), -1), out, trans_b=True), residual, None
        )
        x = ops.gemm(activation(ops.gemm(x, gate_up, trans_b=True)), down, trans_b=True)
        new_caches.append(cache)
    return x, new_caches


def relu_and_mul(x):
    gate, up = jnp.split(x, 2, axis=1)
    return jax.nn.relu(gate) * up


@pytest.mark.providers("cuda")
@pytest.mark.parametrize(
    ("batch", "activation"), [*((batch, ops.silu_and_mul) for batch in (1, 2, 24, 150)), (1, relu_and_mul)]
)
def test_replays_of_a_step_give_the_same_bits(implementation, normal, batch, activation):
    model = partial(step, activation=activation)
    shapes = [(12 * 128, HIDDEN), (HIDDEN, 8 * 128), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    weights = [[jnp.asarray(normal("float16", *shape) / 32) for shape in shapes] for _ in range(LAYERS)]
    caches = [[jnp.asarray(normal("float16", batch, 1024, 2, 128)) for _ in "kv"] for _ in range(LAYERS)]
    fixed = jnp.arange(batch) * 29 % 800 + 170, jnp.asarray(normal("float32", 1024, 128) / 2)
    # Two inputs take turns, so that what a replay leaves behind is wrong for the next.
    inputs = jnp.asarray(normal("float16", 2, batch, HIDDEN))
    expected = [jax.jit(model)(weights, x, caches, *fixed)[0] for x in inputs]

    def replay(weights, inputs, fixed, state):
        count, outputs, caches = state
        x, caches = ops.fuse(model)(weights, inputs[count % 2], caches, *fixed)
        return count + 1, outputs.at[count].set(x), caches

    replay = jax.jit(replay, donate_argnums=3, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    state = jnp.int32(0), jnp.zeros((REPLAYS, batch, HIDDEN), "float16"), caches
    handler_calls = providers.CUDA.module.handler_calls()
    for _ in range(REPLAYS):
        state = replay(weights, inputs, fixed, state)
    outputs = np.asarray(state[1]).reshape(-1, 2, batch, HIDDEN)

    assert providers.CUDA.module.handler_calls() - handler_calls < REPLAYS / 10
    assert not (outputs.view(np.uint16) != outputs[0].view(np.uint16)).any()
    assert_close_to_plain(list(outputs[0]), expected, implementation)
