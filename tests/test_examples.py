import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax

from infiniops_jax.llama import LLM
from support.checkpoints import write_checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_kv_cache_step(capsys):
    runpy.run_path(str(EXAMPLES / "kv_cache_step.py"))
    assert capsys.readouterr().out == "output: (2, 1, 8, 64)\nchanged in place: True\n"


def test_llama_decode_gives_the_text_that_llm_gives(capsys, monkeypatch, checkpoint):
    monkeypatch.setattr(sys, "argv", ["llama_decode.py", "Hello", str(checkpoint)])
    runpy.run_path(str(EXAMPLES / "llama_decode.py"))
    (result,) = LLM(checkpoint).generate("Hello", max_new_tokens=24, ignore_eos=True)
    assert capsys.readouterr().out == f"Hello{result.text}\n"


def test_tensor_parallel_gives_the_text_of_one_device(capsys, monkeypatch, tmp_path):
    folder = write_checkpoint(tmp_path, "float32")
    monkeypatch.setattr(sys, "argv", ["tensor_parallel.py", "--size", "2", "--model", str(folder)])
    with jax.default_device(jax.devices("cpu")[0]):
        runpy.run_path(str(EXAMPLES / "tensor_parallel.py"))
        results = LLM(folder).generate(["The capital of France is", "Water boils at"], max_new_tokens=16)
    assert capsys.readouterr().out == "".join(f"{result.text}\n" for result in results)


def test_the_fused_decoder_is_one_run_and_gives_the_plain_one_s_tokens():
    done = subprocess.run(
        [sys.executable, EXAMPLES / "fused_decoder.py"], capture_output=True, text=True, check=True
    )
    plain, fused = re.findall(r"\[.*\]", done.stdout)
    assert plain == fused
    assert len(set(plain.split())) > 4
    assert re.findall(r"fuse: a run .* ends at (.*)", done.stderr) == ["`return`"]
