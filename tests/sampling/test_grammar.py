"""Grammars over tokenizers of each kind, with no model."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from support.made_tokenizers import KINDS, SPECIAL, TAGS, backend, load

llguidance = pytest.importorskip("llguidance")

from infiniops_jax.text.grammar import Grammars  # noqa: E402

PADDING = 40  # Most models have more logits than their tokenizer has tokens.


class Made:
    def __init__(self, folder, kind, padding=PADDING):
        made = backend(kind, [*SPECIAL, "[INST]"], [*TAGS, "café"])
        self.tokenizer, self.id_of = load(folder, made), made.token_to_id
        self.size, self.ends = made.get_vocab_size() + padding, {self.id_of("</s>"), self.id_of("<|im_end|>")}
        self.grammars = Grammars(self.tokenizer, self.size, frozenset(self.ends))

    def allowed(self, matcher):
        words = np.zeros(-(-self.size // 32), np.int32)
        matcher.fill_mask(words)
        return set(np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist())

    def walk(self, matcher):
        tokens = [max(self.allowed(matcher))]
        while not matcher.add(tokens[-1]):
            tokens.append(max(self.allowed(matcher)))
        return tokens


@pytest.fixture(params=KINDS)
def made(request, tmp_path):
    return Made(tmp_path, request.param)


@pytest.mark.parametrize("text", ["a red fox", "un café", "<think>no</think>", "a</s>b", "[INST]", "<s>"])
def test_a_grammar_can_dictate_any_text(made, text):
    tokens = made.walk(made.grammars.of_regex(re.escape(text)))
    assert made.tokenizer.decode([made.id_of("x"), *tokens]) == "x" + text


def test_dictated_text_has_the_tokens_that_the_model_is_used_to(made):
    tokens = made.walk(made.grammars.of_regex("a red fox<think>b"))
    assert list(map(made.tokenizer.token_bytes, tokens)) == [b"a", b" red", b" fox", b"<think>", b"b"]


def test_free_text_has_added_tokens_and_none_that_lacks_a_text(made):
    matcher = made.grammars.of_regex("(?s).+")
    textless = {*map(made.id_of, [*SPECIAL, "[INST]"]), *range(made.size - PADDING, made.size)}
    assert not made.allowed(matcher) & textless
    assert made.allowed(matcher) >= set(map(made.id_of, TAGS))
    matcher.add(made.id_of("a"))
    assert made.allowed(matcher) & textless == made.ends


def test_tokens_that_the_model_lacks_are_spelled_with_others(tmp_path):
    made = Made(tmp_path, "byte level", padding=-len(TAGS) - 1)
    tokens = made.walk(made.grammars.of_regex("<think>café"))
    assert max(tokens) < made.size
    assert made.tokenizer.decode(tokens) == "<think>café"


def test_stop_tokens_may_come_only_where_the_answer_is_complete(made):
    stops = {made.id_of("[INST]"), made.id_of("7")}
    matcher = made.grammars.of_schema({"type": "integer"}, stops).copy()
    assert not made.allowed(matcher) & stops
    assert not matcher.add(made.id_of("1"))
    assert made.allowed(matcher) >= stops | made.ends
    assert all(matcher.copy().add(stop) for stop in stops)


def test_a_grammar_that_is_used_again_is_compiled_once_and_starts_afresh(made, monkeypatch):
    first = made.walk(made.grammars.of_regex("[ab]{3}"))
    only_texts = SimpleNamespace(grammar_from_regex=llguidance.LLMatcher.grammar_from_regex)
    monkeypatch.setattr(llguidance, "LLMatcher", only_texts)  # It can make no matcher.
    assert made.walk(made.grammars.of_regex("[ab]{3}")) == first
