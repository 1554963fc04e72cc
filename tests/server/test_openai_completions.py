"""`/v1/completions` through the `openai` client."""

import json
from functools import partial

import numpy as np
import pytest
import tokenizers

from infiniops_jax.llama import LLM
from support.checkpoints import BEGIN, END, reference_logprobs, write_checkpoint
from support.servers import NAME, SMALL, serving, teach


@pytest.fixture
def complete(server):
    return partial(server.openai.completions.create, model=NAME)


@pytest.fixture
def backend(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def greedy(folder, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(np.argmax(reference_logprobs(folder, tokens)[-1])))
    return tokens[-count:]


def test_the_model_is_listed(server):
    assert [model.id for model in server.openai.models.list()] == [NAME]
    assert server.openai.models.retrieve(NAME).max_model_len == 512


def test_a_completion_is_the_plain_models_greedy_one(complete, folder, backend):
    answer, prompt = complete(prompt="Once upon"), backend.encode("Once upon").ids
    (choice,) = answer.choices
    # Both would write U+FFFD for a last character that is unfinished, but we leave it out.
    assert choice.text.rstrip("\ufffd") == backend.decode(greedy(folder, prompt, 16)).rstrip("\ufffd")
    assert (answer.object, answer.model, choice.finish_reason) == ("text_completion", NAME, "length")
    assert answer.usage.to_dict() == {"prompt_tokens": 10, "completion_tokens": 16, "total_tokens": 26}


@pytest.mark.parametrize("prompts", [["a", "The fox", "b"], [[5, 6], [BEGIN, 7, 9]]])
def test_a_batch_has_n_choices_for_each_prompt_in_order(server, complete, prompts):
    options = {"n": 2, "temperature": 1.0, "seed": 4}
    answer = complete(prompt=prompts, max_tokens=8, **options)
    results = [it for prompt in prompts for it in server.llm.generate([prompt], max_new_tokens=8, **options)]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(
        enumerate(r.text for r in results)
    )
    assert answer.choices[0].text != answer.choices[1].text
    assert answer.usage.completion_tokens == sum(len(result.token_ids) for result in results)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.2},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.6},
        {"seed": 2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {40: 100}},
        {"stop_token_ids": list(range(100))},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_sampling_option_reaches_the_engine(server, complete, option):
    plain = {"temperature": 1.0, "seed": 1}
    text = complete(prompt="Hi", max_tokens=24, extra_body=plain | option).choices[0].text
    assert text == server.llm.generate("Hi", max_new_tokens=24, **plain | option)[0].text
    assert text != server.llm.generate("Hi", max_new_tokens=24, **plain)[0].text


def test_absent_options_take_the_checkpoints_defaults(server, tmp_path):
    folder, defaults = write_checkpoint(tmp_path), {"temperature": 1.5, "top_k": 5}
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **defaults}))
    with serving(LLM(folder, implementation="cpu", **SMALL)) as sampling:
        texts = [
            each.openai.completions.create(model=NAME, prompt="Hi", seed=1, extra_body=body).choices[0].text
            for each, body in [
                (sampling, {}),
                (server, defaults),
                (sampling, {"temperature": 0}),
                (server, {}),
            ]
        ]
    assert texts[0] == texts[1] != texts[2] == texts[3]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "count"),
    [
        ({}, "Tromsø. Oslo", "stop", 14),
        ({"stop": ". O"}, "Tromsø", "stop", 10),
        ({"stop": ["x", "om"]}, "Tr", "stop", 4),
        ({"max_tokens": 6}, "Troms", "length", 6),
        ({"max_tokens": 0, "echo": True}, "Go:", "length", 0),
        ({"echo": True}, "Go:Tromsø. Oslo", "stop", 14),
        ({"extra_body": {"ignore_eos": True}}, "Tromsø. Oslo", "length", 16),
        ({"extra_body": {"min_tokens": 14}}, "Tromsø. Oslo!", "stop", 15),
    ],
)
def test_where_an_answer_ends_whole_or_streamed(reciting, fields, text, reason, count):
    teach(reciting.llm, 4, "Tromsø. Oslo")
    complete = partial(reciting.openai.completions.create, model=NAME, prompt="Go:", **fields)
    whole = complete()
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, reason)
    assert whole.usage.completion_tokens == count

    *chunks, last = complete(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert (last.choices, last.usage, len({chunk.id for chunk in [*chunks, last]})) == ([], whole.usage, 1)


def test_echoed_logprobs_are_the_plain_models(complete, folder, rng):
    """As lm-eval asks: with ids, and one more token. It tells a greedy token by `==`."""
    prompts = [rng.integers(256, size=length).tolist() for length in (1, 45)]
    prompts[1] += greedy(folder, prompts[1], 3)
    answer = complete(prompt=prompts, echo=True, logprobs=2, max_tokens=1, temperature=0)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        expected, got = np.asarray(reference_logprobs(folder, prompt)), choice.logprobs
        tokens = [*prompt[1:], expected[-1].argmax()]
        assert (got.token_logprobs[0], got.top_logprobs[0], len(got.tokens)) == (None, None, len(prompt) + 1)
        np.testing.assert_allclose(
            got.token_logprobs[1:], expected[np.arange(len(tokens)), tokens], atol=2e-4
        )
        tops = [sorted(top.values(), reverse=True)[:2] for top in got.top_logprobs[1:]]
        np.testing.assert_allclose(tops, np.sort(expected)[:, :-3:-1], atol=2e-4)
        is_greedy = [own == top[0] for own, top in zip(got.token_logprobs[1:], tops, strict=True)]
        assert is_greedy == (expected.argmax(-1) == tokens).tolist()


def test_tokens_are_named_and_placed_in_the_text(reciting):
    teach(reciting.llm, 8, "é!")
    complete = partial(reciting.openai.completions.create, model=NAME, prompt="a<s>€ b", logprobs=0)
    got = complete(echo=True).choices[0].logprobs
    euro, accent = [rf"bytes:\x{byte}" for byte in ("e2", "82", "ac")], [r"bytes:\xc3", r"bytes:\xa9"]
    assert got.tokens == ["<s>", "a", "<s>", *euro, " ", "b", *accent, "!", "</s>"]
    assert got.text_offset == [0, 0, 1, 4, 4, 4, 5, 6, 7, 7, 8, 9]
    assert [list(top) for top in got.top_logprobs[1:]] == [[token] for token in got.tokens[1:]]
    assert complete().choices[0].logprobs.text_offset == [0, 0, 1, 2]


def test_a_streamed_batch_adds_up_to_the_whole_answer(complete):
    fields = {"prompt": ["One", [END, 3]], "n": 2, "temperature": 1, "seed": 0, "echo": True, "logprobs": 1}
    parts = [choice for chunk in complete(stream=True, **fields) for choice in chunk.choices]
    for choice in complete(**fields).choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        joined = {
            name: [it for part in own for it in getattr(part.logprobs, name)] for name, _ in choice.logprobs
        }
        assert (joined["tokens"], joined["text_offset"]) == (
            choice.logprobs.tokens,
            choice.logprobs.text_offset,
        )
        assert joined["token_logprobs"][1:] == pytest.approx(choice.logprobs.token_logprobs[1:], abs=1e-4)


@pytest.mark.parametrize("schema", [{"const": [1, "é"]}, '{"const": [1, "é"]}'])
def test_a_schema_may_be_an_object_or_its_text(complete, schema):
    assert (
        complete(prompt="Go:", extra_body={"structured_outputs": {"json": schema}}).choices[0].text
        == '[1, "é"]'
    )


def test_a_regular_expression_shapes_the_answer(complete):
    (choice,) = complete(prompt="PIN:", extra_body={"structured_outputs": {"regex": "[0-9]{4}"}}).choices
    assert (len(choice.text), choice.text.isdigit(), choice.finish_reason) == (4, True, "stop")
