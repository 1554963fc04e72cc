import functools
import json
import signal
import time
from contextlib import contextmanager

from infiniops_jax.llama import LLM
from support.checkpoints import TEMPLATE, edit_json, write_checkpoint


def assert_one_error_line(code, out, err, text):
    lines = [line for line in err.splitlines() if not line.startswith("Loading ")]
    assert (code != 0, out, len(lines)) == (True, "", 1), err
    assert text in lines[0]


def json_fields(result):
    """Those that docs/command-line.md lists."""
    return {name: vars(result)[name] for name in ("token_ids", "text", "logprobs", "finish_reason", "error")}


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
    monkeypatch.setattr("infiniops_jax.cli.generate.load_model", lambda flags, **_: llm)
    return llm


@contextmanager
def handling_ctrl_c():
    """A test run that was started in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def after_step(monkeypatch, llm, step, action=lambda: None, then_stall=False):
    """Holds the engine after that step until the command has read all there is, and then calls `action`.

    `action` runs on the engine's thread. With `then_stall`, the engine takes no further step.
    """
    take_step, steps_taken, has_acted = llm._engine.step, 0, False

    def held_step():
        nonlocal steps_taken, has_acted
        if steps_taken == step and not has_acted and llm._thread._waiters:
            has_acted = True
            action()
        if steps_taken == step and (then_stall or not has_acted):
            time.sleep(0.001)
            return []
        steps_taken += 1
        return take_step()

    def finish_earlier_steps():
        """A GPU has several in flight when a call ends, and they must not be counted."""
        while llm._engine._in_flight:
            take_step()

    llm._thread.run(finish_earlier_steps)
    monkeypatch.setattr(llm._engine, "step", held_step)
