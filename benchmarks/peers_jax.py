"""What JAX itself offers: cuDNN and Pallas attention, XLA's dot, and a Llama step in plain jax.numpy."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax_timing import normal, time_decode, time_gemm, time_prefill, timed
from workloads import HEADS, KV_HEADS, VOCABULARY, ModelShape, Workload, block_table, seconds, serve


def decode_cudnn(work: Workload) -> float:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention  # It has no public name.

    table, _ = block_table(work, work.page_size)
    lengths, pages = jnp.array(work.lengths), jnp.asarray(table[:, None, :, None])

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return paged_attention(
            q[:, None], k, v, lengths * 0 + 1, lengths, pages, pages, mask_type=MaskType.PADDING
        )[:, 0]

    # It wants a page for each entry of the table.
    return time_decode(attend, work, (table.size, work.page_size, *work.heads.kv_shape))


def decode_pallas(work: Workload) -> float:
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    table, counts = block_table(work, work.page_size)
    lengths, splits = jnp.array(work.lengths), 16 if len(table) == 1 or table.shape[1] > 256 else 4

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return paged_attention(q, k, v, table, lengths, k_splits=splits, pages_per_compute_block=4)

    return time_decode(attend, work, (work.heads.kv, sum(counts), work.page_size, work.heads.size))


def prefill_cudnn(work: Workload) -> float:
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    axes = len(work.lengths), work.lengths[0]
    return time_prefill(attend, work, axes, axes)


def gemm_dot(work: Workload) -> float:
    return time_gemm(lambda a, b, c: a @ b.T + c, work)


@functools.lru_cache(maxsize=1)
def draw_weights(model: ModelShape) -> Any:
    def weight(outputs: int, inputs: int) -> jax.Array:
        return normal(outputs, inputs) * inputs**-0.5

    hidden, size = model.hidden, model.head_size
    shapes = [
        ((HEADS + 2 * KV_HEADS) * size, hidden),
        (hidden, HEADS * size),
        (2 * model.mlp, hidden),
        (hidden, model.mlp),
    ]
    layers = [[weight(*shape) for shape in shapes] for _ in range(model.layers)]
    return normal(VOCABULARY, hidden), weight(VOCABULARY, hidden), layers


@partial(jax.jit, donate_argnums=1)
def plain_step(weights: Any, state: Any, lengths: jax.Array) -> Any:
    (table, head, layers), (tokens, caches) = weights, state
    batch, size = len(tokens), caches[0][0].shape[-1]
    x, rows, new_caches = table[tokens], jnp.arange(batch), []
    angles = lengths[:, None, None] * 1e4 ** -jnp.linspace(0, 1, size // 2)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)

    def norm(x: jax.Array) -> jax.Array:
        x = x.astype("float32")
        return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype("bfloat16")

    def rotate(heads: jax.Array) -> jax.Array:
        a, b = jnp.split(heads, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    for (qkv, out, gate_up, down), (keys, values) in zip(layers, caches, strict=True):
        q, k, v = jnp.split((norm(x) @ qkv.T).reshape(batch, -1, size), [HEADS, HEADS + KV_HEADS], 1)
        keys, values = keys.at[rows, lengths].set(rotate(k)), values.at[rows, lengths].set(v)
        attended = jax.nn.dot_product_attention(
            rotate(q)[:, None],
            keys,
            values,
            query_seq_lengths=lengths * 0 + 1,
            key_value_seq_lengths=lengths + 1,
            implementation="cudnn",
        )
        x += attended.reshape(batch, -1) @ out.T
        gate, up = jnp.split(norm(x) @ gate_up.T, 2, -1)
        x += (jax.nn.silu(gate) * up) @ down.T
        new_caches.append((keys, values))
    return (norm(x) @ head.T).argmax(-1), new_caches


def step_plain(work: Workload) -> float:
    weights, batch, context = draw_weights(work.model), len(work.lengths), work.lengths[0]
    shape, lengths = (
        (batch, -(-context // 256) * 256, KV_HEADS, work.model.head_size),
        jnp.full(batch, context - 1),
    )
    state = jnp.arange(batch), [(normal(*shape), normal(*shape)) for _ in range(work.model.layers)]

    def launch() -> Any:
        nonlocal state
        state = plain_step(weights, state, lengths)
        return state

    return seconds(launch, jax.block_until_ready)


def probe_read(work: Workload) -> float:
    return timed(lambda data: data.sum(dtype="float32"), normal(2**15, int(work.bytes) // 2**16))


def probe_matmul(work: Workload) -> float:
    return timed(lambda a, b: a @ b.T, normal(8192, 8192), normal(8192, 8192))


_PEERS = {
    "read": {"jax": probe_read},
    "matmul": {"jax": probe_matmul},
    "decode": {"jax-cudnn": decode_cudnn, "jax-pallas": decode_pallas},
    "prefill": {"jax-cudnn": prefill_cudnn},
    "gemm": {"jax-dot": gemm_dot},
    "step": {"jax-plain": step_plain},
}


def contenders(work: Workload) -> Iterator[tuple[str, Callable[[], Any]]]:
    for who, function in _PEERS.get(work.kind, {}).items():
        if work.uniform:  # Each of them takes the queries as a dense batch.
            yield who, partial(function, work)


if __name__ == "__main__":
    serve(contenders)
