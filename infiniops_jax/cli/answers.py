"""How results look on stdout, and what stderr says about those that were cut or failed."""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from infiniops_jax.cli import terminal
from infiniops_jax.cli.entries import Entry
from infiniops_jax.cli.job import Job
from infiniops_jax.llama import Result

_PLACES_NAMED = 5
_FIELDS = "token_ids", "text", "logprobs", "finish_reason", "error"


def as_record(index: int, entry: Entry, result: Result) -> dict[str, Any]:
    own_id = {} if entry.id is None else {"id": entry.id}
    return {"index": index, **own_id, **{name: getattr(result, name) for name in _FIELDS}}


def heading(entries: Sequence[Entry], index: int) -> str:
    """What tells several plain answers apart on a terminal. A pipe gets none."""
    if len(entries) == 1 or not sys.stdout.isatty():
        return ""
    entry = entries[index]
    start = f": {_shortened(entry.prompt)}" if isinstance(entry.prompt, str) else ""
    gap = "\n" if index else ""
    return f"{gap}==> {entry.place}{start} <==\n"


def _shortened(text: str) -> str:
    line = " ".join(text[:200].split())
    return line if len(line) <= 50 else f"{line[:47]}..."


class OrderedPrinter:
    """A printer that keeps input order: it prints each result as soon as those before it have been."""

    def __init__(self, entries: Sequence[Entry], as_json: bool) -> None:
        self._entries, self._as_json = entries, as_json
        self._is_plain_pipe = not as_json and not sys.stdout.isatty()
        self._waiting: dict[int, Result] = {}
        self._next_index = 0

    def add(self, index: int, result: Result) -> None:
        self._waiting[index] = result
        while self._next_index in self._waiting:
            self._print_next()

    def print_the_rest(self) -> None:
        """Those that wait for a prompt that will not end."""
        while self._waiting:
            self._print_next()

    def _print_next(self) -> None:
        index, self._next_index = self._next_index, self._next_index + 1
        entry, result = self._entries[index], self._waiting.pop(index, None)
        if result is None:
            if self._is_plain_pipe:
                terminal.write("\n")  # Later answers stay on their prompts' lines.
        elif self._as_json:
            terminal.write(f"{json.dumps(as_record(index, entry, result), allow_nan=False)}\n")
        else:
            terminal.write(f"{heading(self._entries, index)}{result.text}\n")


class Summary:
    """The warnings and errors that stderr gets at the end of a job."""

    def __init__(self, job: Job, is_plain: bool) -> None:
        self._job, self._total = job, len(job.entries)
        self._needs_single_lines = is_plain and self._total > 1 and not sys.stdout.isatty()
        self._cut: dict[str, list[int]] = defaultdict(list)
        self._several_lines: list[int] = []
        self.errors: dict[int, str] = {}

    def add(self, index: int, result: Result) -> None:
        if result.finish_reason == "error":
            self.errors[index] = str(result.error)
        elif result.finish_reason == "length":
            self._cut[self._job.limit_that_cut(index, result)].append(index)
        if self._needs_single_lines and "\n" in (result.text or ""):
            self._several_lines.append(index)

    def say(self) -> None:
        for limit, indices in self._cut.items():
            terminal.say(f"warning: {self._answers(indices)} cut at {limit}{self._places(indices)}.")
        if indices := self._several_lines:
            terminal.say(
                f"warning: {self._answers(indices)} written on several lines{self._places(indices)}. "
                "Use --json to tell the answers apart."
            )
        for index in sorted(self.errors)[:_PLACES_NAMED]:
            terminal.say(f"error: {self._job.entries[index].place}: {self.errors[index].removesuffix('.')}.")
        if self.errors and self._total > 1:
            terminal.say(f"error: {len(self.errors):,} of {self._total:,} prompts failed.")

    def _answers(self, indices: list[int]) -> str:
        if self._total == 1:
            return "the answer was"
        return f"{len(indices):,} of {self._total:,} answers {'was' if len(indices) == 1 else 'were'}"

    def _places(self, indices: list[int]) -> str:
        if len(indices) == self._total:
            return ""
        places = [self._job.entries[index].place for index in sorted(indices)[:_PLACES_NAMED]]
        return f": {', '.join(places)}{' and more' if len(indices) > _PLACES_NAMED else ''}"
