"""`generate --prompts-file`."""

import io
import json
import signal
import subprocess
import sys

import pytest

from infiniops_jax.cli.prompts_file import read_prompts
from infiniops_jax.llama import LLM
from infiniops_jax.llama.prompts import Chat
from support.checkpoints import edit_config
from support.command_line import assert_one_error_line

LINES = ["Grüße, 世界", " two  spaces ", "a\u2028b\x0cc"]
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]


def test_a_jsonl_file_gives_the_results_of_llm_in_its_order(cli, checkpoint, tmp_path):
    entries = [{"prompt": "Hi", "id": 7}, {"messages": CHAT}, {"token_ids": [5, 6], "prompt": None}]
    (path := tmp_path / "job.JSONL").write_text("\n\n".join(map(json.dumps, entries)))
    flags = "--temperature", 0.8, "--top-k", 30, "--top-p", 0.9, "--seed", 4, "--max-new-tokens", 20
    more = "--stop", "a", "--stop", "P", "--kv-cache-dtype", "fp8", "--json"
    code, out, err = cli("generate", "--model", checkpoint, "--prompts-file", path, *flags, *more)

    llm = LLM(checkpoint, kv_cache_dtype="fp8")
    prompts = [llm._tokenizer.encode_chat(chat, {}) for chat in ([{"role": "user", "content": "Hi"}], CHAT)]
    options = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "seed": 4, "max_new_tokens": 20}
    results = llm.generate([*prompts, [5, 6]], stop=["a", "P"], **options)
    assert (code, [json.loads(line) for line in out.splitlines()]) == (0, [vars(r) for r in results])
    assert "3/3" in err


def test_stdin_gives_a_text_for_each_line(cli, checkpoint, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One\nTwo\n")))
    code, out, _ = cli("generate", "--model", checkpoint, "--prompts-file", "-", "--no-chat-template")
    assert (code, out) == (0, "".join(f"{r.text}\n" for r in LLM(checkpoint).generate(["One", "Two"])))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("newline", "ending"), [("\r\n", "\n"), ("\r", ""), ("\n", "\n\n \n")])
def test_files_as_people_save_them_read_the_same(tmp_path, encoding, newline, ending):
    objects = [json.dumps({"prompt": line}, ensure_ascii=False) for line in LINES]
    for name, lines in {"prompts.txt": LINES, "prompts.jsonl": objects}.items():
        (tmp_path / name).write_text("\n".join(lines) + ending, encoding, newline=newline)
        assert list(read_prompts(str(tmp_path / name)).values()) == LINES


def test_objects_in_a_text_file_get_a_warning(tmp_path):
    (path := tmp_path / "job.jsonl.txt").write_text(json.dumps({"messages": CHAT}))
    with pytest.warns(UserWarning, match="read as lines of text"):
        assert not isinstance(*read_prompts(str(path)).values(), Chat)


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("p.txt", b"ok\n \nok\n", "Line 2 of p.txt: it is empty"),
        ("p.txt", b"\r\n", "p.txt holds no prompts"),
        ("p.txt", "ok\r\nok\r\nété".encode("cp1252"), "Line 3 of p.txt: the byte 0xe9 is not utf-8"),
        (
            "p.txt",
            b"ok\n" + b"x" * 90,
            "Line 2 of p.txt: its 108 tokens leave no room for another in the KV cache of 50",
        ),
        ("p.jsonl", b'{"prompt": "ok"}\n\n{"prompt": ""}', "Line 3 of p.jsonl: it is empty"),
        ("p.jsonl", b'{"token_ids": []}', "Line 1 of p.jsonl: it is empty"),
        (
            "p.jsonl",
            b'\n{"token_ids": [1, 258]}',
            "Line 2 of p.jsonl: token ids must be from 0 to 257, got 258",
        ),
        ("p.jsonl", b'{"token_ids": [1, true]}', "`token_ids` must be a list of integers, got [1, true]"),
        ("p.jsonl", b'{"prompt": ["a"]}', '`prompt` must be text, got ["a"]'),
        ("p.jsonl", b'{"messages": "Hi"}', "`messages` must be a list of objects with a role"),
        ("p.jsonl", b'{"text": "Hi"}', "just one of prompt, messages, token_ids"),
        ("p.jsonl", b'{"prompt": "a", "token_ids": [1]}', "just one of prompt, messages, token_ids"),
        ("p.jsonl", b'{"prompt": "ok"}\n{"prompt": "cut', "Line 2 of p.jsonl: it must be one JSON object"),
    ],
)
def test_a_bad_line_is_refused_before_any_work(cli, checkpoint, tmp_path, monkeypatch, name, content, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    outcome = cli("generate", "--model", checkpoint, "--prompts-file", name, "--kv-cache-tokens", 50)
    assert_one_error_line(*outcome, text)


def test_a_model_with_no_tokenizer_takes_ids_and_stops_at_the_end_of_its_context(cli, checkpoint, tmp_path):
    (checkpoint / "tokenizer.json").unlink()
    edit_config(checkpoint, max_position_embeddings=8, eos_token_id=None)
    (path := tmp_path / "ids.jsonl").write_text('{"token_ids": [1, 2, 3]}')
    assert_one_error_line(*cli("generate", "--model", checkpoint, "--prompts-file", path), "It needs --json")
    result = json.loads(cli("generate", "--model", checkpoint, "--prompts-file", path, "--json")[1])
    assert (len(result["token_ids"]), result["text"], result["finish_reason"]) == (5, None, "length")


def test_results_are_written_as_they_are_ready_and_stay_after_ctrl_c(checkpoint, tmp_path):
    (path := tmp_path / "many.txt").write_text("".join(f"Prompt {index}\n" for index in range(20_000)))
    # A job that was started in the background inherits an ignored SIGINT.
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from infiniops_jax.cli import main; sys.exit(main())"
    flags = "generate", "--model", checkpoint, "--prompts-file", path, "--json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, *flags], cwd=tmp_path, text=True, **pipes) as job:
        lines = [job.stdout.readline() for _ in range(3)]
        job.send_signal(signal.SIGINT)
        lines += job.stdout.readlines()
        assert "Traceback" not in job.stderr.read()
    assert job.returncode == 130
    assert 3 <= len(lines) < 20_000
    assert all(json.loads(line)["token_ids"] for line in lines)
