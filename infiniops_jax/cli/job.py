"""Runs a job's prompts on a model."""

import argparse
import warnings
from collections.abc import Generator, Set
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from infiniops_jax.cli.interrupts import Interrupts
from infiniops_jax.cli.plan import Plan, Slot
from infiniops_jax.cli.request_hash import without_neutral
from infiniops_jax.llama import LLM, Chat, PromptError, RequestHandle, Result, SamplingParams


class Job:
    """The prompts of one `generate` command, of whose answers those in `done` exist already.

    Making it checks the prompts that still need an answer, and starts no work.
    """

    def __init__(self, llm: LLM, plan: Plan, done: Set[Slot], flags: argparse.Namespace) -> None:
        self.llm, self.plan, self.done, self._flags = llm, plan, frozenset(done), flags
        # A sample's draws depend on its number, so those before a missing one run again and are dropped.
        counts = {slot.prompt_index: slot.sample + 1 for slot in plan.slots() if slot not in done}
        self._indices = list(counts)
        self._slots = [Slot(index, sample) for index, count in counts.items() for sample in range(count)]
        try:
            self._completed = llm.as_completed(
                [self._prompt(index) for index in counts],
                sampling_params=[self._params(index, count) for index, count in counts.items()],
            )
        except PromptError as error:
            raise plan.error(self._indices[error.index], error.reason) from None
        self._warn_of_unused_tools()

    def results(self, interrupts: Interrupts) -> Generator[tuple[Slot, Result], None, None]:
        """Each missing answer as it ends. Before it raises, it yields every one that there is."""
        unread = {position for position, slot in enumerate(self._slots) if slot not in self.done}
        try:
            with closing(self._completed):
                for position, result in interrupts.allowed_in(self._completed):
                    if position in unread:
                        unread.remove(position)
                        yield self._slots[position], result
                    if not unread:
                        break
        except (Exception, KeyboardInterrupt):
            for position, result in self._completed.finished(sorted(unread)).items():
                yield self._slots[position], result
            raise

    def submit(self, index: int) -> RequestHandle:
        """Runs one prompt alone, for one answer."""
        return self.llm.submit(self._prompt(index), sampling_params=self._params(index, 1))

    def defaults(self, index: int) -> dict[str, float]:
        """The options that the checkpoint turns on for a prompt."""
        return without_neutral(self.llm.sampling_defaults(self.plan.params[index]))

    def defaults_in_use(self) -> dict[str, float]:
        return {name: value for index in self._indices for name, value in self.defaults(index).items()}

    def prompt_token_ids(self, index: int) -> list[int]:
        if not isinstance(prompt := self._prompt(index), str | Chat):
            return prompt
        assert self.llm.tokenizer
        if isinstance(prompt, str):
            return self.llm.tokenizer.encode(prompt)
        return self.llm.tokenizer.apply_chat_template(prompt.messages, **prompt.variables)

    def limit_that_cut(self, index: int, result: Result) -> str:
        if len(result.token_ids) == (asked := self.plan.params[index].max_new_tokens):
            is_own = "max_new_tokens" in self.plan.entries[index].options
            return "the prompt's own `max_tokens`" if is_own else f"--max-new-tokens {asked}"
        if self.llm.kv_cache_tokens < self.llm.max_model_len:
            return f"the end of the KV cache of {self.llm.kv_cache_tokens:,} tokens (see --kv-cache-tokens)"
        if self._flags.max_model_len:
            return f"--max-model-len {self._flags.max_model_len}"
        return f"the end of the model's context of {self.llm.max_model_len:,} tokens"

    def _prompt(self, index: int) -> Any:
        """A text is one user message, if the model has a template."""
        prompt, tokenizer = self.plan.entries[index].prompt, self.llm.tokenizer
        is_message = isinstance(prompt, str) and not self._flags.no_chat_template
        if is_message and tokenizer and tokenizer.chat_template is not None:
            return Chat([{"role": "user", "content": prompt}], {})
        return prompt

    def _params(self, index: int, n: int) -> SamplingParams:
        """A prompt's own seed gives the same draws on any line. `--seed` is hashed with its index."""
        params, own = self.plan.params[index], self.plan.entries[index].options
        params = params if n == params.n else replace(params, n=n)
        return params if params.seed is None or "seed" in own else params.for_prompt(index)

    def _warn_of_unused_tools(self) -> None:
        pending = (self.plan.entries[index] for index in self._indices)
        chats = ((entry.place, entry.prompt) for entry in pending if isinstance(entry.prompt, Chat))
        for place, (messages, variables) in islice((c for c in chats if c[1].variables.get("tools")), 1):
            assert self.llm.tokenizer
            token_ids = partial(self.llm.tokenizer.apply_chat_template, messages, **variables)
            with suppress(ValueError):  # A template that needs tools does use them.
                if token_ids() == token_ids(tools=None):
                    warnings.warn(f"{place} has `tools`, which the chat template leaves out.", stacklevel=1)
