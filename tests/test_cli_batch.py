"""What `generate` does with a job's prompts and results."""

import gc
import io
import json
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax.llama import LLM
from support.checkpoints import edit_config, write_checkpoint
from support.command_line import (
    after_step,
    as_records,
    assert_one_error_line,
    handling_ctrl_c,
    json_fields,
    use_shared_llm,
    write_jsonl,
)

SYSTEM, USER = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}
LONG_FIRST = [{"prompt": "Long", "max_tokens": 500, "ignore_eos": True}, {"prompt": "A"}, {"prompt": "B"}]


@pytest.fixture
def llm(monkeypatch, tmp_path_factory):
    return use_shared_llm(monkeypatch, tmp_path_factory)


@pytest.fixture
def job(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(entries, *flags):
        write_jsonl(tmp_path / "p.jsonl", entries)
        with handling_ctrl_c():
            return cli("generate", "--prompts-file", "p.jsonl", *flags)

    return run


def test_a_jsonl_file_gives_the_results_of_llm_in_its_order(job, checkpoint):
    entries = [{"prompt": "Hi", "id": 0}, {"messages": [SYSTEM, USER]}, {"token_ids": [5, 6], "prompt": None}]
    flags = "--temperature", 0.8, "--top-k", 30, "--top-p", 0.9, "--seed", 4, "--max-new-tokens", 20
    more = "--stop", "a", "--stop", "P", "--kv-cache-dtype", "fp8", "--json"
    code, out, err = job(entries, "--model", checkpoint, *flags, *more)

    llm = LLM(checkpoint, kv_cache_dtype="fp8")
    prompts = [llm.tokenizer.apply_chat_template(chat) for chat in ([USER], [SYSTEM, USER])]
    options = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "seed": 4, "max_new_tokens": 20}
    first, second, third = map(json_fields, llm.generate([*prompts, [5, 6]], stop=["a", "P"], **options))
    assert code == 0
    assert as_records(out) == [{"index": 0, "id": 0, **first}, {"index": 1, **second}, {"index": 2, **third}]
    assert "3/3" in err


def test_each_prompt_flag_gives_a_json_line(cli, llm):
    flags = "--json", "--no-chat-template", "--max-new-tokens", 8
    code, out, _ = cli("generate", "--prompt", "A", "--prompt", "Bee", *flags)
    results = llm.generate(["A", "Bee"], max_new_tokens=8)
    assert (code, as_records(out)) == (0, [{"index": i, **json_fields(r)} for i, r in enumerate(results)])


def test_stdin_gives_a_text_for_each_line(cli, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One\n\nTwo\n")))
    code, out, _ = cli("generate", "--prompts-file", "-", "--no-chat-template", "--max-new-tokens", 8)
    assert (code, out) == (0, "".join(f"{r.text}\n" for r in llm.generate(["One", "Two"], max_new_tokens=8)))


@pytest.mark.parametrize(
    ("own", "text", "options"),
    [
        ({"system": "Be brief"}, "<s>system: Be brief\nuser: Hi\nassistant:", {}),
        ({"tools": [{"name": "add"}]}, "add;<s>user: Hi\nassistant:", {}),
        ({"chat_template_kwargs": {"speaker": "cat"}}, "<s>user: Hi\ncat:", {}),
        ({"max_tokens": 9}, None, {"max_new_tokens": 9}),
        ({"max_new_tokens": 2}, None, {"max_new_tokens": 2}),
        ({"temperature": 0}, None, {"temperature": 0}),
        ({"top_k": 2, "top_p": 0.9}, None, {"top_k": 2, "top_p": 0.9}),
        ({"seed": 7}, None, {"seed": [7]}),
    ],
)
def test_a_lines_own_settings_win_over_the_flags(job, llm, own, text, options):
    flags = "--max-new-tokens", 6, "--temperature", 2, "--seed", 1, "--json"
    [record] = as_records(job([{"prompt": "Hi", **own}], *flags)[1])
    [plain] = as_records(job([{"prompt": "Hi"}], *flags)[1])
    ids = llm.tokenizer.encode(text or "<s>user: Hi\nassistant:")[1:]  # Without the second <s>.
    [expected] = llm.generate([ids], **{"max_new_tokens": 6, "temperature": 2, "seed": 1} | options)
    assert record == {"index": 0, **json_fields(expected)} != plain


def test_a_lines_stop_replaces_the_flags_and_its_seed_ignores_its_place(job, llm):
    entry, flags = {"prompt": "Hi", "seed": 5, "temperature": 2}, ("--max-new-tokens", 20, "--json")
    text = as_records(job([entry], *flags)[1])[0]["text"]
    first, *_, last = dict.fromkeys(filter(str.isalnum, text))
    records = as_records(job([entry, entry | {"stop": last}], *flags, "--stop", first)[1])
    assert [record["text"] for record in records] == [text.partition(first)[0], text.partition(last)[0]]


def test_with_no_limit_an_answer_runs_to_its_end(job, llm):
    [record] = as_records(job([{"prompt": "Hi", "temperature": 50, "seed": 0}], "--json")[1])
    assert len(record["token_ids"]) > 64
    assert record["finish_reason"] == "stop"


def test_stderr_names_the_limit_that_cut_an_answer(cli, job, llm):
    err = job([{"prompt": "A"}, {"prompt": "B", "max_tokens": 2}, {"prompt": "C"}], "--max-new-tokens", 3)[2]
    assert "2 of 3 answers were cut at --max-new-tokens 3: Line 1 of p.jsonl, Line 3 of p.jsonl." in err
    assert "1 of 3 answers was cut at the prompt's own `max_tokens`: Line 2 of p.jsonl." in err
    code, _, err = cli("generate", "--prompt", "A", "--max-new-tokens", 3)
    assert (code, "warning: the answer was cut at --max-new-tokens 3." in err) == (0, True)


def test_a_model_with_no_tokenizer_takes_ids_and_stops_where_it_has_no_room(job, checkpoint):
    (checkpoint / "tokenizer.json").unlink()
    edit_config(checkpoint, max_position_embeddings=8, eos_token_id=None)
    flags = [{"token_ids": [1, 2, 3]}], "--model", checkpoint
    assert_one_error_line(*job(*flags), "It needs --json")
    _, out, err = job(*flags, "--json", "--max-new-tokens", 6)
    [record] = as_records(out)
    assert (len(record["token_ids"]), record["text"], record["finish_reason"]) == (5, None, "length")
    assert "cut at the end of the model's context of 8 tokens" in err
    assert "cut at the end of the KV cache of 4 tokens" in job(*flags, "--json", "--kv-cache-tokens", 4)[2]
    _, out, err = job(*flags, "--json", "--max-model-len", 5)
    assert (len(as_records(out)[0]["token_ids"]), "cut at --max-model-len 5." in err) == (2, True)


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        ({"prompt": "x" * 5000}, "Line 2 of p.jsonl: its "),
        ({"token_ids": []}, "Line 2 of p.jsonl: it is empty"),
        ({"token_ids": [1, 258]}, "Line 2 of p.jsonl: token ids must be from 0 to 257, got 258"),
        ({"prompt": "half an emoji \ud83d"}, "Line 2 of p.jsonl: "),
    ],
)
def test_a_prompt_that_the_model_cannot_take_is_refused_before_any_work(job, llm, entry, text):
    assert_one_error_line(*job([{"prompt": "ok"}, entry]), text)


def test_failed_prompts_give_valid_json_and_then_an_error(cli, job, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", "float16", tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.nan  # The token "!".
    save_file(tensors, folder / "model.safetensors")
    llm = LLM(folder, prefix_caching=False)
    monkeypatch.setattr("infiniops_jax.cli.generate.load_model", lambda flags, **_: llm)
    entries, flags = [{"prompt": "!"}, {"prompt": "A"}], ("--max-new-tokens", 1, "--no-chat-template")
    answer = llm.generate("A", max_new_tokens=1)[0].text

    code, out, err = job(entries, *flags, "--json")
    failed, sound = as_records(out)
    assert (code, failed["finish_reason"], sound["text"], sound["error"]) == (1, "error", answer, None)
    assert f"error: Line 1 of p.jsonl: {failed['error'].removesuffix('.')}." in err
    assert "1 of 2 prompts failed" in err
    assert job(entries, *flags)[:2] == (1, f"\n{answer}\n")
    assert cli("generate", "--prompt", "!", "--prompt", "A", *flags)[:2] == (1, f"\n{answer}\n")
    assert job(entries, *flags, "--output", "out.jsonl")[0] == 1
    assert len(as_records((tmp_path / "out.jsonl").read_text())) == 2

    assert "which the chat template leaves out" in job([{"prompt": "A", "tools": [{}]}], *flags)[2]


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def ctrl_c_in_the_collector():
    gc.callbacks.append(callback := lambda phase, _: phase == "start" and ctrl_c())
    gc.collect(0)
    gc.callbacks.remove(callback)
    time.sleep(20)  # Until the signal comes again.


@pytest.fixture
def in_main_thread():
    """Gives a function that has the main thread call an action, wherever it is."""
    previous = signal.getsignal(signal.SIGUSR1)

    def wrap(action):
        signal.signal(signal.SIGUSR1, lambda *_: action())
        return partial(signal.pthread_kill, threading.main_thread().ident, signal.SIGUSR1)

    yield wrap
    signal.signal(signal.SIGUSR1, previous)


def assert_the_short_answers_are_written(job, status):
    code, out, err = job(LONG_FIRST, "--max-new-tokens", 2, "--json")
    assert (code, [record["index"] for record in as_records(out)]) == (status, [1, 2])
    assert "2/3" in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("action", "status"),
    [(ctrl_c, 130), (ctrl_c_in_the_collector, 130), (partial(signal.raise_signal, signal.SIGTERM), 143)],
)
def test_all_that_finished_before_a_signal_is_written(job, llm, monkeypatch, in_main_thread, action, status):
    after_step(monkeypatch, llm, 20, in_main_thread(action), then_stall=True)
    assert_the_short_answers_are_written(job, status)


def test_all_that_finished_before_a_device_error_is_written(job, llm, monkeypatch):
    def read():
        raise RuntimeError("The device is gone.")

    after_step(monkeypatch, llm, 20, lambda: monkeypatch.setattr(llm._engine.runner, "read", read))
    assert_the_short_answers_are_written(job, 1)


def test_results_that_were_not_read_yet_are_written_and_keep_their_lines(job, llm, monkeypatch):
    flags = "--max-new-tokens", 1, "--no-chat-template"
    first, second = (result.text for result in llm.generate(["A", "B"], max_new_tokens=1))
    after_step(monkeypatch, llm, 20, ctrl_c, then_stall=True)  # The engine's thread takes this signal.
    monkeypatch.setattr(llm._thread, "_wake_the_ready", lambda call: None)
    assert job(LONG_FIRST, *flags)[:2] == (130, f"\n{first}\n{second}\n")


def test_ctrl_c_while_a_result_is_written_neither_drops_nor_repeats_it(job, llm, monkeypatch):
    dumps = json.dumps

    def interrupted_dumps(value, **options):
        if isinstance(value, dict) and "finish_reason" in value:
            ctrl_c()
        return dumps(value, **options)

    after_step(monkeypatch, llm, 20, then_stall=True)
    monkeypatch.setattr(json, "dumps", interrupted_dumps)
    code, out, _ = job(LONG_FIRST[::-1], "--max-new-tokens", 1, "--json")
    assert (code, [record["index"] for record in as_records(out)]) == (130, [0, 1])
