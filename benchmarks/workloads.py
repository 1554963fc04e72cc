"""The GPU workloads, all in bfloat16, and how one is timed and reported. Every engine runs the same."""

import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 32, 8, 128, 128256
PAGE_SIZE = 16


@dataclass(frozen=True)
class Model:
    """The shape of Llama 3.1 8B, or of Llama 3.2 1B."""

    name: str
    layers: int
    hidden: int
    mlp: int
    head_size: int

    @property
    def layer_weights(self) -> int:
        return self.layers * self.hidden * (3 * self.mlp + 2 * (HEADS + KV_HEADS) * self.head_size)

    @property
    def head_weights(self) -> int:
        return VOCABULARY * self.hidden


@dataclass(frozen=True)
class Work:
    """Its rate is `size` a second. It can be no faster than its bytes and its operations allow."""

    kind: str
    name: str
    size: float
    unit: str
    bytes: float = 0
    flops: float = 0
    lengths: Sequence[int] = ()  # Of each sequence.
    model: Any = None
    option: str = ""  # One of ours.py's OPTIONS. Such work is compared with our own `base`, and no peer.
    base: str = ""


def kv_bytes(lengths: Sequence[int], head_size: int = HEAD_SIZE) -> int:
    return sum(lengths) * KV_HEADS * head_size * 4


def _causal_flops(lengths: Sequence[int], head_size: int = HEAD_SIZE) -> int:
    return sum(2 * length**2 * HEADS * head_size for length in lengths)


def _decode(name: str, lengths: list[int]) -> Work:
    return Work("decode", f"decode {name}", kv_bytes(lengths) / 1e9, "GB/s", kv_bytes(lengths), 0, lengths)


def _prefill(name: str, lengths: list[int]) -> Work:
    flops = _causal_flops(lengths)
    return Work("prefill", f"prefill {name}", flops / 1e12, "TFLOP/s", 0, flops, lengths)


def _with(option: str, work: Work, base: Work | None = None, share: float = 1) -> Work:
    """`share` is how much of the work's bytes or operations the option leaves."""
    name, base_name = f"{work.name} {option}", (base or work).name
    left = {field: share * getattr(work, field) for field in ("size", "bytes", "flops")}
    return replace(work, name=name, option=option, base=base_name, **left)


def _step(model: Model, batch: int, mean_context: int) -> Work:
    lengths, weights = [mean_context] * batch, model.layer_weights + model.head_weights
    read = 2 * weights + model.layers * kv_bytes(lengths, model.head_size)
    name = f"{model.name} step {batch}x{mean_context}"
    return Work("step", name, batch, "tokens/s", read, 2 * batch * weights, lengths, model)


def _prompt(model: Model, length: int) -> Work:
    flops = 2 * length * model.layer_weights + model.layers * _causal_flops([length], model.head_size)
    return Work("prompt", f"{model.name} prompt {length}", length, "tokens/s", 0, flops, [length], model)


_LARGE, _SMALL = Model("8B", 32, 4096, 14336, 128), Model("1B", 16, 2048, 8192, 64)
_PROBE_BYTES, _PROBE_FLOPS = 2**32, 2 * 8192**3
_SHORT, _LONG, _BATCH = _decode("1x4k", [4096]), _decode("1x32k", [32768]), _decode("16x4k", [4096] * 16)
_PROMPT = _prefill("1x8k", [8192])
WORKLOADS = [
    Work("read", "limit read", _PROBE_BYTES / 1e9, "GB/s", bytes=_PROBE_BYTES),
    Work("matmul", "limit matmul", _PROBE_FLOPS / 1e12, "TFLOP/s", flops=_PROBE_FLOPS),
    _SHORT,
    _LONG,
    _BATCH,
    _decode("64x1k", [1024] * 64),
    _decode("256x512", [512] * 256),
    _decode("ragged", [32768] + [256 + 24 * i for i in range(63)]),
    _prefill("1x2k", [2048]),
    _prefill("8x1k", [1024] * 8),
    _PROMPT,
    _prefill("1x32k", [32768]),
    *(_with(option, work) for option in ("softcap", "ALiBi") for work in (_SHORT, _LONG, _BATCH, _PROMPT)),
    *(_with(option, _BATCH, share=1 / 2) for option in ("fp8 e4m3", "fp8 e5m2")),
    _with("fp8 e4m3", _PROMPT),
    _with("1k window", _LONG, _SHORT, share=1 / 32),
    _with("1k window", _PROMPT, share=1 - (7 / 8) ** 2),
    *(_step(_LARGE, *shape) for shape in [(1, 160), (16, 160), (64, 160), (16, 4096)]),
    _prompt(_LARGE, 2048),
    *(_step(_SMALL, *shape) for shape in [(1, 160), (64, 160)]),
    _prompt(_SMALL, 2048),
]
PREFILL_LAYERS = 4


def selected(patterns: Sequence[str]) -> list[Work]:
    """The probes, and the workloads whose name holds any of the patterns."""
    return [work for work in WORKLOADS if any(text in work.name for text in ["limit", *(patterns or [""])])]


def decode_layers(lengths: Sequence[int]) -> int:
    """Decode is timed as a chain of calls on separate caches, together far larger than the L2."""
    return int(np.clip(2e9 // kv_bytes(lengths), 8, 32))


def block_table(lengths: Sequence[int], page_size: int) -> tuple[np.ndarray, list[int]]:
    """Shuffled pages, padded with page 0; and each row's page count."""
    counts = [-(-length // page_size) for length in lengths]
    rows = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    return np.stack([np.pad(row, (0, max(counts) - len(row))) for row in rows]).astype(np.int32), counts


def seconds(launch: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median of five wall-clock means, each over about 40 ms of calls queued back to back."""

    def mean(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = launch()
        wait(result)
        return (time.perf_counter() - start) / count

    mean(3)
    count = max(2, int(0.04 / mean(3)))
    return statistics.median(mean(count) for _ in range(5))


def serve(
    contenders: Callable[[Work], Iterator[tuple[str, Callable[[], Any]]]], options: bool = False
) -> None:
    """An engine's main: time who it has for each workload, and print one JSON line for each.

    A measurement gives seconds, or seconds and a note. One that fails is reported as such.
    Work with an option is only for an engine that has `options`.
    """
    for work in selected(sys.argv[1:]):
        for who, measure in contenders(work) if options or not work.option else ():
            record: dict[str, Any] = {"work": work.name, "who": who}
            try:
                outcome = measure()
                record["seconds"], record["note"] = outcome if isinstance(outcome, tuple) else (outcome, "")
            except Exception as error:
                traceback.print_exc()
                record["error"] = f"{type(error).__name__}: {error}"[:200]
            print(json.dumps(record), flush=True)
