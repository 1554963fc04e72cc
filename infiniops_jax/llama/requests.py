"""Turns a call's prompts and options into the engine's requests, or says what is wrong with them."""

import json
import reprlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.request import GREEDY, NO_EXTRAS, Extras, Grammar, PromptScores, Request, Sampling
from infiniops_jax.llama.completion import Completion
from infiniops_jax.llama.defaults import SamplingDefaults
from infiniops_jax.llama.prompts import begins_answer, token_ids, with_variables
from infiniops_jax.llama.results import PromptError
from infiniops_jax.llama.sampling_params import OFF, SamplingParams
from infiniops_jax.llama.seeds import CallSeeds
from infiniops_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from infiniops_jax.text.grammar import Grammars

_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class _Settings(NamedTuple):
    """What one `SamplingParams` means for a model."""

    params: SamplingParams
    sampling: Sampling  # With no seed yet.
    extras: Extras | None
    end_tokens: frozenset[int]
    new_grammar: Callable[[], Grammar] | None


@dataclass(frozen=True, kw_only=True)
class RequestMaker:
    """All that requests need to know of one `LLM`."""

    tokenizer: Tokenizer | None
    vocab_size: int
    end_tokens: frozenset[int]
    defaults: SamplingDefaults
    processed_logprobs: bool
    max_model_len: int
    kv_cache_tokens: int
    devices: Devices

    def completions(
        self,
        prompts: Sequence[Any],
        variables: Mapping[str, Any] | None,
        given: Any,
        keywords: Mapping[str, Any],
    ) -> list[Completion]:
        """Each prompt's `n`, side by side. It checks them all, so a bad one stops a job before it begins.

        `variables` are for the chat template. With `None`, a list of messages is no prompt.
        """
        each = _params_of_each(len(prompts), given, keywords)
        is_shared = not isinstance(given, Sequence)
        seeds, known, completions = CallSeeds(len(prompts), is_shared, self.devices), {}, []
        grammars: dict[str, Callable[[], Grammar]] = {}
        for index, (prompt, params) in enumerate(zip(prompts, each, strict=True)):
            if id(params) not in known:
                try:
                    known[id(params)] = self._settings(params, grammars)
                except ValueError as error:
                    raise error if is_shared else PromptError(index, str(error).removesuffix(".")) from None
            settings = known[id(params)]
            samplings = [GREEDY] * params.n
            if settings.sampling.temperature:
                filters = settings.sampling[1:]
                samplings = [Sampling(seeds.of(params, index, i), *filters) for i in range(params.n)]
            try:
                prompt = prompt if variables is None else with_variables(prompt, variables)
                completions += self._samples(prompt, settings, samplings)
            except ValueError as error:
                raise PromptError(index, str(error)) from None
        return completions

    def _settings(self, params: SamplingParams, grammars: dict[str, Callable[[], Grammar]]) -> _Settings:
        for name in ("stop", "json_schema", "regex"):
            if self.tokenizer is None and getattr(params, name) not in (None, ()):
                raise ValueError(f"`{name}` needs text, and the model has no tokenizer.json.")
        for name in ("stop_token_ids", "logit_bias"):
            if (token := max(getattr(params, name) or [0])) >= self.vocab_size:
                raise ValueError(
                    f"`{name}` must have token ids from 0 to {self.vocab_size - 1}, got {token}."
                )

        own = {name: value for name in OFF if (value := getattr(params, name)) is not None}
        values = {**OFF, **self.defaults.taken_by(params), **own}

        # Clipped to what the device's types hold. The ends of those ranges mean the same.
        sampling, min_p = GREEDY, 0.0
        if temperature := min(float(values["temperature"]), _HUGE):
            top_k = min(max(int(values["top_k"]), 0), 2**31 - 1)
            sampling = Sampling(0, temperature, top_k, max(float(values["top_p"]), _TINY))
            min_p = float(values["min_p"])
        end_tokens = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.end_tokens)
        extras = Extras(
            min_p=min_p,
            repetition_penalty=min(max(float(values["repetition_penalty"]), 1e-30), 1e30),
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            logit_bias=tuple(params.logit_bias.items()) if params.logit_bias else (),
            min_new_tokens=int(params.min_new_tokens) if end_tokens else 0,
            top_logprobs=int(params.top_logprobs),
        )
        new_grammar = self._grammar(params, grammars)
        # The plain steps report raw log-probabilities. Those are the processed ones if nothing is changed.
        rescales = self.processed_logprobs and sampling not in (GREEDY, Sampling(temperature=1.0))
        is_plain = extras == NO_EXTRAS and not new_grammar and not rescales
        return _Settings(params, sampling, None if is_plain else extras, end_tokens, new_grammar)

    def _grammar(
        self, params: SamplingParams, known: dict[str, Callable[[], Grammar]]
    ) -> Callable[[], Grammar] | None:
        """A call compiles each grammar once, though every prompt may have a `SamplingParams` of its own."""
        if params.json_schema is None and params.regex is None:
            return None
        if (key := json.dumps([params.json_schema, params.regex, params.stop_token_ids])) not in known:
            if isinstance(params.json_schema, Mapping):
                known[key] = self._grammars.of_schema(params.json_schema, params.stop_token_ids).copy
            else:
                known[key] = self._grammars.of_regex(str(params.regex), params.stop_token_ids).copy
        return known[key]

    @cached_property
    def _grammars(self) -> "Grammars":
        from infiniops_jax.text.grammar import Grammars  # Most programs never need its library.

        assert self.tokenizer
        return Grammars(self.tokenizer, self.vocab_size, self.end_tokens)

    def _samples(self, prompt: Any, settings: _Settings, samplings: Sequence[Sampling]) -> list[Completion]:
        params = settings.params
        limit, place = min((self.max_model_len, "model's context"), (self.kv_cache_tokens, "KV cache"))
        tokens = token_ids(prompt, self.tokenizer, self.vocab_size, limit)
        only_scores = params.prompt_logprobs and params.max_new_tokens == 0
        if (room := limit - len(tokens)) < (0 if only_scores else 1):
            raise ValueError(f"its {len(tokens)} tokens leave no room for another in the {place} of {limit}")
        new_tokens = room if params.max_new_tokens is None else min(int(params.max_new_tokens), room)
        scores = PromptScores(int(params.top_logprobs)) if params.prompt_logprobs else None
        group = secrets.token_bytes(16) if len(samplings) > 1 else b""
        # A tokenizer may drop the space that begins a text, and the grammar has counted that space.
        is_own_text = begins_answer(prompt) and not settings.new_grammar
        textless = self.end_tokens.union(params.stop_token_ids) if params.stop_token_ids else self.end_tokens
        completions = []
        for sample, sampling in enumerate(samplings):
            request = Request(tokens, new_tokens, settings.end_tokens, sampling)
            request.extras, request.group = settings.extras, group
            if settings.new_grammar:
                request.grammar = settings.new_grammar()
            if scores:
                request.await_scores(scores, computes_them=not sample)
            completions.append(Completion(request, self.tokenizer, is_own_text, params, textless))
        return completions


def _params_of_each(count: int, given: Any, keywords: Mapping[str, Any]) -> Sequence[SamplingParams]:
    """For each of a call's prompts, from `sampling_params=` or from the keywords."""
    if given is not None and keywords:
        raise TypeError(f"Pass `sampling_params` or keywords, got both it and `{'`, `'.join(keywords)}`.")
    given = SamplingParams(**keywords) if given is None else given
    each: Sequence[SamplingParams] = [given] * count if isinstance(given, SamplingParams) else given
    if not (isinstance(each, Sequence) and all(isinstance(own, SamplingParams) for own in each)):
        raise TypeError(
            f"`sampling_params` must be a SamplingParams or a list of them, got {reprlib.repr(given)}."
        )
    if len(each) != count:
        raise ValueError(
            f"`sampling_params` must have one entry for each of {count} prompts, got {len(each)}."
        )
    return each
