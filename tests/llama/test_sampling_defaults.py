"""The options that a request takes from `generation_config.json`."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import special

from infiniops_jax.llama import LLM, SamplingParams
from support.checkpoints import edit_json, reference_logprobs, write_checkpoint

FILTERS = {"top_k": 12, "top_p": 0.8, "min_p": 0.1}
OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
VALUES = {"temperature": 0.6, **FILTERS, "repetition_penalty": 1.5}
GREEDY = {"temperature": 0, "repetition_penalty": 1}
PROMPT = [199, 73, 205]  # It holds the best next token, so that a penalty shows.


def load(folder, **generation):
    edit_json(folder / "generation_config.json", **generation)
    return LLM(folder, implementation="cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"))
    edit_json(folder / "generation_config.json", do_sample=True, **VALUES)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, implementation="cpu", logprobs_mode="processed_logprobs", prefix_caching=False)


def distribution(logits, temperature, top_k, top_p, min_p, repetition_penalty):
    """The log-probabilities of the first new token, by id."""
    logits, seen = np.array(logits), np.array(logits)[PROMPT]
    logits[PROMPT] = np.where(seen > 0, seen / repetition_penalty, seen * repetition_penalty)
    order = np.argsort(-logits)
    weights = special.softmax(logits[order] / temperature)
    weights = weights[weights >= min_p * weights[0]][: top_k or None]
    weights = weights[np.cumsum(weights) - weights < top_p * weights.sum()]
    return dict(zip(order.tolist(), np.log(weights / weights.sum()), strict=False))


@pytest.mark.parametrize(
    "own", [{}, {"temperature": 1.4}, {"top_p": 1, "min_p": 0}, {"top_k": -1, "repetition_penalty": 1}]
)
def test_tokens_are_drawn_with_the_files_values_where_the_caller_gives_none(llm, folder, own):
    logits = reference_logprobs(folder, PROMPT, logits=True)[-1]
    expected = distribution(logits, **VALUES | own | ({"top_k": 0} if "top_k" in own else {}))
    (result,) = llm.generate([PROMPT], max_new_tokens=1, top_logprobs=20, **own)
    assert result.top_logprobs[0] == pytest.approx(dict(list(expected.items())[:20]), abs=1e-4)


def test_the_upgrade_step_gives_the_best_tokens_and_the_models_logprobs(llm, folder):
    (result,) = llm.generate(
        [PROMPT], max_new_tokens=8, temperature=0, top_k=0, top_p=1, repetition_penalty=1
    )
    expected = reference_logprobs(folder, PROMPT + result.token_ids)[len(PROMPT) - 1 : -1]
    assert result.token_ids == expected.argmax(-1).tolist()
    assert result.logprobs == pytest.approx(expected.max(-1), abs=1e-4)
    assert llm.generate([PROMPT], max_new_tokens=8, temperature=0)[0].token_ids != result.token_ids


def test_a_seed_gives_the_draws_of_the_same_values_passed_by_hand_and_none_gives_fresh_ones(llm):
    options = {"max_new_tokens": 30, "ignore_eos": True}
    assert llm.generate([PROMPT], seed=1, **options) == llm.generate([PROMPT], seed=1, **options, **VALUES)
    assert llm.generate([PROMPT], **options) != llm.generate([PROMPT], **options)


@pytest.mark.parametrize(
    ("generation", "own", "expected"),
    [
        ({}, {}, GREEDY),
        ({"do_sample": True}, {}, {"temperature": 1, **OFF, "repetition_penalty": 1}),
        (
            {"do_sample": True, **dict.fromkeys(VALUES)},
            {},
            {"temperature": 1, **OFF, "repetition_penalty": 1},
        ),
        ({"do_sample": True, **VALUES}, {}, VALUES),
        ({"do_sample": True, **VALUES}, {"temperature": 0.7}, {**FILTERS, "repetition_penalty": 1.5}),
        ({"do_sample": True, **VALUES}, {"temperature": 0}, {"repetition_penalty": 1.5}),
        ({"do_sample": True, **VALUES}, {"max_new_tokens": 0, "prompt_logprobs": True}, {}),
        ({"do_sample": True, "temperature": 0, **FILTERS}, {}, GREEDY),
        ({"do_sample": True, "top_k": -1, "top_p": 2}, {"temperature": 1}, {**OFF, "repetition_penalty": 1}),
        (VALUES, {}, {"temperature": 0, "repetition_penalty": 1.5}),
        ({"do_sample": False, **VALUES}, {"temperature": 0.7}, {**OFF, "repetition_penalty": 1.5}),
        ({"do_sample": None, "temperature": "hot", "top_k": [1], "top_p": -1, "min_p": 7}, {}, GREEDY),
    ],
)
def test_the_defaults_in_force(checkpoint, generation, own, expected):
    assert load(checkpoint, **generation).sampling_defaults(SamplingParams(**own)) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("do_sample", "yes"),
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_k", 2.5),
        ("top_p", [0.9]),
        ("min_p", 2),
        ("repetition_penalty", 0),
    ],
)
def test_a_bad_value_is_refused_by_name_only_where_a_request_needs_it(checkpoint, key, value):
    llm = load(checkpoint, **{"do_sample": True, key: value})
    with pytest.raises(ValueError, match=rf"generation_config.json of '{checkpoint}': `{key}` must be"):
        llm.generate([PROMPT])
    llm.as_completed([PROMPT], **VALUES)  # It checks the request, and starts no work.
    llm.as_completed([PROMPT], **GREEDY)


def test_the_defaults_go_with_the_model_and_not_with_the_tokenizer(llm, folder, checkpoint, tmp_path):
    assert LLM(folder, tokenizer=checkpoint).sampling_defaults() == VALUES
    assert LLM(checkpoint, tokenizer=folder).sampling_defaults() == GREEDY

    rebuilt = LLM.from_model(llm.model, llm.weights)
    rebuilt.save_pretrained(tmp_path / "saved")
    assert rebuilt.sampling_defaults() == LLM(tmp_path / "saved").sampling_defaults() == VALUES

    members = "vocab_size", "context_length", "kv_layers", "forward", "logits"
    own = dataclasses.make_dataclass("Own", members, eq=False)(*(getattr(llm.model, m) for m in members))
    assert LLM.from_model(own, llm.weights, tokenizer=folder).sampling_defaults() == GREEDY
