import runpy
import sys
from pathlib import Path

from infiniops_jax.llama import LLM

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_kv_cache_step(capsys):
    runpy.run_path(str(EXAMPLES / "kv_cache_step.py"))
    assert capsys.readouterr().out == "output: (2, 1, 8, 64)\nchanged in place: True\n"


def test_llama_decode_gives_the_text_that_llm_gives(capsys, monkeypatch, checkpoint):
    monkeypatch.setattr(sys, "argv", ["llama_decode.py", "Hello", str(checkpoint)])
    runpy.run_path(str(EXAMPLES / "llama_decode.py"))
    (result,) = LLM(checkpoint).generate("Hello", max_new_tokens=24, ignore_eos=True)
    assert capsys.readouterr().out == f"Hello{result.text}\n"
