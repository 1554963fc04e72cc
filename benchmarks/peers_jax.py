"""What JAX itself offers: cuDNN and Pallas attention, and XLA's dot."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax_timing import normal, time_decode, time_gemm, time_prefill, timed
from workloads import Workload, block_table, serve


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
}


def contenders(work: Workload) -> Iterator[tuple[str, Callable[[], Any]]]:
    for who, function in _PEERS.get(work.kind, {}).items():
        if work.uniform:  # Each of them takes the queries as a dense batch.
            yield who, partial(function, work)


if __name__ == "__main__":
    serve(contenders)
