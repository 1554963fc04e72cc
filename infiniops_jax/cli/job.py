"""Runs a job's prompts on a model."""

import argparse
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any

from infiniops_jax.cli.entries import Entry
from infiniops_jax.cli.interrupts import Interrupts
from infiniops_jax.llama import LLM, Chat, PromptError, RequestHandle, Result, SamplingParams


def sampling_flags(flags: argparse.Namespace) -> dict[str, Any]:
    names = "max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop"
    return {name: getattr(flags, name) for name in names}


class Job:
    """The prompts of one `generate` command, of which those at `indices` are still to be answered.

    Making it checks those prompts, and starts no work.
    """

    def __init__(
        self, llm: LLM, entries: Sequence[Entry], indices: Sequence[int], flags: argparse.Namespace
    ) -> None:
        self.entries, self.indices, self._llm, self._flags = entries, indices, llm, flags
        self._flag_options = sampling_flags(flags)
        self._flag_params = SamplingParams(**self._flag_options)
        try:
            self._completed = llm.as_completed(
                [self._prompt(index) for index in indices],
                sampling_params=[self._params(index) for index in indices],
            )
        except PromptError as error:
            raise ValueError(f"{entries[indices[error.index]].place}: {error.reason}.") from None
        self._warn_of_unused_tools()

    def results(self, interrupts: Interrupts) -> Generator[tuple[int, Result], None, None]:
        """Each result as its prompt ends. Before it raises, it yields every result that there is."""
        unread = set(range(len(self.indices)))
        try:
            with closing(self._completed):
                for position, result in interrupts.allowed_in(self._completed):
                    unread.remove(position)
                    yield self.indices[position], result
        except (Exception, KeyboardInterrupt):
            for position, result in self._completed.finished(sorted(unread)).items():
                yield self.indices[position], result
            raise

    def submit(self, index: int) -> RequestHandle:
        """Runs one prompt alone."""
        return self._llm.submit(self._prompt(index), sampling_params=self._params(index))

    def limit_that_cut(self, index: int, result: Result) -> str:
        if len(result.token_ids) == (asked := self._params(index).max_new_tokens):
            is_own = "max_new_tokens" in self.entries[index].options
            return "the prompt's own `max_tokens`" if is_own else f"--max-new-tokens {asked}"
        if self._llm.kv_cache_tokens < self._llm.max_model_len:
            return f"the end of the KV cache of {self._llm.kv_cache_tokens:,} tokens (see --kv-cache-tokens)"
        if self._flags.max_model_len:
            return f"--max-model-len {self._flags.max_model_len}"
        return f"the end of the model's context of {self._llm.max_model_len:,} tokens"

    def _prompt(self, index: int) -> Any:
        """A text is one user message, if the model has a template."""
        prompt, tokenizer = self.entries[index].prompt, self._llm.tokenizer
        is_message = isinstance(prompt, str) and not self._flags.no_chat_template
        if is_message and tokenizer and tokenizer.chat_template is not None:
            return Chat([{"role": "user", "content": prompt}], {})
        return prompt

    def _params(self, index: int) -> SamplingParams:
        """A prompt's own seed gives the same draws on any line. `--seed` is hashed with its index."""
        own = self.entries[index].options
        params = SamplingParams(**{**self._flag_options, **own}) if own else self._flag_params
        return params if params.seed is None or "seed" in own else params.for_prompt(index)

    def _warn_of_unused_tools(self) -> None:
        pending = (self.entries[index] for index in self.indices)
        chats = ((entry.place, entry.prompt) for entry in pending if isinstance(entry.prompt, Chat))
        for place, (messages, variables) in islice((c for c in chats if c[1].variables.get("tools")), 1):
            assert self._llm.tokenizer
            token_ids = partial(self._llm.tokenizer.apply_chat_template, messages, **variables)
            with suppress(ValueError):  # A template that needs tools does use them.
                if token_ids() == token_ids(tools=None):
                    warnings.warn(f"{place} has `tools`, which the chat template leaves out.", stacklevel=1)
