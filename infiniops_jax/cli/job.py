"""Runs a job's prompts on a model. `generate` makes its private calls of `LLM` here alone."""

import warnings
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any

from infiniops_jax.cli.entries import Entry
from infiniops_jax.cli.interrupts import Interrupts
from infiniops_jax.llama import LLM, Result
from infiniops_jax.llama.options import Options
from infiniops_jax.llama.prompts import Chat


class Job:
    """Checks every prompt, and starts no work."""

    def __init__(
        self, llm: LLM, entries: Sequence[Entry], flag_options: Mapping[str, Any], no_chat_template: bool
    ) -> None:
        self.entries, self._llm = entries, llm
        prompts = [entry.prompt if no_chat_template else self._as_chat(entry.prompt) for entry in entries]
        self._options = _options_of_each(entries, flag_options)
        # Even those that a rerun skips, since a prompt's index is a part of its seed.
        self._completions = llm._prepare(prompts, self._options, name=lambda index: entries[index].place)
        self._warn_of_unused_tools()

    def results(
        self, indices: Sequence[int], interrupts: Interrupts
    ) -> Generator[tuple[int, Result], None, None]:
        """Each one as it ends. Before it raises, it yields every result that there is."""
        missing = dict.fromkeys(indices)
        try:
            with closing(self._llm._as_completed([self._completions[index] for index in indices])) as ended:
                for position, result in interrupts.allowed_in(ended):
                    del missing[indices[position]]
                    yield indices[position], result
        except (Exception, KeyboardInterrupt):
            yield from ((index, self.result(index)) for index in missing if self._completions[index].finished)
            raise

    def pieces(self, index: int) -> Generator[str, None, None]:
        """The text that each step adds, which may be none."""
        return self._llm._pieces(self._completions[index])

    def tokens_so_far(self, index: int) -> int:
        return len(self._completions[index].request.logprobs)

    def result(self, index: int) -> Result:
        return self._completions[index].result()

    def limit_that_cut(self, index: int, result: Result) -> str:
        if len(result.token_ids) == (asked := self._options[index].max_new_tokens):
            is_own = "max_new_tokens" in self.entries[index].options
            return "the prompt's own `max_tokens`" if is_own else f"--max-new-tokens {asked}"
        context, pool = self._llm._config.context, self._llm._pool_tokens
        if context <= pool:
            return f"the end of the model's context of {context:,} tokens"
        return f"the end of the KV cache of {pool:,} tokens (see --kv-cache-tokens)"

    def _as_chat(self, prompt: Any) -> Any:
        """A text is one user message, if the model has a template."""
        tokenizer = self._llm.tokenizer
        if isinstance(prompt, str) and tokenizer and tokenizer.chat_template is not None:
            return Chat([{"role": "user", "content": prompt}], {})
        return prompt

    def _warn_of_unused_tools(self) -> None:
        chats = ((entry.place, entry.prompt) for entry in self.entries if isinstance(entry.prompt, Chat))
        for place, (messages, variables) in islice((c for c in chats if c[1].variables.get("tools")), 1):
            assert self._llm.tokenizer
            token_ids = partial(self._llm.tokenizer.apply_chat_template, messages, **variables)
            with suppress(ValueError):  # A template that needs tools does use them.
                if token_ids() == token_ids(tools=None):
                    warnings.warn(f"{place} has `tools`, which the chat template leaves out.", stacklevel=1)


def _options_of_each(entries: Sequence[Entry], flag_options: Mapping[str, Any]) -> list[Options]:
    shared = Options(**flag_options)
    # Seeds in a list are not hashed with an index, so a prompt's own gives the same draws on any line.
    own_seeds = {"seed": [entry.options.get("seed", 0) for entry in entries]}
    return [
        Options(**{**flag_options, **own, **(own_seeds if "seed" in own else {})}) if own else shared
        for own in (entry.options for entry in entries)
    ]
