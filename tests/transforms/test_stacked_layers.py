"""A decode step that scans over stacked weights and caches, with `layer=`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import assert_same_results

import infiniops_jax as ops
from support.hlo import makers_of

LAYERS, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN = 3, 6, 2, 64, 2560


def decoder_layer(x, weights, caches, layer, trans_b, implementation):
    batch = len(x)
    lengths, table = np.arange(batch) * 7 % 32, np.arange(2 * batch)[::-1].reshape(batch, 2)
    linear = partial(ops.gemm, trans_b=trans_b, layer=layer, implementation=implementation)
    qkv = linear(ops.rms_norm(x, None, implementation=implementation), weights["qkv"])
    q, k, v = jnp.split(qkv.reshape(batch, 1, -1, HEAD_SIZE), [HEADS, HEADS + KV_HEADS], 2)
    q, k = ops.rotary_embedding(
        lengths[:, None], q, k, HEAD_SIZE, weights["angles"], True, implementation=implementation
    )
    out, *caches = ops.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=lengths, block_table=table, layer=layer, implementation=implementation
    )
    return linear(out.reshape(batch, -1), weights["out"], x), caches


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(("batch", "trans_b"), [(2, True), (2, False), (40, True)])
def test_a_scan_over_layers_copies_neither_weights_nor_caches(implementation, normal, batch, trans_b):
    x, angles = normal("float16", batch, HIDDEN), normal("float16", 32, HEAD_SIZE)
    stacked = {
        "qkv": normal("float16", LAYERS, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN) / 64,
        "out": normal("float16", LAYERS, HIDDEN, HEADS * HEAD_SIZE) / 32,
    }
    if not trans_b:
        stacked = {name: weight.swapaxes(1, 2).copy() for name, weight in stacked.items()}
    old_caches = [normal("float16", LAYERS, 521, 16, KV_HEADS, HEAD_SIZE) for _ in "kv"]
    apply = partial(decoder_layer, trans_b=trans_b, implementation=implementation)

    @partial(jax.jit, donate_argnames="caches")
    def step(x, weights, caches):
        def body(state, layer):
            return apply(state[0], weights, state[1], layer), None

        return jax.lax.scan(body, (x, caches), jnp.arange(LAYERS))[0]

    weights, caches = stacked | {"angles": angles}, [jnp.array(cache) for cache in old_caches]
    addresses = [cache.unsafe_buffer_pointer() for cache in caches]
    compiled = step.lower(x, weights, caches).compile()
    out, caches = compiled(x, weights, caches)

    assert [cache.unsafe_buffer_pointer() for cache in caches] == addresses
    large = [*stacked.values(), *old_caches]
    assert not makers_of(compiled, [shape for array in large for shape in (array.shape, array.shape[1:])])
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == sum(cache.nbytes for cache in old_caches)
    workspaces = sum(map(int, set(re.findall(r"u8\[(\d+)\]", compiled.as_text()))))
    assert memory.temp_size_in_bytes - workspaces < min(array[0].nbytes for array in large)

    one_layer, layers = jax.jit(partial(apply, layer=None)), []
    for layer in range(LAYERS):
        own = {name: weight[layer] for name, weight in stacked.items()} | {"angles": angles}
        x, written = one_layer(x, own, [cache[layer] for cache in old_caches])
        layers.append(written)
    assert_same_results([out, *caches], [x, *map(np.stack, zip(*layers, strict=True))])
