"""Time `grouped_mm` beside PyTorch's and `jax.lax.ragged_dot` on the GPU, and print a Markdown table.

All run in this process, on the same values. `ragged_dot` goes last, so its failures lose no other figure.
"""

import argparse
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import numpy as np
import torch
from engine_results import first_card
from engine_work import Record, failure
from expert_work import GROUPED, Grouped
from jax_timing import one_result
from peers_torch import ints, normal, replayed
from workloads import seconds

import infiniops_jax as ops

OURS, OURS_TRANSPOSED, RAGGED_DOT = "ours", "ours, trans_b", "ragged_dot"
TORCH, TORCH_TRANSPOSED = "torch", "torch, transposed"
PEERS = TORCH, TORCH_TRANSPOSED, RAGGED_DOT
_TRANSPOSED = OURS_TRANSPOSED, TORCH_TRANSPOSED  # Their weights are stored as [groups, n, k].
_JAX_PRODUCTS: dict[str, Callable[..., jax.Array]] = {
    OURS: lambda a, b, offs: ops.grouped_mm(a, b, offs=offs, implementation="cuda"),
    OURS_TRANSPOSED: lambda a, b, offs: ops.grouped_mm(a, b, offs=offs, trans_b=True, implementation="cuda"),
    RAGGED_DOT: jax.lax.ragged_dot,
}
_ROW_ERROR = 0.01  # Rounding to bfloat16 gives about 0.002.


def call_count(case: Grouped) -> int:
    """Calls in a launch, each on weights of its own: 1 ms of a fast GPU's work, which hides the host's.

    There are at least five, since XLA replays no fewer as a CUDA graph.
    """
    least_seconds = max(2 * case.groups * case.k * case.n / 4e12, case.flops / 7e14)
    return int(np.clip(np.ceil(1e-3 / least_seconds), 5, 16))


@functools.cache
def _compiled(who: str, case: Grouped) -> Any:
    """(layers, groups) gives the first layer's product. `case` has no spread, which is data."""

    def launch(layers: Any, groups: jax.Array) -> tuple[jax.Array, Any]:
        first, *others = (_JAX_PRODUCTS[who](a, b, groups) for a, b in layers)
        return first, one_result(others)

    shapes = (
        (case.rows, case.k),
        (case.groups, *((case.n, case.k) if who in _TRANSPOSED else (case.k, case.n))),
    )
    layers = [[jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]] * call_count(case)
    return jax.jit(launch).lower(layers, jax.ShapeDtypeStruct([case.groups], "int32")).compile()


def _compile_side_by_side(names: Sequence[str], cases: Sequence[Grouped]) -> None:
    """A failure comes again, and is reported, when its case is timed."""

    def attempt(job: tuple[str, Grouped]) -> None:
        with suppress(Exception):
            _compiled(*job)

    jobs = {(who, case._replace(spread="")) for who in names if who in _JAX_PRODUCTS for case in cases}
    with ThreadPoolExecutor() as pool:
        pool.map(attempt, jobs)


def require_product(result: Any, a: Any, b: Any, sizes: np.ndarray) -> None:
    """Compares each row with a plain product in float32."""
    pairs = zip(a.split(sizes.tolist()), b, strict=True)
    expected = torch.cat([rows.float() @ matrix.float() for rows, matrix in pairs])
    error = ((result - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    if not error < _ROW_ERROR:
        raise ValueError(
            f"Wrong result: a row's relative error is {error:.3g}, and must be under {_ROW_ERROR}."
        )


def _measure(who: str, case: Grouped) -> Record:
    torch.manual_seed(0)
    shape = (case.n, case.k) if who in _TRANSPOSED else (case.k, case.n)
    stored = [(normal(case.rows, case.k), normal(case.groups, *shape)) for _ in range(call_count(case))]
    layers = [(a, b.mT if who in _TRANSPOSED else b) for a, b in stored]
    if who not in _JAX_PRODUCTS:
        product = partial(torch.nn.functional.grouped_mm, offs=ints(case.sizes.cumsum()))
        require_product(product(*layers[0]), *layers[0], case.sizes)
        return {"seconds": replayed(lambda: [product(*layer) for layer in layers]) / len(layers)}
    groups = jax.device_put(np.int32(case.sizes if who == RAGGED_DOT else case.sizes.cumsum()))
    torch.cuda.synchronize()
    compiled = _compiled(who, case._replace(spread=""))
    launch = partial(compiled, [[jax.dlpack.from_dlpack(x) for x in layer] for layer in stored], groups)
    require_product(torch.from_dlpack(jax.block_until_ready(launch())[0]), *layers[0], case.sizes)
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return {"seconds": seconds(launch, jax.block_until_ready) / len(layers), "scratch_bytes": scratch}


def _records(names: Sequence[str], cases: Sequence[Grouped]) -> Iterator[Record]:
    """Large products slow down as the GPU warms, so several contenders run in order and then in reverse."""
    _compile_side_by_side(names, cases)
    for case in cases:
        runs: dict[str, list[Record]] = {who: [] for who in names}
        for who in [*names, *reversed(names)] if len(names) > 1 else names:
            try:
                runs[who].append(_measure(who, case))
            except Exception as error:
                yield {"who": who} | failure(case.name, error)
        for who, own in runs.items():
            if own:
                yield own[0] | {"work": case.name, "who": who, "seconds": fmean(r["seconds"] for r in own)}


def table(cases: Sequence[Grouped], records: Sequence[Record]) -> list[str]:
    """The first ratio is to the fastest peer on [groups, k, n], and the second to the fastest of all."""
    names = OURS, OURS_TRANSPOSED, *PEERS
    heads = ["Workload", *(f"{who}, µs" for who in names), "Ratio, same layout", "Ratio", "Ratio, trans_b"]
    lines = [f"| {' | '.join(heads)} | Our best rate |", "|---" * (len(heads) + 1) + "|"]
    for case in cases:
        times = {r["who"]: r["seconds"] for r in records if r["work"] == case.name and "seconds" in r}
        cells = [f"{1e6 * times[who]:,.1f}" if who in times else "" for who in names]
        for ours, peers in (OURS, (TORCH, RAGGED_DOT)), (OURS, PEERS), (OURS_TRANSPOSED, PEERS):
            fastest = min((times[who] for who in peers if who in times), default=0)
            cells.append(f"{fastest / times[ours]:.2f}" if fastest and ours in times else "")
        best = min((times[who] for who in names[:2] if who in times), default=0)
        rate = f"{case.bytes / best / 1e9:,.0f} GB/s, {case.flops / best / 1e12:,.0f} TFLOP/s" if best else ""
        lines.append(f"| {case.name} | {' | '.join(cells)} | {rate} |")
    return lines


def _describe(record: Record) -> str:
    if "error" in record:
        return f"FAILED {record['work']}, {record['who']}: {record['error']}"
    return f"{record['work']:60}{record['who']:18}{1e6 * record['seconds']:10,.1f} µs"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="parts of workloads' names, such as Mixtral or skewed")
    parser.add_argument("--no-ragged-dot", action="store_true", help="leave out the peer that takes longest")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the records as JSON")
    flags = parser.parse_args()
    if not (cases := [case for case in GROUPED if any(text in case.name for text in flags.patterns or [""])]):
        parser.error(f"no workload's name has any of {flags.patterns}. One is {GROUPED[0].name!r}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch holds the operands.
    card, records = first_card()[0], []
    rounds = [[OURS, OURS_TRANSPOSED, TORCH, TORCH_TRANSPOSED], [RAGGED_DOT]]
    for names in rounds[: 1 if flags.no_ragged_dot else None]:
        for record in _records(names, cases):
            print(_describe(record), flush=True)
            records.append(record)
            if flags.save:
                flags.save.write_text(json.dumps({"card": card, "records": records}, indent=1) + "\n")
        title = f"\n{card}: jax {jax.__version__}, torch {torch.__version__}.\n"
        print(title, *table(cases, records), "", sep="\n", flush=True)
    if scratch := [r["scratch_bytes"] for r in records if r["who"] == RAGGED_DOT and "seconds" in r]:
        print(f"A launch of ragged_dot took up to {max(scratch) / 1e9:.1f} GB of scratch memory.")
    failed = [record for record in records if "error" in record]
    print(*map(_describe, failed), sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
