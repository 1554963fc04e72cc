"""Time attention's backward pass beside cuDNN and FlashAttention-2 on the GPU, and print Markdown tables.

All run in this process, on the same values. A peer that fails is reported, and leaves the exit status 0.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import backward_jax
import jax
from backward_work import CONTENDERS, OUR_CONTENDERS, PARTS, TORCH_CONTENDERS, Entry, Part, Prepared
from engine_results import first_card
from engine_work import Record, failure

_ROUNDS = 6
_GRADIENT_ERROR = 0.02  # Two correct kernels in bfloat16 differ by about 0.004.


def require_gradients(ours: Prepared, peer: Prepared, peer_name: str) -> float:
    """Returns the largest relative error of the three."""
    errors = list(map(backward_jax.relative_error, ours.gradients, peer.gradients))
    for name, error in zip(("dq", "dk", "dv"), errors, strict=True):
        if not error < _GRADIENT_ERROR:
            raise ValueError(
                f"Wrong {name}: {error:.3g} from {peer_name}'s, expected under {_GRADIENT_ERROR}."
            )
    return max(errors)


def seconds_in_turn(prepared: Mapping[str, Prepared]) -> dict[str, float]:
    """Each one's median. A GPU slows down as it warms, so the rounds go forwards and backwards."""
    times: dict[str, list[float]] = {column: [] for column in prepared}
    for turn in range(_ROUNDS):
        for column in reversed(times) if turn % 2 else times:
            times[column].append(prepared[column].mean_seconds())
    return {column: statistics.median(each) for column, each in times.items()}


def measure(name: str, row: Mapping[str, Entry]) -> Iterator[Record]:
    """A record for each column, and one for each failure."""
    layers = {case: backward_jax.random_layers(case) for case in {entry.case for entry in row.values()}}
    records = {column: {"work": name, "column": column, "who": entry.who} for column, entry in row.items()}
    prepared: dict[str, Prepared] = {}
    for column, (who, case) in row.items():
        try:
            engine = importlib.import_module("backward_torch") if who in TORCH_CONTENDERS else backward_jax
            prepared[column] = engine.prepare(who, case, layers[case])
        except Exception as error:
            yield records[column] | failure(name, error)
    peer = next((column for column in prepared if row[column].who not in OUR_CONTENDERS), None)
    for column, seconds in seconds_in_turn(prepared).items():
        who, case = row[column]
        record = records[column] | {"seconds": seconds / case.layers, "flops": case.flops}
        if peer and who in OUR_CONTENDERS:
            try:
                record["gradient_error"] = require_gradients(prepared[column], prepared[peer], peer)
            except Exception as error:
                yield records[column] | failure(name, error)
        yield record


def table(part: Part, records: Sequence[Record]) -> list[str]:
    """Leaves out the columns that would be empty."""
    rows = {}
    for name in part.rows:
        timed = {r["column"]: r for r in records if r["work"] == name and "seconds" in r}
        rates = {column: r["flops"] / r["seconds"] / 1e12 for column, r in timed.items()}
        cells = {
            column: f"{rates[column]:,.0f} ({1e6 * r['seconds']:,.0f} µs)" for column, r in timed.items()
        }
        for head, (column, rivals) in part.ratios.items():
            if column in rates and (best := max(rates.get(other, 0) for other in rivals)):
                cells[head] = f"{rates[column] / best:.2f}"
        rows[name] = cells
    known = *next(iter(part.rows.values())), *part.ratios
    heads = [head for head in known if any(head in cells for cells in rows.values())]
    lines = [
        ["Workload", *heads],
        *([name, *(cells.get(h, "") for h in heads)] for name, cells in rows.items()),
    ]
    first, *others = (f"| {' | '.join(line)} |" for line in lines)
    return [f"{part.title}, in TFLOP/s:\n", first, "|---" * (len(heads) + 1) + "|", *others]


def with_only(contenders: Sequence[str], part: Part) -> Part:
    rows = {
        name: {column: entry for column, entry in row.items() if entry.who in contenders}
        for name, row in part.rows.items()
    }
    return part._replace(rows=rows)


def _describe(record: Record) -> str:
    if "error" in record:
        return f"FAILED {record['part']} {record['work']}, {record['column']}: {record['error']}"
    return f"{record['part']:10}{record['work']:40}{record['column']:15}{1e6 * record['seconds']:10,.1f} µs"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the records as JSON")
    flags = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
    card, records = first_card()[0], list[Record]()
    parts = {name: with_only(flags.contenders, PARTS[name]) for name in flags.parts}
    entries = [entry for part in parts.values() for row in part.rows.values() for entry in row.values()]
    versions = [f"jax {jax.__version__}"]
    if any(entry.who in TORCH_CONTENDERS for entry in entries):
        with suppress(Exception):  # Each of its entries then fails in the same way, and is reported.
            versions.append(f"torch {importlib.import_module('torch').__version__}")
    backward_jax.compile_side_by_side(entries)

    lines = [f"\n{card}: {', '.join(versions)}."]
    for part_name, part in parts.items():
        for name, row in part.rows.items():
            for record in measure(name, row):
                records.append({"part": part_name} | record)
                print(_describe(records[-1]), flush=True)
            if flags.save:
                flags.save.write_text(json.dumps({"card": card, "records": records}, indent=1) + "\n")
        lines += ["", *table(part, [record for record in records if record["part"] == part_name])]
    if errors := [record["gradient_error"] for record in records if "gradient_error" in record]:
        lines += ["", f"In {len(errors)} entries, our gradients were within {max(errors):.4f} of a peer's."]
    failed = [record for record in records if "error" in record]
    print(*lines, *map(_describe, failed), sep="\n")
    return 1 if any(record["who"] in OUR_CONTENDERS for record in failed) else 0


if __name__ == "__main__":
    sys.exit(main())
