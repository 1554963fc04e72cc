"""Reruns of `--output` jobs with several answers a prompt, and with a checkpoint's defaults."""

import dataclasses
import hashlib
import json
from pathlib import Path

import pytest

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.llama.defaults import SamplingDefaults
from support.command_line import after_step, as_records, use_shared_llm, write_jsonl

OUTPUT = Path("out.jsonl")
SAMPLING = {"do_sample": True, "temperature": 2.5, "top_k": 40}
UPGRADE_STEP = "--temperature", 0, "--top-k", 0, "--top-p", 1, "--repetition-penalty", 1

# Never change these. A release that had no defaults from checkpoints wrote them, with `--max-new-tokens 3`.
EARLY_ENTRIES = [
    {"prompt": "A", "n": 1, "min_p": 0, "logprobs": False, "response_format": {"type": "text"}},
    {"prompt": "B", "temperature": 2, "seed": 3},
    {"prompt": "C", "id": "c", "temperature": 1.5},
    {"prompt": "D"},
]
EARLY_LINES = [
    '{"version": 1, "hash": "7a98b464faabba56e8e25ea4777d0632", "model": "a/b", "index": 0, "token_ids": '
    '[77, 77, 123], "text": "nn\\ufffd", "logprobs": [-2.6551589965820312, -1.946731448173523, '
    '-2.6761739253997803], "finish_reason": "length", "error": null}\n',
    '{"version": 1, "hash": "f5408130854d8b18b44f41d8bfede5ba", "model": "a/b", "index": 1, "token_ids": '
    '[118, 19, 227], "text": "\\ufffd4\\ufffd", "logprobs": [-5.177947521209717, -3.6768362522125244, '
    '-6.122389793395996], "finish_reason": "length", "error": null}\n',
    '{"version": 1, "hash": "156e6b89c5b9ca33a92d18be756632de", "model": "a/b", "index": 2, "id": "c", '
    '"token_ids": [231, 240, 40], "text": "\\ufffd\\ufffdI", "logprobs": [-6.535650253295898, '
    '-5.356513023376465, -6.60266637802124], "finish_reason": "length", "error": null}\n',
    '{"version": 1, "hash": "cbbe211419d671056adcc26cf3e49dc3", "model": "a/b", "index": 3, "token_ids": '
    '[25, 77, 123], "text": ":n\\ufffd", "logprobs": [-2.758969306945801, -2.3120839595794678, '
    '-2.1800575256347656], "finish_reason": "length", "error": null}\n',
]


@pytest.fixture
def llm(monkeypatch, tmp_path_factory):
    return use_shared_llm(monkeypatch, tmp_path_factory)


@pytest.fixture
def set_defaults(llm, monkeypatch):
    """As if the shared model had been loaded with that generation_config.json, which spares compiling."""

    def change(**generation):
        defaults = SamplingDefaults(Settings(generation), "a/b")
        monkeypatch.setattr(llm, "_requests", dataclasses.replace(llm._requests, defaults=defaults))

    return change


@pytest.fixture
def job(cli, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(entries, *flags):
        prompts = write_jsonl(Path("p.jsonl"), entries)
        usual = "--model", "a/b", "--output", OUTPUT, "--max-new-tokens", 3, "--seed", 1
        return cli("generate", "--prompts-file", prompts, *usual, *flags)

    return run


def answers(text=None):
    records = as_records(text or OUTPUT.read_text())
    return sorted((r["index"], r.get("sample"), r["hash"], r["token_ids"]) for r in records)


def keep_lines(*numbers):
    lines = OUTPUT.read_text().splitlines(keepends=True)
    OUTPUT.write_text("".join(lines[number] for number in numbers))


def assert_refused(outcome, content, text):
    assert (outcome[0], OUTPUT.read_text()) == (1, content)
    assert text in outcome[2]


def test_an_early_file_goes_on_with_the_same_hashes_and_draws(job):
    OUTPUT.write_text(EARLY_LINES[1] + EARLY_LINES[3] + EARLY_LINES[0][:70])
    assert (job(EARLY_ENTRIES)[0], answers()) == (0, answers("".join(EARLY_LINES)))


def test_an_early_file_needs_the_upgrade_step_if_the_checkpoint_samples(job, set_defaults):
    set_defaults(**SAMPLING, repetition_penalty=1.1)
    OUTPUT.write_text(content := EARLY_LINES[0] + EARLY_LINES[1][:70])
    assert_refused(
        job(EARLY_ENTRIES),
        content,
        "Line 1 of out.jsonl: it was made with --temperature 0 --top-k 0 --repetition-penalty 1, and the "
        "model's defaults in generation_config.json are --temperature 2.5 --top-k 40 --repetition-pen",
    )
    assert (job(EARLY_ENTRIES, *UPGRADE_STEP)[0], answers()) == (0, answers("".join(EARLY_LINES)))


def test_a_job_goes_on_only_under_the_defaults_that_it_began_with(job, set_defaults):
    entries = [{"prompt": "A"}, {"prompt": "B", "top_k": 0}]
    set_defaults(**SAMPLING)
    assert "Defaults from generation_config.json: temperature=2.5, top_k=40\n" in job(entries)[2]
    expected, stored = answers(), [record["defaults"] for record in as_records(OUTPUT.read_text())]
    assert stored == [{"temperature": 2.5, "top_k": 40}, {"temperature": 2.5}]
    keep_lines(0)
    assert (job(entries)[0], answers()) == (0, expected)

    keep_lines(0)
    content = OUTPUT.read_text()
    assert_refused(job(entries, *UPGRADE_STEP), content, "another prompt, or other options")
    set_defaults(**SAMPLING | {"top_p": 0.5})
    assert_refused(job(entries), content, "it was made with --top-p 1, and")
    set_defaults()
    assert_refused(job(entries), content, "it was made with --temperature 2.5 --top-k 40, and")
    assert (job(entries, "--temperature", 2.5, "--top-k", 40)[0], answers()) == (0, expected)


SAMPLED = [{"prompt": "A", "n": 3}, {"prompt": "B"}, {"prompt": "A", "n": 2, "seed": 5}]


@pytest.mark.parametrize("kept", [(0,), (1,), (2, 3, 5), (0, 1, 2, 3, 4)])
def test_a_rerun_adds_just_the_missing_samples_with_their_own_draws(job, kept):
    job(SAMPLED, "--temperature", 2)
    expected = answers()
    assert [answer[:2] for answer in expected] == [(0, 0), (0, 1), (0, 2), (1, None), (2, 0), (2, 1)]
    assert len({tuple(answer[3]) for answer in expected}) == 6
    keep_lines(*kept)
    code, _, err = job(SAMPLED, "--temperature", 2)
    assert (code, answers(), f"already has {len(kept)} of 6 answers" in err) == (0, expected, True)


def test_a_job_that_fails_between_a_prompts_samples_loses_and_doubles_none(job, llm, monkeypatch):
    # Half of the tokens end an answer, so the samples end at different steps.
    entries = [{"prompt": "A", "n": 12, "max_tokens": 9, "temperature": 9, "stop_token_ids": [*range(128)]}]
    job(entries)
    expected = answers()
    OUTPUT.unlink()

    def read():
        raise RuntimeError("The device is gone.")

    with monkeypatch.context() as patch:
        after_step(patch, llm, 4, lambda: patch.setattr(llm._engine.runner, "read", read))
        assert job(entries)[0] == 1
    assert 0 < len(answers()) < 12
    OUTPUT.write_text(OUTPUT.read_text().replace('"stop"', '"error"', 1))
    assert (job(entries)[0], answers()) == (0, expected)


@pytest.mark.parametrize(
    ("flags", "edit", "text"),
    [
        (["--n", 3], ("", ""), "another prompt, or other options"),
        (["--logprobs-mode", "processed_logprobs"], ("", ""), "another prompt, or other options"),
        (["--tokenizer", "c/d"], ("", ""), "it comes from the tokenizer None, and this job has 'c/d'"),
        ([], ('"sample": 1', '"sample": 2'), "it is sample 2 of the prompt of index 0, whose `n` is 2"),
        ([], ('"sample": 1', '"sample": [1]'), "it is not a result"),
        ([], ('"sample": 1', '"defaults": {"stop": 1}'), "it is not a result"),
    ],
)
def test_other_settings_and_damaged_lines_are_refused(job, flags, edit, text):
    job([{"prompt": "A"}], "--n", 2)
    OUTPUT.write_text(content := OUTPUT.read_text().replace(*edit))
    assert_refused(job([{"prompt": "A"}], "--n", 2, *flags), content, text)


def test_the_hash_of_every_option_is_the_documented_one(job, monkeypatch):
    """Never change these texts."""
    monkeypatch.setattr("infiniops_jax.cli.generate.load_model", None)
    numbers = {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1, "min_tokens": 2, "logprobs": 4}
    lists = {"logit_bias": {"10": 1, "9": "-inf"}, "stop_token_ids": [8, 7, 8], "prompt_logprobs": True}
    entries = [
        {"prompt": "A", **numbers, **lists},
        {"prompt": "A", "json_schema": {"type": "object", "properties": {}}},
        {"prompt": "A", "regex": "a+", "n": 2},
    ]
    requests = [
        '{"frequency_penalty":-1.0,"logit_bias":[[9,-Infinity],[10,1.0]],"logprobs_mode":"processed_logprobs",'
        '"max_new_tokens":3,"min_new_tokens":2,"min_p":0.1,"other_tokenizer":true,"presence_penalty":1.0,'
        '"prompt":"A","prompt_logprobs":true,"repetition_penalty":1.1,"seed":1,"stop_token_ids":[7,8],'
        '"top_logprobs":4}',
        r'{"json_schema":"{\"type\":\"object\",\"properties\":{}}","logprobs_mode":"processed_logprobs",'
        '"max_new_tokens":3,"other_tokenizer":true,"prompt":"A","repetition_penalty":1.1,"seed":1}',
        '{"logprobs_mode":"processed_logprobs","max_new_tokens":3,"n":2,"other_tokenizer":true,"prompt":"A",'
        '"regex":"a+","repetition_penalty":1.1,"seed":1}',
    ]
    common = {"version": 1, "model": "a/b", "tokenizer": "c/d", "defaults": {"repetition_penalty": 1.1}}
    with OUTPUT.open("w") as file:
        for index, own in [(0, {}), (1, {}), (2, {"sample": 0}), (2, {"sample": 1})]:
            hash = hashlib.sha256(requests[index].encode()).hexdigest()[:32]
            print(
                json.dumps({**common, "hash": hash, "index": index, **own, "finish_reason": "stop"}),
                file=file,
            )
    outcome = job(entries, "--tokenizer", "c/d", "--logprobs-mode", "processed_logprobs")
    assert outcome == (0, "", "out.jsonl already has 4 of 4 answers\n")
