"""The figures of engines.py from one card: printed as they come, saved, merged, and set as a table."""

import json
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from engine_experts import random_routing, step_bytes
from engine_work import FIRST_JOB, JOB, MODELS, START_UP, Record, Work

ENGINES = {"ours": "Ours", "vllm": "vLLM"}


def first_card() -> tuple[str, float]:
    """The GPU's name, and its free memory in GiB."""
    query = ["nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
    try:
        name, mib = subprocess.check_output(query, text=True).splitlines()[0].rsplit(",", 1)
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit("nvidia-smi finds no GPU. For a CPU, run benchmarks/cpu.py.") from None
    return name, float(mib) / 1024


def _describe(record: Record) -> str:
    name = f"{record['model']} {record['work']}"
    if "error" in record:
        return f"FAILED {name}, {record['who']}: {record['error']}"
    label = f"{name:26}{record['who']:7}"
    if "experts" in record:
        return f"{label}{record['experts']:10.1f} experts a layer"
    if "bytes_per_s" in record:
        return f"{label}{record['bytes_per_s'] / 1e9:10,.0f} GB/s"
    rate = f"{record['tokens_per_s']:10,.0f} tokens/s" if "tokens_per_s" in record else ""
    return f"{label}{rate:19}{1e3 * record['seconds']:12,.2f} ms"


@dataclass
class Results:
    """Where a figure has several records, the last one with a time counts."""

    card: str
    records: list[Record] = field(default_factory=list)

    def add(self, record: Record, file: Path | None) -> None:
        """Saves at once, so that a run that is cut short keeps what it has."""
        print(_describe(record), flush=True)
        self.records.append(record)
        self.save(file)

    def save(self, file: Path | None) -> None:
        if file:
            file.write_text(json.dumps({"card": self.card, "records": self.records}, indent=1) + "\n")

    def figure(self, model: str, work: str, who: str, key: str = "tokens_per_s") -> float | None:
        own = [r for r in self.records if (r["model"], r["work"], r["who"]) == (model, work, who)]
        return next((r[key] for r in reversed(own) if key in r), None)

    def compared(self, model: str, work: str, key: str = "tokens_per_s") -> list[float | None]:
        """Our figure, and that of the fastest way to run vLLM."""
        fastest = max(MODELS[model].peers, key=lambda peer: self.figure(model, work, peer) or 0)
        return [self.figure(model, work, who, key) for who in ("ours", fastest)]

    def ratio(self, model: str, work: str) -> float | None:
        return _over(*self.compared(model, work))

    def table(self) -> list[str]:
        versions = dict.fromkeys(r["versions"] for r in self.records if "versions" in r)
        rows = [row for model in MODELS for row in self._rows(model) if any(row[1:])]
        return [
            f"{self.card}: {'; '.join(versions)}.\n",
            f"| Workload | {' | '.join(ENGINES.values())} | Ratio |",
            "|---|---|---|---|",
            *map(_line, rows),
            *self._experts_table(),
        ]

    def _experts_table(self) -> list[str]:
        bandwidth = max((r["bytes_per_s"] for r in self.records if "bytes_per_s" in r), default=None)
        rows = [
            self._experts_row(name, work, bandwidth)
            for name, model in MODELS.items()
            for work in model.works
            if any(self.compared(name, work.name, "experts"))
        ]
        if not rows:
            return []
        heads = ["Workload", "Experts with random routing", "Ours read", "vLLM read"]
        heads += ["Our % of the memory limit", "vLLM's"]
        limit = (
            f"The card read {bandwidth / 1e9:,.0f} GB/s." if bandwidth else "The limit needs a run of ours."
        )
        return [f"\n{limit}\n", _line(heads), f"{'|---' * len(heads)}|", *map(_line, rows)]

    def _experts_row(self, model: str, work: Work, bandwidth: float | None) -> list[str]:
        """Each engine's limit is for the experts that it read."""
        experts, seconds = (self.compared(model, work.name, key) for key in ("experts", "seconds"))
        read = [
            step_bytes(model, work, count) if count and work.baseline_tokens else None for count in experts
        ]
        shares = [_over(rate, bandwidth) for rate in map(_over, read, seconds)]
        counts = _cells("{:.1f}", [random_routing(model, work), *experts])
        return [f"{model} {work.name}", *counts, *_cells("{:.0%}", shares)]

    def _rows(self, model: str) -> Iterable[list[str]]:
        def seconds(work: str) -> list[float | None]:
            return [self.figure(model, work, who, "seconds") for who in ENGINES]

        for work in MODELS[model].works:
            rates = _cells("{:,.0f} tokens/s", self.compared(model, work.name))
            yield [f"{model} {work.name}", *rates, *_cells("{:.2f}", [self.ratio(model, work.name)])]
        slowdowns = map(_over, seconds(FIRST_JOB), seconds(JOB.name))
        yield [f"{model} first job's time over the second's", *_cells("{:.2f}", slowdowns), ""]
        yield [f"{model} {START_UP}", *_cells("{:.1f} s", seconds(START_UP)), ""]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _over(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _cells(form: str, values: Iterable[float | None]) -> list[str]:
    return ["" if value is None else form.format(value) for value in values]


def failures(records: Sequence[Record]) -> list[str]:
    return [_describe(record) for record in records if "error" in record]


def merged(files: Sequence[Path], card: str | None = None) -> Results:
    """The saved runs as one. `card` is that of a run that will be added to them."""
    runs = [json.loads(file.read_text()) for file in files]
    for file, run in zip(files, runs, strict=True):
        if not all("model" in record for record in run["records"]):
            raise SystemExit(f"{file} is not from `engines.py --save`: its records name no model.")
    cards = {run["card"] for run in runs} | ({card} if card else set())
    if len(cards) != 1:
        raise SystemExit(f"One table needs figures from one card, got {' and '.join(sorted(cards))}.")
    return Results(cards.pop(), [record for run in runs for record in run["records"]])
