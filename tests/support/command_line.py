import functools
import json
import signal
from contextlib import contextmanager

from infiniops_jax.llama import LLM
from support.checkpoints import TEMPLATE, edit_json, write_checkpoint


def assert_one_error_line(code, out, err, text):
    lines = [line for line in err.splitlines() if not line.startswith("Loading ")]
    assert (code != 0, out, len(lines)) == (True, "", 1), err
    assert text in lines[0]


def as_records(text):
    """Parses JSON Lines as strictly as other languages do."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def write_jsonl(path, entries):
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    return path


@functools.cache
def _shared_llm(folder):
    write_checkpoint(folder, "float16")
    tools = "{% for tool in tools or [] %}{{ tool.name }};{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=tools + TEMPLATE)
    return LLM(folder, prefix_caching=False)


def use_shared_llm(monkeypatch, tmp_path_factory):
    """Makes `generate` run on one small model, whose steps a process compiles only once."""
    llm = _shared_llm(tmp_path_factory.getbasetemp() / "shared_cli_model")
    monkeypatch.setattr("infiniops_jax.cli.generate.load_model", lambda flags: llm)
    return llm


@contextmanager
def handling_ctrl_c():
    """A test run that was started in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def after_step(monkeypatch, llm, step, action):
    """Calls `action` inside the engine, before the results of that step have been handed on."""
    advance, steps = llm._engine.advance, iter(range(1, 10**6))

    def advance_and_act():
        advance()
        if next(steps) == step:
            action()

    monkeypatch.setattr(llm._engine, "advance", advance_and_act)
