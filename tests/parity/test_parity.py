"""Our tokens and log-probabilities against transformers'. docs/development.md defines both measures."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from models import SMOLLM, make_model, smollm_prompts

from infiniops_jax.llama import LLM
from support.checkpoints import edit_config

pytestmark = pytest.mark.providers("cpu", "cuda", "flash_attn")
on_cpu = pytest.mark.providers("cpu")

NEW_TOKENS = 64
# Summing in another order moves these models' log-probabilities by up to 3e-5.
FLOAT32_TOLERANCE = 2e-4


def load(model, dtype, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device)


def device_of(implementation):
    return "cpu" if implementation == "cpu" else "cuda"


def random_prompts(rng, *lengths):
    return [rng.integers(1000, size=length).tolist() for length in lengths]


def generate(model, dtype, implementation, prompts):
    llm = LLM(model, dtype=dtype, implementation=implementation, prefix_caching=False)
    return llm.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True)


def assert_same_tokens(reference, prompts, results):
    reference.generation_config.eos_token_id = None
    options = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt])
        theirs = reference.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **options
        )
        assert result.token_ids == theirs.sequences[0, len(prompt) :].tolist()
        error = abs(torch.cat(theirs.logits).log_softmax(-1).amax(-1).numpy() - result.logprobs).max()
        print(f"{len(prompt)} prompt tokens: log-probabilities differ by up to {error:.1e}")
        assert error <= FLOAT32_TOLERANCE


def score(reference, prompts, results):
    scores = []
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor(prompt + result.token_ids, device=reference.device)
        with torch.no_grad():
            logits = reference(tokens[None, :-1], logits_to_keep=NEW_TOKENS).logits[0]
        scores.append(logits.float().log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0].tolist())
    return np.array(scores)


def assert_16_bit_bound(model, dtype, implementation, prompts):
    results = generate(model, dtype, implementation, prompts)
    exact, theirs = (
        score(load(model, name, device_of(implementation)), prompts, results) for name in ("float32", dtype)
    )
    assert exact.size >= 500
    our_error = abs(np.array([result.logprobs for result in results]) - exact).mean()
    their_error = abs(theirs - exact).mean()
    print(f"mean error {our_error:.2e}, which is {our_error / their_error:.2f} of transformers'")
    assert our_error <= 1.25 * their_error


@on_cpu
def test_smollm_gives_the_same_tokens(implementation):
    prompts = smollm_prompts()[:5]
    assert max(map(len, prompts)) > 500
    assert_same_tokens(load(SMOLLM, "float32"), prompts, generate(SMOLLM, "float32", implementation, prompts))


@on_cpu
def test_smollm_gets_the_same_chat_prompt(implementation):
    chat = [{"role": "user", "content": "Grüße! What is 2 + 2?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        chat, add_generation_prompt=True
    )
    llm = LLM(SMOLLM, implementation=implementation)
    assert llm.chat(chat) == llm.generate([prompt["input_ids"]])


@on_cpu
@pytest.mark.parametrize("name", ["qwen3", "llama3", "linear-rope"])
def test_small_models_give_the_same_tokens(implementation, tmp_path, rng, name):
    folder, prompts = make_model(name, tmp_path), random_prompts(rng, 1, 30, 520)
    assert_same_tokens(load(folder, "float32"), prompts, generate(folder, "float32", implementation, prompts))


@on_cpu
@pytest.mark.parametrize(
    ("name", "switched_off"),
    [
        ("qwen3", {"model_type": "llama"}),  # The head norms.
        ("qwen3", {"attention_bias": False}),
        ("llama3", {"mlp_bias": False}),
        ("llama3", {"rope_parameters": {"rope_theta": 500000.0}}),
        ("linear-rope", {"rope_parameters": None}),
    ],
)
def test_the_comparison_sees_a_feature_that_is_switched_off(
    implementation, tmp_path, rng, name, switched_off
):
    folder, prompts = make_model(name, tmp_path), random_prompts(rng, 100)
    reference = load(folder, "float32")
    edit_config(folder, **switched_off)
    results = generate(folder, "float32", implementation, prompts)
    with pytest.raises(AssertionError):
        assert_same_tokens(reference, prompts, results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_real_text_on_real_weights_keeps_the_16_bit_bound(implementation, dtype):
    cut = os.environ.get("INFINIOPS_CUT_CHECKPOINT")
    prompts = json.loads(Path(cut, "prompts.json").read_text()) if cut else smollm_prompts()
    assert_16_bit_bound(cut or SMOLLM, dtype, implementation, prompts)


@pytest.mark.parametrize("name", ["qwen3", "1B"])
def test_random_models_keep_the_16_bit_bound(implementation, tmp_path, rng, name):
    if (implementation, name) == ("cpu", "1B"):
        pytest.skip("too large for a CPU")
    prompts = random_prompts(rng, 1, 5, 16, 33, 70, 128, 300, 520)
    assert_16_bit_bound(
        make_model(name, tmp_path, device_of(implementation)), "bfloat16", implementation, prompts
    )
