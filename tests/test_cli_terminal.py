"""What `generate` shows on a terminal."""

import logging
import os
import pty
import re
import signal
import subprocess
import sys
import tomllib
import tty
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.command_line import after_step, handling_ctrl_c, use_shared_llm

CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
RANDOM_BYTES = "--temperature", 50, "--seed", 0, "--max-new-tokens", 100


@pytest.fixture
def llm(monkeypatch, tmp_path_factory):
    return use_shared_llm(monkeypatch, tmp_path_factory)


def read_all(descriptor):
    content = b""
    with suppress(OSError):  # How Linux says that the other end has closed.
        while chunk := os.read(descriptor, 4096):
            content += chunk
    os.close(descriptor)
    return content.decode()


@pytest.fixture
def screen(cli):
    """Runs the command with stdout and stderr on one pseudo-terminal, and gives all that reached it."""

    def run(*arguments):
        reader, writer = pty.openpty()
        tty.setraw(writer)
        with ThreadPoolExecutor() as pool, open(writer, "w", buffering=1, encoding="utf-8") as terminal:
            shown = pool.submit(read_all, reader)
            with redirect_stdout(terminal), redirect_stderr(terminal):
                cli(*arguments)
        return shown.result()

    return run


def spelled_out(text):
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def test_a_models_control_characters_are_spelled_out_but_a_pipe_gets_them(cli, screen, llm, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    text = llm.chat(chat, temperature=50, seed=0, max_new_tokens=100)[0].text
    assert len(set(CONTROL.findall(text))) > 3
    (path := tmp_path / "p.txt").write_text("Hi")
    for source in (("--prompt", "Hi"), ("--prompts-file", path)):
        assert cli("generate", *source, *RANDOM_BYTES)[1] == f"{text}\n"
        assert f"{spelled_out(text)}\n" in screen("generate", *source, *RANDOM_BYTES)


def test_a_files_escape_sequences_are_spelled_out_in_an_error(screen, tmp_path):
    (path := tmp_path / "p.jsonl").write_text(r'{"\u001b]0;title\u0007\u009b2J": 1}')
    shown = screen("generate", "--prompts-file", path)
    assert (r"\x1b]0;title\x07\x9b2J" in shown, CONTROL.search(shown)) == (True, None)


def test_log_lines_wait_for_the_end_of_a_streamed_answer(cli, screen, llm, monkeypatch):
    def log():
        logging.getLogger("infiniops_jax.llama").info("Compiling a step")
        warnings.warn("Take care", stacklevel=1)

    answer = spelled_out(cli("generate", "--prompt", "Hi", *RANDOM_BYTES)[1])
    after_step(monkeypatch, llm, 20, log)
    shown = screen("generate", "--prompt", "Hi", *RANDOM_BYTES)
    assert f"{answer}Compiling a step\ninfiniops-jax: warning: Take care\n" in shown


def test_a_write_that_blocks_does_not_raise_the_reported_rate(cli, llm, monkeypatch):
    """The engine runs on meanwhile. The clock stands still but for the 10 seconds of that write."""
    clock = SimpleNamespace(perf_counter=lambda: 1)

    def write(text):
        if text:
            clock.perf_counter = lambda: 11

    monkeypatch.setattr("infiniops_jax.cli.generate.time", clock)
    monkeypatch.setattr("infiniops_jax.cli.terminal.write", write)
    assert "[100 tokens, 9.9 tokens/s]" in cli("generate", "--prompt", "Hi", *RANDOM_BYTES)[2]


def test_several_answers_have_headings(screen, llm, tmp_path, monkeypatch):
    shown = screen("generate", "--prompt", "One", "--prompt", "Two\x1b[2J\nlines", "--max-new-tokens", 2)
    assert re.findall("==> (.*) <==\n", shown) == ["Prompt 0: One", r"Prompt 1: Two\x1b[2J lines"]
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text(f"One\n\n{'x' * 51}")
    shown = screen("generate", "--prompts-file", "p.txt", "--max-new-tokens", 2)
    assert re.findall("==> (.*) <==\n", shown) == ["Line 1 of p.txt: One", f"Line 3 of p.txt: {'x' * 47}..."]
    assert "==>" not in screen("generate", "--prompt", "One", "--max-new-tokens", 2)


def test_samples_have_headings_and_logprobs_have_tables(screen, llm):
    flags = "--prompt", "Hi", "--no-chat-template", "--max-new-tokens", 1, "--logit-bias", "0=100"
    shown = screen("generate", *flags, "--n", 2, "--top-logprobs", 1)
    assert re.findall("==> (.*) <==\n!\n", shown) == ["Prompt 0 (sample 0): Hi", "Prompt 0 (sample 1): Hi"]
    (result,) = llm.generate("Hi", max_new_tokens=1, logit_bias={0: 100}, prompt_logprobs=True)
    assert len(re.findall(rf"of the answer:\n +{result.logprobs[0]:.3f}  '!' +best: \S+ -\d", shown)) == 2
    _, first, second = result.prompt_logprobs
    table = rf"!\nLog-probabilities of the prompt:\n +'<s>'\n +{first:.3f}  'H'\n +{second:.3f}  'i'\n"
    assert re.search(table, screen("generate", *flags, "--prompt-logprobs"))


def test_a_pipe_gets_no_headings_and_stderr_says_when_an_answer_has_several_lines(cli, llm, tmp_path):
    (path := tmp_path / "p.jsonl").write_text('{"prompt": "A", "max_tokens": 600, "ignore_eos": true}\n"B"')
    _, out, err = cli("generate", "--prompts-file", path, *RANDOM_BYTES)
    assert ("==>" in out, out.count("\n") > 2) == (False, True)
    assert "written on several lines" in err


def test_ctrl_c_lets_a_download_clean_up(cli, monkeypatch):
    def download(*_, **__):
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            print("Removed the partial file")

    monkeypatch.setattr("infiniops_jax.cli.flags.LLM", download)
    with handling_ctrl_c():
        signal.signal(signal.SIGINT, lambda *_: pytest.fail("The launcher's handler would exit at once."))
        assert cli("generate", "--prompt", "Hi")[:2] == (130, "Removed the partial file\n")


@pytest.mark.parametrize("module", ["infiniops_jax", "jaxlib"])
def test_ctrl_c_during_an_import_prints_nothing(tmp_path, module):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    script = f"""
import pkgutil, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class CtrlC:
    def find_spec(name, *_):
        if name == "{module}":
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, CtrlC)
sys.exit(pkgutil.resolve_name("{project["scripts"]["infiniops-jax"]}")())
"""
    done = subprocess.run([sys.executable, "-c", script, "info"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")
