"""`generate --output`, and the reruns that go on from its file."""

import fcntl
import hashlib
from contextlib import suppress
from pathlib import Path

import pytest

from support.command_line import after_step, as_records, assert_one_error_line, use_shared_llm, write_jsonl

ENTRIES = [{"prompt": "Long", "max_tokens": 12}, {"prompt": "Hi", "id": "a"}, {"prompt": "Hi"}]
FLAGS = "--max-new-tokens", 4, "--temperature", 2, "--seed", 1
OUTPUT = Path("out.jsonl")

# Never change these: every later release must go on from such a file.
VERSION_1_PROMPTS = r"""{"prompt": "Caf\u00e9?", "id": 7}
{"prompt": "Hi", "system": "Be brief", "tools": [{"name": "add"}], "stop": ["b", "a"], "seed": 3}
{"token_ids": [1, 2], "temperature": 0, "max_tokens": 2, "top_k": 5, "top_p": 0.5, "ignore_eos": true}
"""
VERSION_1_REQUESTS = [
    r'{"id":7,"max_new_tokens":4,"no_chat_template":true,"prompt":"Caf\u00e9?","seed":1,"temperature":2.0}',
    '{"chat_template_kwargs":{"tools":[{"name":"add"}]},"max_new_tokens":4,"messages":[{"content":"Be brief",'
    '"role":"system"},{"content":"Hi","role":"user"}],"prompt_seed":3,"stop":["a","b"],"temperature":2.0}',
    '{"ignore_eos":true,"max_new_tokens":2,"seed":1,"token_ids":[1,2],"top_k":5,"top_p":0.5}',
]
VERSION_1_RESULTS = (
    '{"version": 1, "hash": "5ca7de513f66d1135ea1b2af4b866f9d", "model": "some/model", "index": 2, '
    '"token_ids": [9, 9], "text": "**", "logprobs": [-1.5, -2.0], "finish_reason": "length", "error": null}\n'
    '{"version": 1, "hash": "f52783a8b9d2ab3971e3e437077850db", "model": "some/model", "index": 0, "id": 7, '
    '"token_ids": [256], "text": "", "logprobs": [-0.5], "finish_reason": "stop", "error": null}\n'
    '{"version": 1, "hash": "b1ac9986e5fdce5f49fb1e4a927cf1c8", "model": "some/model", "index": 1, '
    '"token_ids": [64], "text": "", "logprobs": [-0.25], "finish_reason": "stop", "error": null}\n'
)


@pytest.fixture
def llm(monkeypatch, tmp_path_factory):
    return use_shared_llm(monkeypatch, tmp_path_factory)


@pytest.fixture
def job(cli, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, entries=ENTRIES):
        prompts = write_jsonl(Path("p.jsonl"), entries)
        return cli(
            "generate", "--prompts-file", prompts, "--model", "a/b", "--output", OUTPUT, *FLAGS, *flags
        )

    return run


@pytest.fixture
def lines(job):
    """Those of a whole job, in the order in which its prompts ended."""
    assert job()[:2] == (0, "")
    return OUTPUT.read_bytes().splitlines(keepends=True)


def answers():
    return sorted((record["index"], record["token_ids"]) for record in as_records(OUTPUT.read_text()))


def test_a_version_1_file_is_complete_and_needs_no_model(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("infiniops_jax.cli.generate.load_model", None)
    (prompts := tmp_path / "p.jsonl").write_text(VERSION_1_PROMPTS)
    (output := tmp_path / "out.jsonl").write_text(VERSION_1_RESULTS)
    flags = "--model", "some/model", "--no-chat-template", "--top-p", 1, *FLAGS
    outcome = cli("generate", "--prompts-file", prompts, "--output", output, *flags)
    assert outcome == (0, "", f"{output} already has 3 of 3 answers\n")
    assert output.read_text() == VERSION_1_RESULTS
    for record in as_records(VERSION_1_RESULTS):
        assert record["hash"] == hashlib.sha256(VERSION_1_REQUESTS[record["index"]].encode()).hexdigest()[:32]


def test_each_result_is_in_the_file_as_soon_as_it_ends(job, llm, monkeypatch):
    seen = []
    after_step(monkeypatch, llm, 10, lambda: seen.extend(as_records(OUTPUT.read_text())))
    assert job()[:2] == (0, "")
    assert [(record["index"], record.get("id")) for record in seen] == [(1, "a"), (2, None)]
    last = as_records(OUTPUT.read_text())[2]
    assert " ".join(last) == "version hash model index token_ids text logprobs finish_reason error"
    assert (last["version"], last["model"], last["index"], len(last["token_ids"])) == (1, "a/b", 0, 12)


@pytest.mark.parametrize(("whole", "more_bytes"), [(0, 0), (0, 5), (0, 90), (1, 0), (1, 1), (1, -2), (2, 70)])
def test_a_rerun_after_a_kill_adds_what_is_missing_with_the_same_seeds(job, lines, whole, more_bytes):
    expected, kept = answers(), b"".join(lines[:whole]).replace(b'"error"', b'"mine": 1, "error"')
    OUTPUT.write_bytes(kept + lines[whole][:more_bytes])
    code, _, err = job()
    assert (code, answers()) == (0, expected)
    assert OUTPUT.read_bytes().startswith(kept)
    assert f" {whole}/3 " in err


def test_a_rerun_names_a_bad_prompt_by_its_line_and_leaves_the_file(job, lines):
    OUTPUT.write_bytes(content := lines[0] + lines[1][:40])
    code, _, err = job(entries=[*ENTRIES, {"token_ids": [999]}])
    assert (code, "Line 4 of p.jsonl: token ids must be" in err, OUTPUT.read_bytes()) == (1, True, content)


def test_a_last_line_that_lacks_only_its_newline_is_kept(job, lines):
    expected, marked = answers(), lines[0].replace(b'"error"', b'"mine": 1, "error"')
    OUTPUT.write_bytes(marked.strip())
    assert (job()[0], answers()) == (0, expected)
    assert OUTPUT.read_bytes().startswith(marked)


def test_prompts_may_be_added_at_the_end(job, lines):
    assert job(entries=[*ENTRIES, {"prompt": "New"}])[0] == 0
    assert OUTPUT.read_bytes().startswith(b"".join(lines))
    assert [index for index, _ in answers()] == [0, 1, 2, 3]


def test_a_rerun_replaces_failed_results(job, lines, tmp_path):
    expected = answers()
    OUTPUT.write_bytes(lines[0].replace(b'"length"', b'"error"') + lines[1] + lines[2][:40])
    OUTPUT.chmod(0o640)
    assert (job()[0], answers()) == (0, expected)
    assert OUTPUT.read_bytes().startswith(lines[1])
    assert (OUTPUT.stat().st_mode & 0o777, len(list(tmp_path.iterdir()))) == (0o640, 2)


@pytest.mark.parametrize(
    ("flags", "entries", "text"),
    [
        ([], ENTRIES[::-1], "Line 2 of out.jsonl: it answers another prompt, or other options"),
        ([], [*ENTRIES[:2], {"prompt": "Hi", "system": "Be brief"}], "another prompt, or other options"),
        ([], ENTRIES[:2], "it answers the prompt of index 2, and this job has 2 prompts"),
        (["--seed", 2], ENTRIES, "another prompt, or other options"),
        (["--no-chat-template"], ENTRIES, "another prompt, or other options"),
        (["--model", "c/d"], ENTRIES, "it comes from the model 'a/b', and this job has 'c/d'"),
        (["--revision", "v2"], ENTRIES, "it comes from the revision None, and this job has 'v2'"),
        (["--quantization", "fp8"], ENTRIES, "it comes from the quantization None, and this job has 'fp8'"),
    ],
)
def test_another_jobs_file_is_refused_and_left_as_it_is(job, lines, flags, entries, text):
    OUTPUT.write_bytes(content := lines[0] + lines[1] + lines[2][:40])
    assert_one_error_line(*job(*flags, entries=entries), text)
    assert OUTPUT.read_bytes() == content


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"My notes, with no newline", "Line 1 of out.jsonl: it is not a result that --output wrote"),
        (b'{"prompt": "Hi"}\n{"prom', "it is not a result"),
        (b'{"name": "cut sh', "it is not a result"),
        (b'{"version": 1, "hash": "abc"}', "it is not a result"),
        (b"\xff\x00" * 9, "it is not a result"),
        (b'{"version": 2, "other": []}\n', "version 2 of the results format, and this release reads up to 1"),
        (b'{"version": 2, "ot', "version 2 of the results format"),
        (b'{"version": 1, "hash": "' + b"0" * 1000, "it is longer than the limit of 1,000 bytes"),
    ],
    ids=range(8),
)
def test_a_file_that_is_not_ours_is_refused_and_left_as_it_is(job, monkeypatch, content, text):
    monkeypatch.setattr("infiniops_jax.cli.results_file.MAX_LINE_BYTES", 1000)
    OUTPUT.write_bytes(content)
    assert_one_error_line(*job(), text)
    assert OUTPUT.read_bytes() == content


def test_a_job_holds_a_lock_that_refuses_another(job, lines, llm, monkeypatch):
    with OUTPUT.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_one_error_line(*job(), "Another job is writing to out.jsonl")

    was_free = []

    def try_the_lock():
        with OUTPUT.open() as file, suppress(BlockingIOError):
            was_free.append(False)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            was_free[-1] = True

    OUTPUT.write_bytes(lines[0].replace(b'"length"', b'"error"'))  # So that the job replaces the file.
    after_step(monkeypatch, llm, 1, try_the_lock)
    assert (job()[0], was_free) == (0, [False])
