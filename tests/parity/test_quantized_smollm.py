"""SmolLM2-360M, quantised from start to end by auto-round, and by us."""

import subprocess
import sys

import pytest
from measures import assert_same_tokens, generate, load
from models import smollm_prompts
from safetensors.torch import load_file

from infiniops_jax.llama import LLM

pytestmark = [pytest.mark.large, pytest.mark.providers("cpu")]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# A word that any sensible answer has, and that the question lacks.
ANSWERS = {
    "What is the capital of France?": "paris",
    "Which planet is the largest in the solar system?": "jupiter",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Which two elements is water made of? Answer in one sentence.": "hydrogen",
}
AWQ_PARTS = "qweight", "qzeros", "scales"
# Round to nearest, which needs no data. A process of its own gives back the memory that it takes.
WRITER = """
from auto_round import AutoRound

writer = AutoRound({model!r}, iters=0, disable_opt_rtn=True, device_map="cpu", **{options!r})
writer.quantize_and_save({folder!r}, format={form!r})
"""


def written(folder, form, **options):
    script = WRITER.format(model=MODEL, options=options, folder=str(folder), form=form)
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    (config,) = folder.glob("*/config.json")
    assert "quantization_config" in config.read_text()
    return config.parent


def assert_sensible(llm):
    for question, word in ANSWERS.items():
        # auto-round adds `do_sample` to generation_config.json.
        (result,) = llm.chat([{"role": "user", "content": question}], max_new_tokens=200, temperature=0)
        print(question, result.text)
        assert word in result.text.lower()
        assert result.finish_reason == "stop"


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("auto_gptq", {"scheme": "W4A16", "group_size": 64}),
        ("fp8", {"scheme": "FP8_BLOCK"}),
    ],
)
def test_a_checkpoint_from_auto_round_answers_sensibly(implementation, tmp_path, form, options):
    assert_sensible(LLM(written(tmp_path, form, **options), implementation=implementation))


def test_an_awq_checkpoint_from_auto_round_gives_the_same_tokens(implementation, tmp_path):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    folder = written(tmp_path, "auto_awq", scheme="W4A16", group_size=32, sym=False)
    tensors = {key: t for path in folder.glob("*.safetensors") for key, t in load_file(path).items()}
    reference = load(MODEL, "float32")
    for key, parameter in reference.named_parameters():
        if key.endswith("_proj.weight"):
            values, zeros, scales = (tensors[key.removesuffix("weight") + part] for part in AWQ_PARTS)
            parameter.data.copy_(dequantize_gemm(values, zeros, scales.float(), 4, 32).T)
    prompts = smollm_prompts()[:3]
    assert_same_tokens(reference, prompts, generate(folder, "float32", implementation, prompts, 24))


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_a_model_quantised_while_loading_answers_sensibly(implementation, quantization):
    assert_sensible(LLM(MODEL, implementation=implementation, quantization=quantization))
