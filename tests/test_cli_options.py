"""The sampling options of `generate`: as flags, as keys and in its results."""

import csv
import io
import json
import math
import re
from dataclasses import fields
from pathlib import Path

import pytest

from infiniops_jax.cli.prompts_file import read_prompts
from infiniops_jax.llama import SamplingParams
from support.checkpoints import BEGIN, reference_logprobs
from support.command_line import as_records, assert_one_error_line, use_shared_llm, write_jsonl

SCHEMA = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
FORMAT = {"type": "json_schema", "json_schema": {"name": "pair", "schema": SCHEMA, "strict": True}}
# For each option, the text of its flag and the value that it means.
FLAGS = {
    "max_new_tokens": (["9"], 9),
    "min_new_tokens": (["2"], 2),
    "temperature": (["0.5"], 0.5),
    "top_k": (["7"], 7),
    "top_p": (["0.9"], 0.9),
    "min_p": (["0.1"], 0.1),
    "repetition_penalty": (["1.2"], 1.2),
    "presence_penalty": (["-1"], -1),
    "frequency_penalty": (["0.3"], 0.3),
    "logit_bias": (["5=-inf", "6=1.5", "--logit-bias", "7=-2"], {5: -math.inf, 6: 1.5, 7: -2}),
    "n": (["3"], 3),
    "seed": (["4"], 4),
    "stop": (["a", "--stop", "b"], ["a", "b"]),
    "stop_token_ids": (["8", "9"], [8, 9]),
    "ignore_eos": ([], True),
    "top_logprobs": (["4"], 4),
    "prompt_logprobs": ([], True),
    "json_schema": ([json.dumps(SCHEMA)], SCHEMA),
    "regex": (["a+"], "a+"),
}


@pytest.fixture
def llm(monkeypatch, tmp_path_factory):
    return use_shared_llm(monkeypatch, tmp_path_factory)


@pytest.fixture
def job(cli, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda entries, *flags: cli(
        "generate", "--prompts-file", write_jsonl(Path("p.jsonl"), entries), *flags
    )


@pytest.fixture
def asked(job, llm, monkeypatch):
    """Gives the `SamplingParams` with which a job of one entry reaches the model."""

    def run(keys, *flags):
        seen = []

        def as_completed(prompts, sampling_params):
            seen.extend(sampling_params)
            raise RuntimeError("That is enough.")

        monkeypatch.setattr(llm, "as_completed", as_completed)
        assert_one_error_line(*job([{"prompt": "Hi", **keys}], *flags), "That is enough.")
        return {name: getattr(seen[0], name) for name in FLAGS}

    return run


def meaning(**options):
    return {name: getattr(SamplingParams(**options), name) for name in FLAGS}


@pytest.mark.parametrize("name", [field.name for field in fields(SamplingParams) if field.init])
def test_every_option_has_a_flag_and_a_key(asked, name):
    texts, value = FLAGS[name]
    assert (
        asked({}, f"--{name.replace('_', '-')}", *texts) == asked({name: value}) == meaning(**{name: value})
    )


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        *(({name: value}, {name: value}) for name, (_, value) in FLAGS.items()),
        ({"max_completion_tokens": 5, "Min Tokens": 2}, {"max_new_tokens": 5, "min_new_tokens": 2}),
        ({"stop_token_ids": 8}, {"stop_token_ids": [8]}),
        ({"logprobs": 1}, {"top_logprobs": 1}),
        ({"logprobs": True, "top_logprobs": 3}, {"top_logprobs": 3}),
        ({"prompt_logprobs": 0}, {"prompt_logprobs": True}),
        ({"prompt_logprobs": 3, "logprobs": 1}, {"prompt_logprobs": True, "top_logprobs": 3}),
        ({"prompt_logprobs": 3, "logprobs": 5}, {"prompt_logprobs": True, "top_logprobs": 5}),
        ({"response_format": FORMAT}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"structured_outputs": {"json": json.dumps(SCHEMA), "regex": None}}, {"json_schema": SCHEMA}),
        ({"guided_decoding": {"regex": "a+"}}, {"regex": "a+"}),
        ({"guided_json": SCHEMA}, {"json_schema": SCHEMA}),
        ({"guided_regex": "[1]"}, {"regex": "[1]"}),
    ],
    ids=lambda keys: " ".join(keys),
)
def test_each_spelling_means_the_same_as_a_key_and_as_a_cell(tmp_path, keys, options):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in keys.values()]
    csv.writer(table := io.StringIO(), delimiter="\t").writerows([["prompt", *keys], ["Hi", *cells]])
    (tmp_path / "p.tsv").write_text(table.getvalue())
    write_jsonl(tmp_path / "p.jsonl", [{"prompt": "Hi", **keys}])
    for name in ("p.tsv", "p.jsonl"):
        assert read_prompts(str(tmp_path / name))[0].options == options


def test_an_entry_replaces_the_grammar_of_the_flags_which_may_come_from_a_file(asked):
    Path("schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    flags = "--json-schema", "schema.json", "--n", 2, "--top-logprobs", 2
    assert asked({}, *flags) == meaning(json_schema=SCHEMA, n=2, top_logprobs=2)
    assert asked({"regex": "a", "logprobs": True}, *flags) == meaning(regex="a", n=2, top_logprobs=2)
    assert asked({"response_format": {"type": "text"}, "n": 1, "logprobs": False}, *flags) == meaning()


@pytest.mark.parametrize(
    ("keys", "flags", "text"),
    [
        ({}, ["--min-p", 2], "error: --min-p must be from 0 to 1, got 2"),
        ({}, ["--logit-bias", "5"], "must be a token id and a number, such as 13=-2.5, got '5'"),
        ({}, ["--regex", "a", "--json-schema", "{}"], "Pass --json-schema or --regex, got both"),
        ({}, ["--json-schema", "{bad"], "--json-schema is not valid: Expecting property name"),
        ({}, ["--json-schema", "s.json"], "must be a JSON object or a file, got 's.json': No such file"),
        ({}, ["--max-new-tokens", 0], "Line 1 of p.jsonl: --max-new-tokens must be 1 or more"),
        ({}, ["--regex", "("], "Line 1 of p.jsonl: --regex cannot be used"),
        (
            {"max_tokens": 2},
            ["--min-new-tokens", 3],
            "Line 2 of p.jsonl: --min-new-tokens must be at most `max_t",
        ),
        ({"response_format": FORMAT}, ["--ignore-eos"], "--ignore-eos cannot go with `response_format`"),
        ({"logit_bias": {"258": 1}}, [], "Line 2 of p.jsonl: `logit_bias` must have token ids from 0 to 257"),
        ({"guided_json": {"uniqueItems": True}}, [], "Line 2 of p.jsonl: `guided_json` cannot be used"),
    ],
)
def test_a_bad_option_is_refused_by_its_line_and_name_before_any_work(job, keys, flags, text):
    pytest.importorskip("llguidance")
    assert_one_error_line(*job([{"prompt": "A"}, {"prompt": "B", **keys}], *flags), text)


def test_each_entry_gets_answers_of_its_own_form(job):
    pytest.importorskip("llguidance")
    entries = [{"prompt": "A", "n": 2}, {"prompt": "B", "regex": "[x-z]{3}"}, {"prompt": "C", "regex": "no"}]
    code, out, _ = job(entries, "--json-schema", json.dumps(SCHEMA), "--temperature", 1, "--seed", 0)
    assert code == 0
    assert re.fullmatch(r"(\[[12], [12]\]\n){2}[x-z]{3}\nno\n", out)


def test_n_answers_are_side_by_side_in_json_and_in_plain_text(cli, job, llm):
    flags = "--n", 3, "--temperature", 2, "--seed", 1, "--max-new-tokens", 4, "--no-chat-template"
    expected = llm.generate(["A", "B"], n=3, temperature=2, seed=1, max_new_tokens=4)
    _, out, err = job([{"prompt": "A", "id": "a"}, {"prompt": "B", "n": 1}], *flags, "--json")
    records = as_records(out)
    places = [(record["index"], record.get("sample"), record.get("id")) for record in records]
    assert places == [(0, 0, "a"), (0, 1, "a"), (0, 2, "a"), (1, None, None)]
    assert [record["token_ids"] for record in records] == [result.token_ids for result in expected[:4]]
    assert "4/4" in err
    out = cli("generate", "--prompt", "A", "--prompt", "B", *flags)[1]
    assert out == "".join(f"{result.text}\n" for result in expected)


def test_results_carry_the_logprobs_that_were_asked_for(job, tmp_path_factory):
    entries = [{"prompt": "!#"}, {"prompt": "!#", "max_tokens": 0}]
    flags = "--no-chat-template", "--max-new-tokens", 2, "--top-logprobs", 3, "--prompt-logprobs"
    code, out, err = job(entries, *flags, "--json")
    whole, scored = as_records(out)
    assert (code, scored["token_ids"], "1 of 2 answers was cut" in err) == (0, [], True)
    assert whole["prompt_token_ids"] == scored["prompt_token_ids"] == [BEGIN, 0, 2]

    folder = tmp_path_factory.getbasetemp() / "shared_cli_model"
    expected = reference_logprobs(folder, [BEGIN, 0, 2, *whole["token_ids"]])
    close = {"abs": 0.02}  # The model is in float16.
    assert scored["prompt_logprobs"] == pytest.approx([None, expected[0, 0], expected[1, 2]], **close)
    first, *positions = whole["prompt_top_logprobs"] + whole["top_logprobs"]
    assert first is None
    for pairs, row in zip(positions, expected[:-1], strict=True):
        tokens, logprobs = map(list, zip(*pairs, strict=True))
        assert logprobs == pytest.approx(sorted(row)[:-4:-1], **close)
        assert logprobs == pytest.approx(row[tokens], **close)

    assert job(entries, *flags, "--output", "out.jsonl")[0] == 0
    stored = min(as_records(Path("out.jsonl").read_text()), key=lambda record: record["index"])
    assert stored.items() > whole.items()
    assert "Use --json for log-probabilities" in job(entries, *flags)[2]


def test_a_score_that_is_not_finite_is_null(job, monkeypatch):
    scores = [None, -math.inf, math.nan], [None, {1: -math.inf}, {2: -1.0}]
    monkeypatch.setattr("infiniops_jax.llama.completion.Completion.prompt_scores", lambda self: scores)
    [record] = as_records(job([{"token_ids": [1, 2, 3]}], "--max-new-tokens", 1, "--json")[1])
    assert record["prompt_logprobs"] == [None] * 3
    assert record["prompt_top_logprobs"] == [None, [[1, None]], [[2, -1.0]]]


def test_the_tokenizer_and_the_logprobs_mode_reach_the_model(cli, monkeypatch):
    def refuse(model, tokenizer, logprobs_mode, **_):
        raise ValueError(f"{tokenizer} {logprobs_mode}")

    monkeypatch.setattr("infiniops_jax.cli.flags.LLM", refuse)
    flags = "--tokenizer", "a/b", "--logprobs-mode", "processed_logprobs"
    assert_one_error_line(*cli("generate", "--prompt", "Hi", *flags), "a/b processed_logprobs")
