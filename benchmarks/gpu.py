"""Time infiniops_jax's kernels and each installed peer's on the GPU, and print a Markdown table."""

import argparse
import importlib.util
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workloads import Workload, selected

Record = dict[str, Any]


def run_engine(script: str, patterns: Sequence[str]) -> list[Record]:
    """In a process of its own, so that it has the whole card."""
    command, records = [sys.executable, str(Path(__file__).with_name(script)), *patterns], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr)
            if line.startswith("{"):
                records.append(json.loads(line))
    if process.returncode:
        records.append({"work": "the rest", "who": script, "error": f"exit status {process.returncode}"})
    return records


def _timed(works: Sequence[Workload], records: Sequence[Record]) -> list[tuple[Workload, Record]]:
    return [(work, r) for work in works for r in records if r["work"] == work.name and "seconds" in r]


def limits(works: Sequence[Workload], records: Sequence[Record]) -> tuple[float, float]:
    """Bytes and operations a second: the best rates that any probe or kernel reached."""
    timed = _timed(works, records)
    bandwidth = max((work.bytes / r["seconds"] for work, r in timed), default=0)
    peak = max((work.flops / r["seconds"] for work, r in timed), default=0)
    return bandwidth or float("nan"), peak or float("nan")


def table(works: Sequence[Workload], records: Sequence[Record]) -> list[str]:
    if not (timed := _timed(works, records)):
        return []
    bandwidth, peak = limits(works, records)
    lines = [
        f"Roofline: {bandwidth / 1e9:,.0f} GB/s read, {peak / 1e12:,.0f} TFLOP/s.\n",
        "| Workload | Ours | Ratio to the fastest peer | % of roofline | Peers |",
        "|---|---|---|---|---|",
    ]
    for work in works:
        seconds = {r["who"]: r["seconds"] for other, r in timed if other is work}
        if (ours := seconds.pop("ours", None)) is None or work.base:
            continue
        ratio = f"{min(seconds.values()) / ours:.2f}" if seconds else "no peer"
        fraction = work.least_seconds(bandwidth, peak) / ours
        peers = ", ".join(
            f"{who} {work.size / seconds[who]:,.0f}" for who in sorted(seconds, key=seconds.__getitem__)
        )
        lines.append(
            f"| {work.name} | {work.size / ours:,.0f} {work.unit} | {ratio} | {fraction:.0%} | {peers} |"
        )
    return lines


def options_table(works: Sequence[Workload], records: Sequence[Record]) -> list[str]:
    ours = {r["work"]: r["seconds"] for r in records if r["who"] == "ours" and "seconds" in r}
    rows = [
        f"| {work.name} | {1e6 * ours[work.name]:,.1f} µs | {work.base}: {1e6 * ours[work.base]:,.1f} µs "
        f"| {ours[work.base] / ours[work.name]:.2f} |"
        for work in works
        if work.name in ours and work.base in ours
    ]
    return (
        ["", "| Workload | Time | Our plain call | Speed ratio |", "|---|---|---|---|", *rows] if rows else []
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="parts of workloads' names, such as decode or many-row")
    parser.add_argument("--no-peers", action="store_true", help="time only infiniops_jax")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the records as JSON, for plot.py")
    flags = parser.parse_args()
    peers = ["peers_jax.py", *(["peers_torch.py"] if importlib.util.find_spec("torch") else [])]
    scripts = ["ours.py", *([] if flags.no_peers else peers)]

    try:
        card = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    except (OSError, subprocess.CalledProcessError):
        parser.exit(1, "nvidia-smi finds no GPU. For a CPU, run benchmarks/cpu.py.\n")
    records = [record for script in scripts for record in run_engine(script, flags.patterns)]
    failures = [f"FAILED {r['work']}, {r['who']}: {r['error']}" for r in records if "error" in r]
    works, card = selected(flags.patterns), card.splitlines()[0]
    print(card, *table(works, records), *options_table(works, records), *failures, sep="\n")
    if flags.save:
        flags.save.write_text(json.dumps({"card": card, "records": records}, indent=1) + "\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
