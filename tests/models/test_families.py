"""Every family on dummy weights: the engine against the model's own `forward`, and a training step."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from infiniops_jax.engine.operators import Operators
from infiniops_jax.llama import LLM, PackedKV
from infiniops_jax.models.families import FAMILIES
from support.checkpoints import CONFIG, edit_config

LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 48, "long_factor": list(range(1, 49))}
SETTINGS = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {},
    "gemma3_text": {"head_dim": 256, "sliding_window_pattern": 2},
    "phi3": {"head_dim": 96, "rope_scaling": LONGROPE, "original_max_position_embeddings": 16},
    "olmo2": {},
    "granite": {"embedding_multiplier": 12, "residual_multiplier": 0.22, "attention_multiplier": 0.125},
    "minicpm": {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 64},
    # With every expert chosen, no near tie can route the two dtypes apart.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 2},
    "granitemoe": {"num_local_experts": 2, "residual_multiplier": 0.22},
}


def dummy(folder, model_type, mlp=152, **options):
    sizes = {"head_dim": 64, "num_attention_heads": 4, "intermediate_size": mlp, "sliding_window": 9}
    edit_config(folder, **CONFIG | sizes | SETTINGS[model_type] | {"model_type": model_type})
    return LLM(folder, load_format="dummy", **options)


def logprobs_of(model, weights, tokens, implementation=None):
    """Of each token after the first, with no cache."""
    count = len(tokens) - 1
    kv = PackedKV(model, np.array([0, count]), count, implementation=implementation)
    hidden, _ = model.forward(weights, tokens[:-1], np.arange(count), kv)
    return jax.nn.log_softmax(model.logits(weights, hidden))[np.arange(count), tokens[1:]]


def test_no_family_is_left_out():
    assert {FAMILIES[name] for name in SETTINGS} == set(FAMILIES.values())


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("model_type", SETTINGS)
def test_the_engine_gives_what_forward_gives(implementation, tmp_path, rng, model_type):
    llm, prompt = (
        dummy(tmp_path, model_type, dtype="float16", implementation=implementation),
        rng.integers(256, size=30),
    )
    (result,) = llm.generate([prompt.tolist()], max_new_tokens=8, ignore_eos=True)
    tokens = np.concatenate([prompt, result.token_ids])
    exact = jax.tree.map(lambda array: array.astype("float32"), llm.weights)
    plain = replace(llm.model, ops=Operators("xla"))  # `cuda` has no float32 experts or attention.
    expected = jax.jit(lambda weights: logprobs_of(plain, weights, tokens, "xla"))(exact)
    np.testing.assert_allclose(result.logprobs, expected[-8:], atol=0.03)


@pytest.mark.providers("cpu")
def test_an_optax_step_on_sharded_weights_teaches_the_engine_a_token(implementation, tmp_path):
    optax = pytest.importorskip("optax")
    llm = dummy(tmp_path, "olmo2", dtype="float32", implementation=implementation, tensor_parallel_size=4)
    (before,) = llm.generate([[5, 6, 7]], max_new_tokens=1)
    tokens, optimizer = np.array([5, 6, 7, before.token_ids[0] ^ 1]), optax.sgd(0.01)

    @jax.jit
    def step(weights):
        gradients = jax.grad(lambda weights: -logprobs_of(llm.model, weights, tokens)[-1])(weights)
        return optax.apply_updates(weights, optimizer.update(gradients, optimizer.init(weights))[0])

    for _ in range(5):
        llm.update_weights(step(llm.weights))
    (after,) = llm.generate([[5, 6, 7]], max_new_tokens=1)
    assert after.token_ids == [tokens[-1]]


@pytest.mark.providers("cpu")
def test_weights_of_another_layout_are_understood_or_refused(implementation, tmp_path):
    one, two, four = (
        dummy(
            tmp_path, "qwen2", 150, dtype="float32", implementation=implementation, tensor_parallel_size=size
        )
        for size in (1, 2, 4)
    )

    def logprobs(llm):
        return llm.generate([[5, 6, 7]], max_new_tokens=1)[0].logprobs

    for llm, other in ((one, two), (two, one), (four, two)):
        with pytest.raises(ValueError, match=r"weights.layers.0.\.(qkv|gate_up)"):
            llm.update_weights(other.weights)
    with pytest.raises(
        ValueError, match=r"not laid out for `tensor_parallel_size=2`: they lack .*qkv.q.weight"
    ):
        LLM.from_model(one.model, one.weights, tensor_parallel_size=2)
    with pytest.raises(
        ValueError, match=r"gate_up.weight` must have the shape .2, 152, 96., got .2, 150, 96."
    ):
        LLM.from_model(two.model, two.weights, tensor_parallel_size=4)
    # Whatever an optimizer leaves in the padding has no effect.
    spoiled = jax.tree.map(lambda array: np.where(np.asarray(array) == 0, 1, array), four.weights)
    four.update_weights(spoiled)
    for llm in (four, LLM.from_model(four.model, four.weights, implementation=implementation)):
        np.testing.assert_allclose(logprobs(llm), logprobs(one), atol=1e-5)
