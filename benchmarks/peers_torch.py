"""PyTorch's best: FlashInfer, FlashAttention-2, cuDNN and cuBLAS, each replayed as a CUDA graph."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import workloads
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import HeadShape, Workload, bounds

Attend = Callable[..., Any]
# attend(q, k_cache, v_cache) over packed queries, the shape of a cache, and the block table.
Paged = tuple[Attend, tuple[int, ...], np.ndarray]
Timer = Callable[[Callable[[], Any]], float]


def optional(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


flashinfer, flash_attn = optional("flashinfer"), optional("flash_attn")
normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def ints(values: Any) -> Any:
    return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")


@functools.cache
def workspace(owner: str) -> Any:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """What replays it as a CUDA graph."""
    step()
    torch.cuda.synchronize()
    # JAX may be in this process too, and its threads must not end the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        step()
    return graph.replay


def replayed(step: Callable[[], Any]) -> float:
    return workloads.seconds(captured(step), lambda _: torch.cuda.synchronize())


def pages(who: str, work: Workload) -> tuple[tuple[int, ...], np.ndarray, tuple[Any, ...]]:
    """Returns the shape of a cache, the block table, and that table in FlashInfer's form."""
    page_size = 256 if who.startswith("flash-attn") else work.page_size  # It takes no smaller page.
    table, counts = workloads.block_table(work, page_size)
    used = np.concatenate([row[:count] for row, count in zip(table, counts, strict=True)])
    paging = ints(bounds(counts)), ints(used), (ints(work.lengths) - 1) % page_size + 1
    return (sum(counts), page_size, *work.heads.kv_shape), table, paging


def decoder(who: str, work: Workload) -> Paged:
    (shape, table, paging), heads = pages(who, work), work.heads
    device_table, device_lengths = ints(table), ints(work.lengths)
    if who == "flashinfer-fa2":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace("fa"), use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(*paging, heads.query, heads.kv, heads.size, shape[1], q_data_type=torch.bfloat16)

    def attend(q: Any, k: Any, v: Any) -> Any:
        if who == "flash-attn":
            return flash_attn.flash_attn_with_kvcache(
                q[:, None], k, v, cache_seqlens=device_lengths, block_table=device_table
            )[:, 0]
        if who == "flashinfer-xqa":
            paging = device_table, device_lengths.view(torch.uint32), max(work.lengths)
            return flashinfer.decode.xqa_batch_decode_with_kv_cache(
                q.contiguous(), (k, v), workspace("xqa"), *paging, bmm1_scale=heads.size**-0.5
            )
        return wrapper.run(q, (k, v))

    return attend, shape, table


def flash_attn_varlen(work: Workload, table: Any = None) -> Attend:
    sizes = ints(bounds(work.queries)), ints(bounds(work.lengths)), max(work.queries), max(work.lengths)
    return lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, *sizes, causal=True, block_table=table)


def chunker(who: str, work: Workload) -> Paged:
    (shape, table, paging), heads = pages(who, work), work.heads
    device_table, device_lengths = ints(table), ints(work.lengths)
    if who == "flash-attn":
        return flash_attn_varlen(work, device_table), shape, table
    if who.startswith("flashinfer"):
        backend = who.removeprefix("flashinfer-")
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace("fa"), backend=backend)
        sizes = heads.query, heads.kv, heads.size, shape[1]
        wrapper.plan(ints(bounds(work.queries)), *paging, *sizes, causal=True, q_data_type=torch.bfloat16)

    def attend(q: Any, k: Any, v: Any) -> Any:
        if (
            who == "flash-attn-kvcache"
        ):  # This call splits long rows among blocks, and the varlen one does not.
            rows = q.unflatten(0, (len(table), -1))
            return flash_attn.flash_attn_with_kvcache(
                rows, k, v, cache_seqlens=device_lengths, block_table=device_table, causal=True
            ).flatten(0, 1)
        return wrapper.run(q, (k, v), out=torch.empty_like(q))  # It would first zero an output of its own.

    return attend, shape, table


def time_chain(work: Workload, paged: Paged, timed: Timer) -> float:
    """Checks the last sequence's result. Returns seconds a call, each output being the next call's query."""
    attend, shape, table = paged
    caches = [
        (normal(shape), normal(shape)) for _ in range(workloads.decode_layers(work.lengths, work.heads))
    ]
    q, queries, keys = normal(sum(work.queries), *work.heads.q_shape), work.queries[-1], work.lengths[-1]
    last = q[-queries:], *(cache[ints(table[-1])].flatten(0, 1)[:keys] for cache in caches[0])
    seen = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    query, key, value = (x.transpose(0, 1).float() for x in last)
    expected = functional.scaled_dot_product_attention(query, key, value, seen, enable_gqa=True).transpose(
        0, 1
    )
    assert (attend(q, *caches[0])[-queries:] - expected).norm() < 0.02 * expected.norm(), "wrong result"
    return timed(lambda: functools.reduce(lambda q, cache: attend(q, *cache), caches, q)) / len(caches)


def decode(who: str, work: Workload, timed: Timer = replayed) -> float:
    return time_chain(work, decoder(who, work), timed)


def chunked(who: str, work: Workload) -> float:
    return time_chain(work, chunker(who, work), replayed)


def prefiller(who: str, work: Workload) -> Attend:
    """Returns causal attend(q, k, v) over packed tokens."""
    if who == "flash-attn":
        return flash_attn_varlen(work)
    if who.startswith("flashinfer"):
        backend, starts, heads = who.removeprefix("flashinfer-"), ints(bounds(work.lengths)), work.heads
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace("fa"), backend=backend)
        wrapper.plan(
            starts, starts, heads.query, heads.kv, heads.size, causal=True, q_data_type=torch.bfloat16
        )
        return wrapper.run

    def attend(*qkv: Any) -> Any:
        q, k, v = (x.unflatten(0, (len(work.lengths), -1)).transpose(1, 2) for x in qkv)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return attend


def prefill(who: str, work: Workload, timed: Timer = replayed) -> float:
    attend, tokens = prefiller(who, work), sum(work.lengths)
    layers = [
        [normal(tokens, *work.heads.q_shape), *(normal(tokens, *work.heads.kv_shape) for _ in "kv")]
        for _ in range(workloads.PREFILL_LAYERS)
    ]
    return timed(lambda: [attend(*qkv) for qkv in layers]) / len(layers)


def probe_read(who: str, work: Workload) -> float:
    return replayed(normal(int(work.bytes) // 2).view(torch.float32).sum)


def probe_matmul(who: str, work: Workload) -> float:
    a, b = normal(8192, 8192), normal(8192, 8192)
    return replayed(lambda: a @ b.T)


_PEERS = {
    "read": (probe_read, ["torch"]),
    "matmul": (probe_matmul, ["torch"]),
    "decode": (decode, ["flashinfer-fa2", "flashinfer-xqa", "flash-attn"]),
    "prefill": (prefill, ["torch-cudnn", "flashinfer-fa3", "flashinfer-fa2", "flash-attn"]),
    "chunked": (chunked, ["flashinfer-fa2", "flashinfer-fa3", "flash-attn", "flash-attn-kvcache"]),
}


def cudnn_takes(heads: HeadShape) -> bool:
    """Whether torch lets cuDNN have heads over 128 depends on both their versions, and on the card."""
    if heads.size <= 128:
        return True
    q, k, v = (normal(1, count, 128, heads.size) for count in (heads.query, heads.kv, heads.kv))
    cuda = torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, True))


def takes(who: str, work: Workload) -> bool:
    """FlashInfer and flash-attn are kept to a few shapes: each one more takes many minutes to compile."""
    if not flashinfer and who.startswith("flashinfer"):
        return False
    built = work.heads.size in (64, 128)
    match who:
        case "torch-cudnn":
            return work.uniform and cudnn_takes(work.heads)
        case "flashinfer-fa3":
            return work.heads.size == 128
        case "flashinfer-fa2":  # In prefill, it only stands in for the faster FA3.
            return built and not (work.kind == "prefill" and takes("flashinfer-fa3", work))
        case "flashinfer-xqa":
            return built and work.heads.group == 4
        case "flash-attn":
            return bool(flash_attn) and built
        case "flash-attn-kvcache":
            return work.uniform and takes("flash-attn", work)
    return True


def contenders(work: Workload) -> Iterator[tuple[str, Callable[[], Any]]]:
    function, names = _PEERS.get(work.kind, (None, []))
    for who in names:
        if function and takes(who, work):
            yield who, partial(function, who, work)


if __name__ == "__main__":
    with torch.no_grad():
        workloads.serve(contenders)
