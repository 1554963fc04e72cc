"""Reads a batch job's prompts from text, JSON or a table."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from infiniops_jax.cli.entries import Entry, to_entry
from infiniops_jax.cli.json_input import looks_like_json, read_values
from infiniops_jax.cli.table_input import HEADER_LINES, looks_like_table, read_rows
from infiniops_jax.cli.text_input import read_text, split_lines

FORMATS = "text", "json", "jsonl", "ndjson", "csv", "tsv"
MAX_PROMPTS = 1_000_000


def read_prompts(source: str, format: str | None = None) -> list[Entry]:
    """`-` is stdin. With no `format`, the file's extension gives it, and anything else is text."""
    name, path = "stdin" if source == "-" else source, Path(source).expanduser()
    with nullcontext(sys.stdin.buffer) if source == "-" else path.open("rb") as file:
        chunks = read_text(file, name)
        records: Iterator[tuple[str, Any]]
        match format or path.suffix.lower().removeprefix("."):
            case "json" | "jsonl" | "ndjson":
                records = read_values(chunks, name)
            case "csv" | "tsv":
                records = read_rows(split_lines(chunks, name), name)
            case _:
                records = _read_lines(split_lines(chunks, name), name, is_certain=format is not None)
        entries = [to_entry(place, value) for place, value in islice(records, MAX_PROMPTS + 1)]
    if not entries:
        raise ValueError(f"{name} holds no prompts.")
    if len(entries) > MAX_PROMPTS:
        raise ValueError(f"{name} is past the limit of {MAX_PROMPTS:,} prompts. Split it into several jobs.")
    return entries


def _read_lines(lines: Iterator[str], name: str, is_certain: bool) -> Iterator[tuple[str, str]]:
    top = list(islice(lines, HEADER_LINES))
    if not is_certain and (format := _apparent_format(top)):
        raise ValueError(
            f"{name} looks like {format.upper()}, not like one prompt a line. "
            f"Pass --format {format} to read it so, or --format text if each line is a prompt."
        )
    for number, line in enumerate(chain(top, lines), 1):
        if line.strip():
            yield f"Line {number} of {name}", line


def _apparent_format(top: list[str]) -> str | None:
    if looks_like_json(next((line for line in top if line.strip() and not line.startswith("```")), "")):
        return "json"
    return "csv" if looks_like_table(top) else None
