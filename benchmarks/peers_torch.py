"""PyTorch's best: FlashInfer, FlashAttention-2, cuDNN and cuBLAS, each replayed as a CUDA graph."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import workloads
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import HEAD_SIZE, HEADS, KV_HEADS, VOCABULARY, Model, Work

Attend = Callable[..., Any]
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


def replayed(step: Callable[[], Any]) -> float:
    step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return workloads.seconds(graph.replay, lambda _: torch.cuda.synchronize())


def decoder(who: str, lengths: Sequence[int], head_size: int) -> tuple[Attend, tuple[int, ...], np.ndarray]:
    """Returns attend(q, k_cache, v_cache), the shape of a cache, and the block table."""
    page_size = 256 if who == "flash-attn" else workloads.PAGE_SIZE  # It takes no smaller page.
    table, counts = workloads.block_table(lengths, page_size)
    device_table, device_lengths = ints(table), ints(lengths)
    if who == "flashinfer-fa2":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace("fa"), use_tensor_cores=True, backend="fa2"
        )
        pages = np.concatenate([row[:count] for row, count in zip(table, counts, strict=True)])
        paging = ints(np.cumsum([0, *counts])), ints(pages), (device_lengths - 1) % page_size + 1
        wrapper.plan(*paging, HEADS, KV_HEADS, head_size, page_size, q_data_type=torch.bfloat16)

    def attend(q: Any, k: Any, v: Any) -> Any:
        if who == "flash-attn":
            return flash_attn.flash_attn_with_kvcache(
                q[:, None], k, v, cache_seqlens=device_lengths, block_table=device_table
            )[:, 0]
        if who == "flashinfer-xqa":
            paging = device_table, device_lengths.view(torch.uint32), max(lengths)
            return flashinfer.decode.xqa_batch_decode_with_kv_cache(
                q.contiguous(), (k, v), workspace("xqa"), *paging, bmm1_scale=head_size**-0.5
            )
        return wrapper.run(q, (k, v))

    return attend, (sum(counts), page_size, KV_HEADS, head_size), table


def decode(who: str, work: Work, timed: Timer = replayed) -> float:
    attend, shape, table = decoder(who, work.lengths, HEAD_SIZE)
    caches = [(normal(shape), normal(shape)) for _ in range(workloads.decode_layers(work.lengths))]
    q = normal(len(table), HEADS, HEAD_SIZE)
    k, v = (
        cache[ints(table[-1])].flatten(0, 1)[: work.lengths[-1]].transpose(0, 1).float()
        for cache in caches[0]
    )
    expected = functional.scaled_dot_product_attention(q[-1, :, None].float(), k, v, enable_gqa=True)[:, 0]
    assert (attend(q, *caches[0])[-1] - expected).norm() < 0.02 * expected.norm(), "wrong result"
    return timed(lambda: functools.reduce(lambda q, cache: attend(q, *cache), caches, q)) / len(caches)


def prefiller(who: str, lengths: Sequence[int], head_size: int) -> Attend:
    """Returns causal attend(q, k, v) over packed tokens."""
    bounds, length = ints(np.cumsum([0, *lengths])), lengths[0]
    if who == "flash-attn":
        return lambda *qkv: flash_attn.flash_attn_varlen_func(
            *qkv, bounds, bounds, length, length, causal=True
        )
    if who == "flashinfer-fa3":
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace("fa"), backend="fa3")
        wrapper.plan(bounds, bounds, HEADS, KV_HEADS, head_size, causal=True, q_data_type=torch.bfloat16)
        return wrapper.run

    def attend(*qkv: Any) -> Any:
        q, k, v = (x.unflatten(0, (len(lengths), length)).transpose(1, 2) for x in qkv)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return attend


def prefill(who: str, work: Work, timed: Timer = replayed) -> float:
    attend, tokens = prefiller(who, work.lengths, HEAD_SIZE), sum(work.lengths)
    layers = [
        [normal(tokens, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        for _ in range(workloads.PREFILL_LAYERS)
    ]
    return timed(lambda: [attend(*qkv) for qkv in layers]) / len(layers)


@functools.lru_cache(maxsize=1)
def llama(model: Model) -> Callable[..., Any]:
    """A Llama on FlashInfer and cuBLAS. Returns forward(tokens, positions, attend, rows)."""

    def weight(outputs: int, inputs: int) -> Any:
        return normal(outputs, inputs) * inputs**-0.5

    hidden, size = model.hidden, model.head_size
    widths = [HEADS * size, KV_HEADS * size, KV_HEADS * size]
    shapes = [(sum(widths), hidden), (hidden, widths[0]), (2 * model.mlp, hidden), (hidden, model.mlp)]
    layers = [[weight(*shape) for shape in shapes] for _ in range(model.layers)]
    table, head = normal(VOCABULARY, hidden), weight(VOCABULARY, hidden)
    scale, angles = normal(hidden), torch.rand(8192, size, device="cuda")

    def forward(tokens: Any, positions: Any, attend: Attend, rows: slice) -> Any:
        x = table[tokens]
        residual = torch.zeros_like(x)
        for index, (qkv, out, gate_up, down) in enumerate(layers):
            flashinfer.fused_add_rmsnorm(x, residual, scale, enable_pdl=True)
            q, k, v = functional.linear(x, qkv).split(widths, -1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, size, angles)
            x = functional.linear(
                attend(index, *(t.unflatten(-1, (-1, size)) for t in (q, k, v))).flatten(1), out
            )
            flashinfer.fused_add_rmsnorm(x, residual, scale, enable_pdl=True)
            x = functional.linear(
                flashinfer.silu_and_mul(functional.linear(x, gate_up), enable_pdl=True), down
            )
        flashinfer.fused_add_rmsnorm(x, residual, scale, enable_pdl=True)
        return functional.linear(x[rows], head).argmax(-1)

    return forward


def step(who: str, work: Work) -> float:
    forward, batch = llama(work.model), len(work.lengths)
    attend, shape, table = decoder(who, work.lengths, work.model.head_size)
    caches = [(normal(shape), normal(shape)) for _ in range(work.model.layers)]
    tokens, positions, rows = (
        torch.randint(VOCABULARY, (batch,), device="cuda"),
        ints(work.lengths) - 1,
        ints(range(batch)),
    )
    paging = ints(table.ravel()), ints(np.arange(batch + 1) * table.shape[1]), positions % shape[1] + 1

    def append_and_attend(index: int, q: Any, k: Any, v: Any) -> Any:
        flashinfer.append_paged_kv_cache(k, v, rows, positions, caches[index], *paging)
        return attend(q, *caches[index])

    return replayed(lambda: tokens.copy_(forward(tokens, positions, append_and_attend, slice(None))))


def prompt(who: str, work: Work) -> float:
    forward, attend = llama(work.model), prefiller(who, work.lengths, work.model.head_size)
    tokens, positions = (
        torch.randint(VOCABULARY, tuple(work.lengths), device="cuda"),
        ints(range(work.lengths[0])),
    )
    return replayed(lambda: forward(tokens, positions, lambda _, *qkv: attend(*qkv), slice(-1, None)))


def probe_read(who: str, work: Work) -> float:
    return replayed(normal(int(work.bytes) // 2).view(torch.float32).sum)


def probe_matmul(who: str, work: Work) -> float:
    a, b = normal(8192, 8192), normal(8192, 8192)
    return replayed(lambda: a @ b.T)


_PEERS = {
    "read": (probe_read, ["torch"]),
    "matmul": (probe_matmul, ["torch"]),
    "decode": (decode, ["flashinfer-fa2", "flashinfer-xqa", "flash-attn"]),
    "prefill": (prefill, ["torch-cudnn", "flashinfer-fa3", "flash-attn"]),
    "step": (step, ["flashinfer-fa2", "flashinfer-xqa"]),
    "prompt": (prompt, ["torch-cudnn", "flashinfer-fa3"]),
}


def contenders(work: Work) -> Iterator[tuple[str, Callable[[], Any]]]:
    function, names = _PEERS[work.kind]
    for who in names:
        if (not flashinfer and (work.model or "flashinfer" in who)) or (
            not flash_attn and who == "flash-attn"
        ):
            continue
        # At another head size, FlashInfer would first compile FA3 for many minutes.
        if who != "flashinfer-fa3" or not work.model or work.model.head_size == HEAD_SIZE:
            yield who, partial(function, who, work)


if __name__ == "__main__":
    with torch.no_grad():
        workloads.serve(contenders)
