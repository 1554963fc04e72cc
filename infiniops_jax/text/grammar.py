"""Which tokens may come next in an answer that must match a JSON schema or a regular expression."""

from collections.abc import Mapping
from typing import Any, Self

import llguidance
import numpy as np

from infiniops_jax.text.tokenizer import Tokenizer

# With free whitespace, a model can write it until its tokens run out.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_ERROR_CHARACTERS = 500


class Matcher:
    """One answer's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy())

    def fill_mask(self, words: np.ndarray) -> None:
        words[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(words))

    def add(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise ValueError(_error_of(self._matcher))
        return self._matcher.is_stopped()


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        if not end_tokens:
            raise ValueError("`json_schema` and `regex` need an end token, and the model has none.")
        backend = tokenizer._backend
        size = max(vocab_size, backend.get_vocab_size())
        self._vocabulary = llguidance.LLTokenizer(backend.to_str(), size, sorted(end_tokens))

    def of_schema(self, schema: Mapping[str, Any]) -> Matcher:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), defaults=_JSON_LAYOUT)
        return self._started("json_schema", grammar)

    def of_regex(self, regex: str) -> Matcher:
        return self._started("regex", llguidance.LLMatcher.grammar_from_regex(regex))

    def _started(self, option: str, grammar: str) -> Matcher:
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # Only this finds a grammar that is too complex, or that nothing matches.
        if matcher.is_error():
            raise ValueError(f"`{option}` cannot be used: {_error_of(matcher)}.")
        return Matcher(matcher)


def _error_of(matcher: llguidance.LLMatcher) -> str:
    """Without the parser's state, which follows it."""
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:_MOST_ERROR_CHARACTERS].rstrip(".")
