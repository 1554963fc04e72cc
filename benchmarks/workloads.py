"""The GPU kernels' workloads, all in bfloat16, and how one is timed and reported."""

import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
PAGE_SIZE = 16
TREE_NODES = 32


@dataclass(frozen=True)
class HeadShape:
    """The numbers of query heads and KV heads, and the head size."""

    query: int = HEADS
    kv: int = KV_HEADS
    size: int = HEAD_SIZE

    @property
    def group(self) -> int:
        return self.query // self.kv

    @property
    def q_shape(self) -> tuple[int, int]:
        return self.query, self.size

    @property
    def kv_shape(self) -> tuple[int, int]:
        return self.kv, self.size


USUAL_HEADS = HeadShape()


@dataclass(frozen=True)
class Workload:
    """One timed case. Its rate is `size` a second, and its `bytes` and `flops` give its roofline."""

    kind: str
    name: str
    size: float
    unit: str
    bytes: float = 0
    flops: float = 0
    lengths: Sequence[int] = ()  # The keys of each sequence.
    queries: Sequence[int] = ()  # How many of each sequence's last tokens are queries.
    heads: HeadShape = USUAL_HEADS
    page_size: int = 0  # 0 for packed keys.
    table_keys: int = 0  # The block table is padded to hold this many keys a row.
    sizes: Sequence[int] = ()  # A gemm's M, K and N.
    option: str = ""  # One of ours.py's OPTIONS, or a gemm's layout.
    base: str = ""  # If set, the work is compared with our own time on that one, and with no peer.

    @property
    def uniform(self) -> bool:
        """Whether every sequence has as many queries as the others."""
        return len(set(self.queries)) <= 1

    def least_seconds(self, bandwidth: float, peak: float) -> float:
        return max(self.bytes / bandwidth, self.flops / peak)


def kv_bytes(lengths: Sequence[int], heads: HeadShape) -> int:
    return sum(lengths) * heads.kv * heads.size * 4


def causal_flops(lengths: Sequence[int], queries: Sequence[int], heads: HeadShape) -> int:
    pairs = zip(lengths, queries, strict=True)
    return sum(2 * count * (2 * length - count) * heads.query * heads.size for length, count in pairs)


def decode_work(name: str, lengths: list[int], heads: HeadShape = USUAL_HEADS) -> Workload:
    read, queries = kv_bytes(lengths, heads), [1] * len(lengths)
    return Workload(
        "decode", f"decode {name}", read / 1e9, "GB/s", read, 0, lengths, queries, heads, PAGE_SIZE
    )


def _prefill(name: str, lengths: list[int], heads: HeadShape = USUAL_HEADS) -> Workload:
    flops = causal_flops(lengths, lengths, heads)
    return Workload("prefill", f"prefill {name}", flops / 1e12, "TFLOP/s", 0, flops, lengths, lengths, heads)


def _chunked(name: str, lengths: list[int], queries: list[int]) -> Workload:
    """Causal attention of packed queries to a paged cache, as in chunked prefill."""
    read, flops = kv_bytes(lengths, USUAL_HEADS), causal_flops(lengths, queries, USUAL_HEADS)
    return Workload("chunked", name, read / 1e9, "GB/s", read, flops, lengths, queries, page_size=PAGE_SIZE)


def _variant(label: str, work: Workload, base: Workload | None = None, **changes: Any) -> Workload:
    return replace(work, name=f"{work.name} {label}", base=(base or work).name, **changes)


def _with(option: str, work: Workload, base: Workload | None = None, fraction: float = 1) -> Workload:
    """`fraction` is how much of the work's bytes or operations the option leaves."""
    left = {field: fraction * getattr(work, field) for field in ("size", "bytes", "flops")}
    return _variant(option, work, base, option=option, **left)


def _with_queries(count: int, work: Workload) -> Workload:
    return _variant(f"{count} queries", work, queries=[count] * len(work.lengths))


def _gemm(m: int, k: int, n: int) -> Workload:
    read, name = 2 * k * n, f"gemm {m}x{k}x{n}"
    return Workload("gemm", name, read / 1e9, "GB/s", read, m * read, sizes=(m, k, n))


def _many_row_gemm(m: int, k: int, n: int) -> Workload:
    moved, flops, name = 2 * (m * k + k * n + m * n), 2 * m * k * n, f"many-row gemm {m}x{k}x{n}"
    return Workload("gemm", name, flops / 1e12, "TFLOP/s", moved, flops, sizes=(m, k, n))


_PROBE_BYTES, _PROBE_FLOPS = 2**32, 2 * 8192**3
_RAGGED = [32768] + [256 + 24 * i for i in range(63)]
_SHORT, _LONG = decode_work("1x4k", [4096]), decode_work("1x32k", [32768])
_BATCH, _PROMPT = decode_work("16x4k", [4096] * 16), _prefill("1x8k", [8192])
MAIN_DECODES = [
    _SHORT,
    _LONG,
    _BATCH,
    decode_work("64x1k", [1024] * 64),
    decode_work("256x512", [512] * 256),
    decode_work("ragged", _RAGGED),
]
MAIN_PREFILLS = [_prefill("1x2k", [2048]), _prefill("8x1k", [1024] * 8), _PROMPT, _prefill("1x32k", [32768])]
_CHAINS = [_with_queries(TREE_NODES, work) for work in (_SHORT, _BATCH)]
_STEP = replace(_BATCH, kind="step", name="fused step 16x4k", base=_BATCH.name)
_GEMMS = [
    _gemm(m, *shape)
    for shape in [(4096, 4096), (14336, 4096), (4096, 28672), (4096, 50257)]
    for m in (1, 16, 64)
]
# The two products of an MLP, which are most of a layer's work, in Llama 3.1 8B and in Llama 3.2 1B.
_MANY_ROW_GEMMS = [
    _many_row_gemm(m, *shape)
    for shape in [(4096, 28672), (14336, 4096), (2048, 16384), (8192, 2048)]
    for m in (128, 256, 400, 2048, 8192)
]
READ_PROBE = Workload("read", "limit read", _PROBE_BYTES / 1e9, "GB/s", bytes=_PROBE_BYTES)
WORKLOADS = [
    READ_PROBE,
    Workload("matmul", "limit matmul", _PROBE_FLOPS / 1e12, "TFLOP/s", flops=_PROBE_FLOPS),
    *MAIN_DECODES,
    decode_work("16x4k head size 64", [4096] * 16, HeadShape(size=64)),
    *(
        decode_work(f"16x4k group {heads.group}", [4096] * 16, heads)
        for heads in (HeadShape(8, 8), HeadShape(56, 8), HeadShape(64, 8))
    ),
    *MAIN_PREFILLS,
    *(_prefill(f"1x8k head size {size}", [8192], HeadShape(size=size)) for size in (64, 256)),
    *(
        _prefill(f"1x4k group {heads.group}", [4096], heads)
        for heads in (HeadShape(32, 32), HeadShape(28, 4), HeadShape(32, 4))
    ),
    _prefill("mixed", [411, 37, 1530, 203, 3001, 77, 905, 129, 2222, 650, 318, 1111]),
    _chunked("mixed step", [*_RAGGED[:63], 4096], [1] * 63 + [512]),
    _chunked("chunk 64 on 32k", [32768], [64]),
    *(_with(option, work) for option in ("softcap", "ALiBi") for work in (_SHORT, _LONG, _BATCH, _PROMPT)),
    *(_with(option, _BATCH, fraction=1 / 2) for option in ("fp8 e4m3", "fp8 e5m2")),
    _with("fp8 e4m3", _PROMPT),
    _with("1k window", _LONG, _SHORT, fraction=1 / 32),
    _with("1k window", _PROMPT, fraction=1 - (7 / 8) ** 2),
    *(_with_queries(count, _BATCH) for count in (2, 4, 8, 16)),
    *_CHAINS,
    *(_with("tree", work) for work in _CHAINS),
    _STEP,
    *(_with_queries(count, _STEP) for count in (4, 8, 16)),
    *(_variant("in a table for 128k keys", work, table_keys=131072) for work in (_SHORT, _BATCH)),
    *(_variant("paged", work, page_size=PAGE_SIZE) for work in MAIN_PREFILLS),
    _variant("pages of 1", _PROMPT, page_size=1),
    *_GEMMS,
    *(_variant("[in, out]", work, option="[in, out]") for work in _GEMMS),
    *_MANY_ROW_GEMMS,
]
PREFILL_LAYERS = 4


def selected(patterns: Sequence[str]) -> list[Workload]:
    """The probes, the workloads whose name holds any of the patterns, and their bases."""
    named = [work for work in WORKLOADS if any(text in work.name for text in ["limit", *(patterns or [""])])]
    names = {name for work in named for name in (work.name, work.base)}
    return [work for work in WORKLOADS if work.name in names]


def decode_layers(lengths: Sequence[int], heads: HeadShape) -> int:
    """Decode is timed as a chain of calls on separate caches, together far larger than the L2."""
    return int(np.clip(2e9 // kv_bytes(lengths, heads), 8, 32))


def bounds(lengths: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *lengths])


def block_table(work: Workload, page_size: int) -> tuple[np.ndarray, list[int]]:
    """Shuffled pages, padded with page 0; and each row's page count."""
    counts = [-(-length // page_size) for length in work.lengths]
    columns = max(*counts, work.table_keys // page_size)
    rows = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    return np.stack([np.pad(row, (0, columns - len(row))) for row in rows]).astype(np.int32), counts


def mean_timer(launch: Callable[[], Any], wait: Callable[[Any], Any]) -> Callable[[], float]:
    """Warms up. Each call of the result gives a mean over about 40 ms of calls queued back to back."""

    def mean(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = launch()
        wait(result)
        return (time.perf_counter() - start) / count

    mean(3)
    return partial(mean, max(2, int(0.04 / mean(3))))


def seconds(launch: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median of five means."""
    mean = mean_timer(launch, wait)
    return statistics.median(mean() for _ in range(5))


def serve(
    contenders: Callable[[Workload], Iterator[tuple[str, Callable[[], float]]]], variants: bool = False
) -> None:
    """The main function of an engine's script: time each contender on each workload, one JSON line each.

    A measurement that fails is reported as such. Workloads with a `base` run only with `variants`.
    """
    for work in selected(sys.argv[1:]):
        for who, measure in contenders(work) if variants or not work.base else ():
            record: dict[str, Any] = {"work": work.name, "who": who}
            try:
                record["seconds"] = measure()
            except Exception as error:
                traceback.print_exc()
                record["error"] = f"{type(error).__name__}: {error}"[:200]
            print(json.dumps(record), flush=True)
