"""Time the flash_attn provider against the same library called from PyTorch, and print a Markdown table."""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Both share the card.

import ours
import peers_torch
import torch
import workloads

_ROUNDS = 3
# So little work that the device waits for the host.
_TINY = workloads.decode_work("1x1", [1])


def _launched(step: Callable[[], Any]) -> float:
    return workloads.seconds(step, lambda _: torch.cuda.synchronize())


def _in_turn(*measures: Callable[[], float]) -> list[float]:
    """Each one's median seconds."""
    rounds = [[measure() for measure in measures] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    print(torch.cuda.get_device_name())
    print("| Workload | Under `jax.jit` | PyTorch | PyTorch, as a CUDA graph | Ratio to the faster |")
    print("|---|---|---|---|---|")
    works = workloads.selected(sys.argv[1:] or ["decode 16x4k", "prefill 1x8k"])
    plain = [work for work in works if work.heads == workloads.USUAL_HEADS and not work.base]
    for work in [*(work for work in plain if work.kind in ("decode", "prefill")), _TINY]:
        theirs = partial(getattr(peers_torch, work.kind), "flash-attn", work)
        own, *others = _in_turn(
            partial(getattr(ours, work.kind), work, "flash_attn"), partial(theirs, _launched), theirs
        )
        cells = [f"{1e6 * seconds:,.1f} µs" for seconds in (own, *others)]
        print(f"| {work.name} | {' | '.join(cells)} | {min(others) / own:.2f} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
