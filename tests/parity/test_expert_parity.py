"""The mixtures of experts against transformers: their tokens, their gradients, and what they save."""

import functools

import jax
import numpy as np
import pytest
import torch
import transformers
from made_families import EXPERT_SETTINGS, make_family
from measures import assert_as_close, assert_same_tokens, device_of, generate, load, random_prompts
from quantized_models import make_twins
from safetensors.torch import load_file

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.llama import LLM, PackedKV
from infiniops_jax.models.families import read_model
from support.checkpoints import edit_config

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]
on_a_gpu_too = pytest.mark.providers("cpu", "cuda")
large = functools.partial(pytest.param, marks=pytest.mark.large)

NEW = 16
FAMILIES = ["qwen3_moe", "mixtral", "granitemoe"]
LENGTHS = 33, 40, 48, 55, 64, 70, 128, 200


def assert_gives_tokens(folder, reference, rng, size):
    prompts = random_prompts(rng, 33, 90)
    results = generate(folder, "float32", "cpu", prompts, NEW, tensor_parallel_size=size)
    assert len(set(results[0].token_ids + results[1].token_ids)) > 4
    assert_same_tokens(load(reference, "float32"), prompts, results)


QUICK = [("qwen3_moe", True, 1), ("qwen3_moe-mixed", False, 4), ("mixtral", True, 2), ("granitemoe", True, 1)]
EVERY = [(name, hub, size) for name in EXPERT_SETTINGS for hub in (True, False) for size in (1, 2, 4)]


@pytest.mark.parametrize(
    ("name", "hub_names", "size"), [case if case in QUICK else large(*case) for case in EVERY]
)
def test_a_family_gives_the_same_tokens(tmp_path, rng, name, hub_names, size):
    folder = make_family(name, tmp_path, hub_names=hub_names)
    is_stacked = any(key.endswith("gate_up_proj") for key in load_file(folder / "model.safetensors"))
    assert is_stacked != hub_names
    assert_gives_tokens(folder, folder, rng, size)


@torch.no_grad()
def route_without_ties(body):
    """Each token ranks the experts with wide gaps, in channels that routers read and no branch writes."""
    count, embedding = body.config.num_local_experts, body.embed_tokens.weight
    ranks = torch.rand(len(embedding), count).argsort(-1)
    embedding[:, :count] = (ranks / count - 0.5) * 4 / getattr(body.config, "embedding_multiplier", 1)
    for key, parameter in body.named_parameters():
        if key.endswith(("o_proj.weight", "o_proj.bias", "down_proj.weight")):
            parameter[:count] = 0
        elif key.endswith("experts.down_proj"):
            parameter[:, :count] = 0
        elif key.endswith("post_attention_layernorm.weight"):
            parameter[:count] = 1
        elif key.endswith(("gate.weight", "router.weight")):
            parameter.copy_(torch.eye(*parameter.shape)[torch.randperm(count)])


def assert_bound(folder, reference, dtype, implementation, rng, average=np.mean):
    prompts = random_prompts(rng, *LENGTHS)
    results = generate(folder, dtype, implementation, prompts)
    exact, theirs = (load(reference, each, device_of(implementation)) for each in ("float32", dtype))
    assert_as_close(exact, theirs, prompts, results, average)


@on_a_gpu_too
@pytest.mark.parametrize("name", ["qwen3_moe", *map(large, ["qwen3_moe-mixed", "mixtral", "granitemoe"])])
def test_a_family_keeps_the_16_bit_bound(implementation, tmp_path, rng, name):
    """A few flipped experts would make up most of the mean error, so here none can flip."""
    folder = make_family(name, tmp_path, route_without_ties)
    assert_bound(folder, folder, "bfloat16", implementation, rng)


@on_a_gpu_too
@pytest.mark.large
@pytest.mark.parametrize("name", FAMILIES)
def test_with_near_ties_the_median_error_keeps_it(implementation, tmp_path, rng, name):
    folder = make_family(name, tmp_path)
    assert_bound(folder, folder, "bfloat16", implementation, rng, np.median)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "family", "size"),
    [
        ("awq", "mixtral", 1),
        ("awq", "qwen3_moe", 4),
        ("gptq-symmetric", "qwen3_moe", 2),
        ("gptq-desc-act", "qwen3_moe", 1),
        ("gptq-v2-desc-act", "mixtral", 4),
        ("gptq-whole-rows", "mixtral", 2),
        ("gptq", "granitemoe", 1),  # Its stacked experts stay plain.
        ("qwen3-fp8", "qwen3_moe", 1),
        ("qwen3-fp8", "qwen3_moe", 4),
    ],
)
def test_a_quantised_checkpoint_gives_the_same_tokens(tmp_path, rng, name, family, size):
    twins = make_twins(name, family, tmp_path, **({"moe_intermediate_size": 384} if "qwen" in family else {}))
    assert_gives_tokens(*twins, rng, size)


@on_a_gpu_too
@pytest.mark.large
@pytest.mark.parametrize(("name", "dtype"), [("awq", "float16"), ("gptq-symmetric", "bfloat16")])
def test_quantised_experts_keep_the_bound_on_the_median_error(implementation, tmp_path, rng, name, dtype):
    twins = make_twins(name, "qwen3_moe", tmp_path, moe_intermediate_size=128)
    assert_bound(*twins, dtype, implementation, rng, np.median)


@pytest.mark.parametrize(
    ("name", "size"), [large("granitemoe", 2), ("qwen3_moe-mixed", 1), large("mixtral", 4)]
)
def test_transformers_loads_the_saved_gradients_and_they_are_torchs(tmp_path, rng, name, size):
    folder, prompt = make_family(name, tmp_path / "made"), np.array(*random_prompts(rng, 41))
    llm = LLM(folder, dtype="float32", implementation="cpu", tensor_parallel_size=size)

    def loss(weights):
        kv = PackedKV(llm.model, np.array([0, 40]), 40)
        hidden, _ = llm.model.forward(weights, prompt[:-1], np.arange(40), kv)
        return -jax.nn.log_softmax(llm.model.logits(weights, hidden))[np.arange(40), prompt[1:]].sum()

    llm.update_weights(jax.jit(jax.grad(loss))(llm.weights))
    llm.save_pretrained(tmp_path / "saved")
    assert (
        load_file(tmp_path / "saved/model.safetensors").keys()
        == load_file(folder / "model.safetensors").keys()
    )
    ours, reference, tokens = (
        load(tmp_path / "saved", "float32"),
        load(folder, "float32"),
        torch.tensor(prompt),
    )
    torch.nn.functional.cross_entropy(
        reference(tokens[None]).logits[0, :-1], tokens[1:], reduction="sum"
    ).backward()
    for key, parameter in reference.named_parameters():
        expected, got = parameter.grad.numpy(), ours.get_parameter(key).detach()
        np.testing.assert_allclose(got, expected, atol=2e-4 * max(abs(expected).max(), 1), err_msg=key)


@pytest.mark.parametrize("name", FAMILIES)
def test_absent_keys_have_transformers_defaults(tmp_path, name):
    sizes = {"vocab_size": 8, "hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 1}
    edit_config(tmp_path, model_type=name, num_attention_heads=32, **sizes)
    theirs, model = transformers.AutoConfig.from_pretrained(tmp_path), read_model(ModelFiles(tmp_path))
    ours, experts = model.config, model.config.experts
    assert (ours.context, ours.epsilon, ours.tied, ours.kv_heads, ours.head_size, ours.windows) == (
        theirs.max_position_embeddings,
        theirs.rms_norm_eps,
        theirs.tie_word_embeddings,
        theirs.num_key_value_heads,
        4,
        (getattr(theirs, "sliding_window", None),),
    )
    assert (experts.count, experts.per_token, experts.width, experts.renormalize) == (
        theirs.num_local_experts,
        theirs.num_experts_per_tok,
        getattr(theirs, "moe_intermediate_size", 8),
        getattr(theirs, "norm_topk_prob", True),
    )
    assert ours.ropes[0].frequencies[1] == pytest.approx(theirs.rope_parameters["rope_theta"] ** -0.5)
    assert model.metadata.end_tokens == {theirs.eos_token_id} - {None}
