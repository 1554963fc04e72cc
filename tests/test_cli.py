import json
import os
import socket
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from infiniops_jax import providers
from infiniops_jax.llama import LLM
from support.checkpoints import edit_config, edit_json, write_checkpoint
from support.command_line import assert_one_error_line, json_fields


def test_generate_streams_the_answer_and_keeps_progress_off_stdout(cli, checkpoint):
    code, out, err = cli("generate", "--model", checkpoint, "--prompt", "Hi", "--max-new-tokens", 9)
    assert (code, out) == (
        0,
        LLM(checkpoint).chat([{"role": "user", "content": "Hi"}], max_new_tokens=9)[0].text + "\n",
    )
    assert "Compiling the decode step" in err
    assert "tokens/s" in err


def test_the_limits_of_a_step_reach_the_model(cli, checkpoint):
    flags = "--max-num-seqs", 9, "--max-num-batched-tokens", 8
    assert_one_error_line(*cli("generate", "--model", checkpoint, "--prompt", "Hi", *flags), "is 9, got 8")


def test_version(cli):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"infiniops-jax {project['version']}\n", "")


def test_the_revision_the_quantization_and_vllms_names_for_dtypes_reach_the_model(cli, monkeypatch):
    def refuse(model, **settings):
        raise ValueError(f"{model} {settings['revision']} {settings['dtype']} {settings['quantization']}")

    monkeypatch.setattr("infiniops_jax.cli.flags.LLM", refuse)
    assert_one_error_line(
        *cli("bench", "--model", "a/b", "--revision", "v2", "--dtype", "half"), "a/b v2 half"
    )
    assert_one_error_line(*cli("generate", "--prompt", "Hi", "--dtype", "float"), "None float None")
    assert_one_error_line(*cli("bench", "--quantization", "int4"), "None auto int4")


def test_bench(cli, checkpoint):
    code, out, _ = cli("bench", "--model", checkpoint, "--load-format", "dummy", "--batch-size", 2, "--json")
    assert code == 0
    assert json.loads(out)["prefill_tokens_per_s"] > 0
    assert json.loads(out)["decode_tokens_per_s"] > 0


def test_bench_times_greedy_decoding_whatever_the_checkpoint_asks_for(cli, checkpoint):
    """Each of these values would be refused if it were used."""
    edit_json(checkpoint / "generation_config.json", do_sample=True, temperature=-1, repetition_penalty=-1)
    assert cli("bench", "--model", checkpoint, "--input-len", 1, "--output-len", 1)[0] == 0
    outcome = cli("generate", "--model", checkpoint, "--prompt", "Hi")
    assert_one_error_line(*outcome, f"generation_config.json of '{checkpoint}': `temperature` must be")


def test_info_says_why_a_provider_is_missing_and_checks_the_others(cli):
    code, out, _ = cli("info", "--json", "--check")
    facts = json.loads(out)
    assert (code, facts["problems"]) == (0, [])
    assert facts["providers"]["cpu"]["instruction_set"] in ("baseline", "avx2", "avx512", "avx512bf16")
    assert ("gemm" in facts["operators"]["built"], facts["operators"]["pruned"]) == (True, [])
    assert all(provider["available"] or provider["reason"] for provider in facts["providers"].values())


def test_a_missing_provider_gives_its_reason(cli, monkeypatch):
    monkeypatch.setattr(providers.FLASH_ATTN, "missing", "this test took it away")
    assert "flash_attn  missing: this test took it away" in cli("info")[1]
    outcome = cli("bench", "--implementation", "flash_attn")
    assert_one_error_line(*outcome, "flash_attn provider cannot run here: this test took it away")


@pytest.mark.attention
@pytest.mark.providers("flash_attn")
def test_flash_attn_generates_and_is_checked(implementation, cli, tmp_path):
    folder = write_checkpoint(tmp_path, "float16", head_dim=64)
    flags = "--prompt", "A", "--json", "--no-chat-template", "--max-new-tokens", 64
    code, out, _ = cli("generate", "--model", folder, *flags, "--implementation", implementation)
    [expected] = LLM(folder, implementation=implementation).generate("A", max_new_tokens=64)
    assert (code, json.loads(out)) == (0, {"index": 0, **json_fields(expected)})
    before = providers.FLASH_ATTN.module.handler_calls()
    assert cli("info", "--check")[0] == 0
    assert providers.FLASH_ATTN.module.handler_calls() > before


def test_the_check_fails_on_a_wrong_kernel(cli, monkeypatch):
    from infiniops_jax._primitive import factory

    right = providers.CPU.run
    monkeypatch.setattr(
        providers.CPU, "run", lambda call: [r + 1 if call.operator == "gemm" else r for r in right(call)]
    )
    monkeypatch.setattr(factory, "_jitted", factory._jitted.__wrapped__)  # Or it would reuse right ones.
    code, out, _ = cli("info", "--check")
    assert code == 1
    assert "gemm on cpu:0 disagrees" in out.replace("TFRT_CPU_", "cpu:")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "required"),
        (["generate"], "--prompt"),
        (["generate", "--prompt", "Hi", "--top-p", "2"], "--top-p must be above 0 and at most 1, got 2"),
        (["generate", "--prompts-file", "nowhere.txt"], "No such file or directory: 'nowhere.txt'"),
        (["generate", "--prompt", "Hi", "--format", "csv"], "--format describes a --prompts-file"),
        (["generate", "--prompt", "Hi", "--output", "."], "--output must be a regular file, got '.'"),
        (["generate", "--prompt", "Hi", "--colour"], "unrecognized arguments: --colour"),
        (["generate", "--prompt", "Hi", "--max-new-tokens", "-3"], "an integer of 0 or more, got '-3'"),
        (["generate", "--prompt", "Hi", "--model", "./nowhere"], "'./nowhere' is not a folder"),
    ],
)
def test_a_bad_flag_gives_one_line(cli, arguments, text):
    assert_one_error_line(*cli(*arguments), text)


def test_too_little_memory_gives_one_line(cli, checkpoint):
    edit_config(checkpoint, vocab_size=10**11)
    outcome = cli("bench", "--model", checkpoint, "--load-format", "dummy")
    assert_one_error_line(*outcome, "too little device memory. The weights need 19200.00 GB")


def generate_from_hub(port, tmp_path):
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
        "JAX_PLATFORMS": "cpu",
    }
    code = "import sys; from infiniops_jax.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "generate", "--prompt", "Hi", "--model", "some/model"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def test_an_unreachable_hub_gives_one_line(tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        outcome = generate_from_hub(not_listening.getsockname()[1], tmp_path)
    assert_one_error_line(*outcome, "Cannot reach http://127.0.0.1")


def test_a_model_that_the_hub_lacks_gives_one_line(tmp_path):
    class NotFound(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outcome = generate_from_hub(server.server_port, tmp_path)
        server.shutdown()
    assert_one_error_line(*outcome, "the hub has no config.json for it (HTTP 404)")
