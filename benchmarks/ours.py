"""infiniops_jax: attention and `gemm` under `jax.jit`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax_timing import normal, time_appends, time_decode, time_gemm, time_prefill
from workloads import HEADS, KV_HEADS, TREE_NODES, Workload, block_table, bounds, serve

import infiniops_jax as ops
from infiniops_jax import providers

_WINDOW = 1024
_FP8_SCALES = {"k_scale": np.full(KV_HEADS, 0.5, np.float32), "v_scale": np.full(KV_HEADS, 2, np.float32)}
_NODES = np.arange(1, TREE_NODES + 1)  # Of a binary tree, in which `n // 2` is the parent of `n`.
_TREE = np.any([_NODES[:, None] >> steps == _NODES for steps in range(TREE_NODES.bit_length())], 0)
# The dtype of the keys and values, and the arguments.
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "": ("bfloat16", {}),
    "softcap": ("bfloat16", {"softcap": 50.0}),
    "ALiBi": ("bfloat16", {"alibi_slopes": np.exp2(-8 * np.arange(1, HEADS + 1, dtype=np.float32) / HEADS)}),
    "fp8 e4m3": ("float8_e4m3fn", _FP8_SCALES),
    "fp8 e5m2": ("float8_e5m2", _FP8_SCALES),
    "1k window": ("bfloat16", {"window_size": (_WINDOW - 1, 0)}),
    "tree": ("bfloat16", {"tree_mask": _TREE}),
}


def _layout(work: Workload, implementation: str) -> tuple[np.ndarray | None, tuple[int, ...]]:
    """The block table, if the keys are paged; and their axes before the heads."""
    if not work.page_size:
        return None, (sum(work.lengths),)
    page_size = max(work.page_size, providers.page_multiple(implementation))
    table, counts = block_table(work, page_size)
    return table, (sum(counts), page_size)


def decode(work: Workload, implementation: str = "cuda") -> float:
    table, kv_axes = _layout(work, implementation)
    lengths, (dtype, options) = np.array(work.lengths), OPTIONS[work.option]

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return ops.flash_attn_with_kvcache(
            q.reshape(len(lengths), -1, *work.heads.q_shape),
            k,
            v,
            cache_seqlens=lengths,
            block_table=table,
            causal=work.queries[0] > 1,
            implementation=implementation,
            **options,
        ).reshape(q.shape)

    read = [min(length, _WINDOW) for length in work.lengths] if "window_size" in options else work.lengths
    return time_decode(attend, work, (*kv_axes, *work.heads.kv_shape), dtype, read)


def step(work: Workload) -> float:
    """The attention of a Qwen3 layer under `fuse`: the Q and K norms, RoPE and an append come first."""
    (table, kv_axes), heads = _layout(work, "cuda"), work.heads
    batch, count = len(work.queries), work.queries[0]
    lengths = np.array(work.lengths, np.int32) - count
    positions = (lengths[:, None] + np.arange(count, dtype=np.int32)).ravel()
    new, weight = normal(batch * count, *heads.kv_shape), normal(heads.size)
    angles = normal(max(work.lengths), heads.size, dtype="float32")

    def attend(q: jax.Array, k_cache: jax.Array, v_cache: jax.Array) -> tuple[jax.Array, ...]:
        q, k = ops.rms_norm(q, weight), ops.rms_norm(new, weight)
        q, k = ops.rotary_embedding(positions, q, k, heads.size, angles, True)
        q, k, v = (x.reshape(batch, count, -1, heads.size) for x in (q, k, new))
        out, *caches = ops.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table, causal=True
        )
        return out.reshape(-1, *heads.q_shape), *caches

    return time_appends(attend, work, (*kv_axes, *heads.kv_shape), ops.fuse)


def _varlen(work: Workload, table: np.ndarray | None, implementation: str) -> Callable[..., jax.Array]:
    """Returns causal attend(q, k, v) over packed queries."""
    return functools.partial(
        ops.flash_attn_varlen_func,
        cu_seqlens_q=bounds(work.queries),
        cu_seqlens_k=bounds(work.lengths),
        max_seqlen_q=max(work.queries),
        max_seqlen_k=max(work.lengths),
        causal=True,
        block_table=table,
        implementation=implementation,
        **OPTIONS[work.option][1],
    )


def prefill(work: Workload, implementation: str = "cuda") -> float:
    (table, kv_axes), (dtype, _) = _layout(work, implementation), OPTIONS[work.option]
    return time_prefill(_varlen(work, table, implementation), work, [sum(work.queries)], kv_axes, dtype)


def chunked(work: Workload, implementation: str = "cuda") -> float:
    (table, kv_axes), (dtype, _) = _layout(work, implementation), OPTIONS[work.option]
    return time_decode(_varlen(work, table, implementation), work, (*kv_axes, *work.heads.kv_shape), dtype)


def gemm(work: Workload) -> float:
    product = functools.partial(ops.gemm, trans_b=not work.option, implementation="cuda")
    return time_gemm(product, work, ops.fuse)


_BY_KIND: dict[str, Callable[..., Any]] = {
    "decode": decode,
    "step": step,
    "prefill": prefill,
    "chunked": chunked,
    "gemm": gemm,
}


def contenders(work: Workload) -> Iterator[tuple[str, Callable[[], Any]]]:
    if function := _BY_KIND.get(work.kind):
        yield "ours", functools.partial(function, work)


if __name__ == "__main__":
    serve(contenders, variants=True)
