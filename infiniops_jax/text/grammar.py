"""Which tokens may come next in an answer that must match a JSON schema or a regular expression."""

import json
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, Self

import llguidance
import numpy as np

from infiniops_jax.text.grammar_vocabulary import grammar_vocabulary
from infiniops_jax.text.schema_checks import check_schema
from infiniops_jax.text.tokenizer import Tokenizer

# With free whitespace, a model can write it until its tokens run out.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_ERROR_CHARACTERS = 500
_KEPT_GRAMMARS = 8  # The prompts of a batch may be submitted one by one, each with the same grammar.
_TRIAL_TOKENS = 8


class Matcher:
    """One answer's place in a grammar.

    Like the model's end tokens, `stop_tokens` may come only where the answer is complete.
    """

    def __init__(self, matcher: llguidance.LLMatcher, stop_tokens: Collection[int]) -> None:
        self._matcher, self._stop_tokens = matcher, stop_tokens

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._stop_tokens)

    def fill_mask(self, words: np.ndarray) -> None:
        words[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(words))
        if self._stop_tokens:
            bits = np.unpackbits(words.view(np.uint8), bitorder="little")
            bits[list(self._stop_tokens)] = self._matcher.is_accepting()
            words[:] = np.packbits(bits, bitorder="little").view(np.int32)

    def add(self, token: int) -> bool:
        if token in self._stop_tokens:
            return True
        if not self._matcher.consume_token(token):
            raise ValueError(_error_of(self._matcher))
        return self._matcher.is_stopped()


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        if not end_tokens:
            raise ValueError("`json_schema` and `regex` need an end token, and the model has none.")
        self._vocabulary = grammar_vocabulary(tokenizer, vocab_size, end_tokens)
        self._end_tokens, self._compiled = end_tokens, lru_cache(_KEPT_GRAMMARS)(self._compile)

    def of_schema(self, schema: Mapping[str, Any], stop_tokens: Collection[int] = ()) -> Matcher:
        try:
            check_schema(schema)
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_JSON_LAYOUT)
            return self._started(grammar, stop_tokens)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"`json_schema` cannot be used: {error}.") from None

    def of_regex(self, regex: str, stop_tokens: Collection[int] = ()) -> Matcher:
        try:
            return self._started(llguidance.LLMatcher.grammar_from_regex(regex), stop_tokens)
        except ValueError as error:
            raise ValueError(f"`regex` cannot be used: {error}.") from None

    def _started(self, grammar: str, stop_tokens: Collection[int]) -> Matcher:
        return Matcher(self._compiled(grammar).deep_copy(), frozenset(stop_tokens) - self._end_tokens)

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # Once, and not in each copy.
        # Only in use does llguidance find that a grammar is too complex, or that nothing matches it.
        trial = matcher.deep_copy()
        for _ in range(_TRIAL_TOKENS):
            mask = int.from_bytes(trial.compute_bitmask(), "little")
            if trial.is_stopped():
                break
            trial.consume_token(mask.bit_length() - 1)
        if trial.is_error():
            raise ValueError(_error_of(trial))
        return matcher


def _error_of(matcher: llguidance.LLMatcher) -> str:
    """Without the parser's state, and without advice about options that our users cannot set."""
    error = re.split("<state>|<backtrace>|Enable 'coerce_one_of'", matcher.get_error())[0]
    error = "nothing matches it" if error.startswith("NoExtension") else error
    return " ".join(error.split())[:_MOST_ERROR_CHARACTERS].rstrip(".")
