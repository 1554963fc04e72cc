"""How results look on stdout, and what stderr says about those that were cut or failed."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from infiniops_jax.cli import terminal
from infiniops_jax.cli.job import Job
from infiniops_jax.cli.logprob_tables import logprob_tables
from infiniops_jax.cli.plan import Plan, Slot
from infiniops_jax.llama import Result

_PLACES_NAMED = 5
_FIELDS = "token_ids", "text", "logprobs", "finish_reason", "error"


def as_record(job: Job, slot: Slot, result: Result) -> dict[str, Any]:
    index, sample = slot
    record: dict[str, Any] = {"index": index}
    if job.plan.params[index].n > 1:
        record["sample"] = sample
    if (own_id := job.plan.entries[index].id) is not None:
        record["id"] = own_id
    record |= {name: getattr(result, name) for name in _FIELDS}
    if result.top_logprobs is not None:
        record["top_logprobs"] = _as_pairs(result.top_logprobs)
    if result.prompt_logprobs is not None:
        record["prompt_token_ids"] = job.prompt_token_ids(index)
        record["prompt_logprobs"] = list(map(_finite, result.prompt_logprobs))
    if result.prompt_top_logprobs is not None:
        record["prompt_top_logprobs"] = _as_pairs(result.prompt_top_logprobs)
    return record


def _as_pairs(positions: Sequence[Mapping[int, float] | None]) -> list[Any]:
    """A JSON object would turn the ids into text, and many parsers would lose their order."""
    return [None if top is None else [[token, _finite(top[token])] for token in top] for top in positions]


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is not None and math.isfinite(logprob) else None


def heading(plan: Plan, slot: Slot) -> str:
    """What tells several plain answers apart on a terminal. A pipe gets none."""
    if plan.answer_count == 1 or not sys.stdout.isatty():
        return ""
    prompt = plan.entries[slot.prompt_index].prompt
    start = f": {_shortened(prompt)}" if isinstance(prompt, str) else ""
    gap = "\n" if any(slot) else ""
    return f"{gap}==> {plan.place(slot)}{start} <==\n"


def footer(job: Job, slot: Slot, result: Result) -> str:
    """What a terminal shows below a plain answer. A pipe gets none."""
    if not (job.llm.tokenizer and sys.stdout.isatty()):
        return ""
    prompt = job.prompt_token_ids(slot.prompt_index) if result.prompt_logprobs else []
    return logprob_tables(result, prompt, job.llm.tokenizer)


def acceptance(drafted: int, accepted: int) -> str:
    if not drafted:
        return "No tokens were drafted"
    return f"Accepted {accepted:,} of {drafted:,} draft tokens ({accepted / drafted:.0%})"


def _shortened(text: str) -> str:
    line = " ".join(text[:200].split())
    return line if len(line) <= 50 else f"{line[:47]}..."


class OrderedPrinter:
    """A printer that keeps input order: it prints each result as soon as those before it have been."""

    def __init__(self, job: Job, as_json: bool) -> None:
        self._job, self._as_json = job, as_json
        self._is_plain_pipe = not as_json and not sys.stdout.isatty()
        self._waiting: dict[Slot, Result] = {}
        self._slots = job.plan.slots()
        self._next = next(self._slots, None)

    def add(self, slot: Slot, result: Result) -> None:
        self._waiting[slot] = result
        while self._next in self._waiting:
            self._print_next()

    def print_the_rest(self) -> None:
        """Those that wait for a prompt that will not end."""
        while self._waiting:
            self._print_next()

    def _print_next(self) -> None:
        job, slot, self._next = self._job, self._next, next(self._slots, None)
        assert slot
        if (result := self._waiting.pop(slot, None)) is None:
            if self._is_plain_pipe:
                terminal.write("\n")  # Later answers stay on their own lines.
        elif self._as_json:
            terminal.write(f"{json.dumps(as_record(job, slot, result), allow_nan=False)}\n")
        else:
            terminal.write(f"{heading(job.plan, slot)}{result.text}\n{footer(job, slot, result)}")


class Summary:
    """The counts, warnings and errors that stderr gets at the end of a job."""

    def __init__(self, job: Job, is_plain: bool, speculates: bool) -> None:
        self._job, self._total = job, job.plan.answer_count
        self._speculates, self._drafted, self._accepted = speculates, 0, 0
        self._is_plain_pipe = is_plain and not sys.stdout.isatty()
        self._cut: dict[str, list[Slot]] = defaultdict(list)
        self._several_lines: list[Slot] = []
        self._has_unseen_logprobs = False
        self.errors: dict[Slot, str] = {}

    def add(self, slot: Slot, result: Result) -> None:
        self._drafted += result.draft_tokens
        self._accepted += result.accepted_tokens
        if result.finish_reason == "error":
            self.errors[slot] = str(result.error)
        elif result.finish_reason == "length" and result.token_ids:  # With none, it was only scored.
            self._cut[self._job.limit_that_cut(slot.prompt_index, result)].append(slot)
        if self._is_plain_pipe:
            self._has_unseen_logprobs |= bool(result.top_logprobs or result.prompt_logprobs)
            if self._total > 1 and "\n" in (result.text or ""):
                self._several_lines.append(slot)

    def say(self) -> None:
        if self._speculates:
            terminal.log(acceptance(self._drafted, self._accepted))
        for limit, slots in self._cut.items():
            terminal.say(f"warning: {self._answers(slots)} cut at {limit}{self._places(slots)}.")
        if slots := self._several_lines:
            terminal.say(
                f"warning: {self._answers(slots)} written on several lines{self._places(slots)}. "
                "Use --json to tell the answers apart."
            )
        if self._has_unseen_logprobs:
            terminal.say("warning: a pipe or a file gets only the text. Use --json for log-probabilities.")
        for slot in sorted(self.errors)[:_PLACES_NAMED]:
            terminal.say(f"error: {self._job.plan.place(slot)}: {self.errors[slot].removesuffix('.')}.")
        if self.errors and self._total > 1:
            what = "prompts" if self._total == len(self._job.plan.entries) else "answers"
            terminal.say(f"error: {len(self.errors):,} of {self._total:,} {what} failed.")

    def _answers(self, slots: list[Slot]) -> str:
        if self._total == 1:
            return "the answer was"
        return f"{len(slots):,} of {self._total:,} answers {'was' if len(slots) == 1 else 'were'}"

    def _places(self, slots: list[Slot]) -> str:
        if len(slots) == self._total:
            return ""
        places = map(self._job.plan.place, sorted(slots)[:_PLACES_NAMED])
        return f": {', '.join(places)}{' and more' if len(slots) > _PLACES_NAMED else ''}"
