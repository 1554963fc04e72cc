"""What a job asks for: each prompt with its options, checked as far as that needs no model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from infiniops_jax.cli.entries import Entry
from infiniops_jax.cli.entry_options import GRAMMARS
from infiniops_jax.cli.sampling_flags import flag_of
from infiniops_jax.llama import SamplingParams

MAX_ANSWERS = 1_000_000


class Slot(NamedTuple):
    """Which answer of a job: one of the `n` to one prompt."""

    prompt_index: int
    sample: int


def checked_flags(options: Mapping[str, Any]) -> SamplingParams:
    try:
        return SamplingParams(**options)
    except ValueError as error:
        raise ValueError(re.sub(r"`(\w+)`", lambda name: flag_of(name[1]), str(error))) from None


class Plan:
    """A job's entries. `params` has each one's own options, and the flags' where it sets none."""

    def __init__(self, entries: Sequence[Entry], flag_options: Mapping[str, Any]) -> None:
        self.entries, self._flag_options = entries, flag_options
        self.params: list[SamplingParams] = []
        self.answer_count = 0
        shared = checked_flags(flag_options)
        for index, entry in enumerate(entries):
            try:
                self._add(SamplingParams(**self.options(index)) if entry.options else shared)
            except ValueError as error:
                raise self.error(index, str(error)) from None

    def options(self, index: int) -> dict[str, Any]:
        """An entry's grammar replaces that of the flags, even if it is of the other kind."""
        own = self.entries[index].options
        replaced = dict.fromkeys(GRAMMARS) if any(name in own for name in GRAMMARS) else {}
        merged = {**self._flag_options, **replaced, **own}
        return {name: value for name, value in merged.items() if value is not None}

    def slots(self) -> Iterator[Slot]:
        return (Slot(index, sample) for index, each in enumerate(self.params) for sample in range(each.n))

    def place(self, slot: Slot) -> str:
        sample = f" (sample {slot.sample})" if self.params[slot.prompt_index].n > 1 else ""
        return self.entries[slot.prompt_index].place + sample

    def error(self, index: int, reason: str) -> ValueError:
        """It names the entry's line, and each option by the key or the flag that set it."""
        entry = self.entries[index]

        def as_given(match: re.Match[str]) -> str:
            if (name := match[1]) in entry.options:
                return f"`{entry.keys.get(name, name)}`"
            return flag_of(name) if name in self._flag_options else match[0]

        reason = re.sub(r"`(\w+)`", as_given, reason.removesuffix("."))
        return ValueError(f"{entry.place}: {reason}.")

    def _add(self, params: SamplingParams) -> None:
        if params.max_new_tokens == 0 and not params.prompt_logprobs:
            raise ValueError("`max_new_tokens` must be 1 or more, got 0. It may be 0 with `prompt_logprobs`")
        self.answer_count += params.n
        if self.answer_count > MAX_ANSWERS:
            raise ValueError(f"with `n`, the job goes past the limit of {MAX_ANSWERS:,} answers. Split it")
        self.params.append(params)
