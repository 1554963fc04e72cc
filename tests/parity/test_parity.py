"""Our tokens and log-probabilities against transformers'."""

import json
import os
from pathlib import Path

import pytest
import transformers
from measures import assert_16_bit_bound, assert_same_tokens, device_of, generate, load, random_prompts
from models import SMOLLM, drop_tensors, make_model, smollm_prompts

from infiniops_jax.llama import LLM
from support.checkpoints import edit_config

pytestmark = pytest.mark.providers("cpu", "cuda", "flash_attn")
on_cpu = pytest.mark.providers("cpu")


@on_cpu
@pytest.mark.large
def test_smollm_gives_the_same_tokens(implementation):
    prompts = smollm_prompts()[:5]
    assert max(map(len, prompts)) > 500
    assert_same_tokens(load(SMOLLM, "float32"), prompts, generate(SMOLLM, "float32", implementation, prompts))


@on_cpu
@pytest.mark.large
def test_smollm_gets_the_same_chat_prompt(implementation):
    chat = [{"role": "user", "content": "Grüße! What is 2 + 2?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        chat, add_generation_prompt=True
    )
    # With the prefix cache, the second call would sum in another order.
    llm = LLM(SMOLLM, implementation=implementation, prefix_caching=False)
    assert llm.tokenizer.apply_chat_template(chat) == prompt["input_ids"]
    assert llm.chat(chat, max_new_tokens=64) == llm.generate([prompt["input_ids"]], max_new_tokens=64)


@on_cpu
@pytest.mark.parametrize("name", ["qwen3", "sliding", "llama3", "linear-rope"])
def test_small_models_give_the_same_tokens(implementation, tmp_path, rng, name):
    folder, prompts = make_model(name, tmp_path), random_prompts(rng, 1, 30, 520)
    assert_same_tokens(load(folder, "float32"), prompts, generate(folder, "float32", implementation, prompts))


@on_cpu
@pytest.mark.parametrize(
    ("name", "switched_off", "unused"),
    [
        ("qwen3", {"model_type": "llama", "architectures": None}, r"[qk]_norm"),
        ("qwen3", {"attention_bias": False}, r"self_attn.*bias"),
        ("llama3", {"mlp_bias": False}, r"mlp.*bias"),
        ("llama3", {"rope_parameters": {"rope_theta": 500000.0}}, None),
        ("linear-rope", {"rope_parameters": None}, None),
    ],
)
def test_the_comparison_sees_a_feature_that_is_switched_off(
    implementation, tmp_path, rng, name, switched_off, unused
):
    folder, prompts = make_model(name, tmp_path), random_prompts(rng, 100)
    reference = load(folder, "float32")
    edit_config(folder, **switched_off)
    drop_tensors(folder, unused)
    results = generate(folder, "float32", implementation, prompts)
    with pytest.raises(AssertionError):
        assert_same_tokens(reference, prompts, results)


@pytest.mark.large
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
