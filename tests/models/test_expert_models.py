"""Mixtures of experts on the engine: quantised, rounded, sharded, and what a step costs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_checkpoints import EXPERTS, HIDDEN, write_experts, write_quantized_experts

import infiniops_jax as ops
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.expert_calls import ExpertCall, expert_calls
from infiniops_jax.engine.probe import probe
from infiniops_jax.engine.sizing import StepMemory
from infiniops_jax.engine.speculation.policy import DeviceCosts, PassCost
from infiniops_jax.engine.weights import PlacedWeights
from infiniops_jax.llama import LLM, PackedKV
from infiniops_jax.models.families import read_model
from infiniops_jax.models.layers import SharedLayers
from infiniops_jax.models.parameters import Reordered
from support import quantized_checkpoints as write
from support.checkpoints import CONFIG, edit_config, load_on
from support.hlo import collectives
from support.results import TOLERANCE

PROMPT = [17, 4, 250, 99, 31, 8, 120]
OPTIONS = {"max_new_tokens": 4, "ignore_eos": True}


def forward(model, weights, tokens):
    kv = PackedKV(model, np.array([0, len(tokens)]), len(tokens), implementation="xla")
    return model.forward(weights, np.array(tokens), np.arange(len(tokens)), kv)[0]


def assert_as_plain(result, plain, tolerance):
    """The plain model runs on one device, with no kernel of ours and no cache."""
    model, tokens = read_model(ModelFiles(plain), "xla"), PROMPT + result.token_ids[:-1]
    logits = jax.jit(lambda weights: model.logits(weights, forward(model, weights, tokens)))
    expected = np.asarray(jax.nn.log_softmax(logits(load_on(plain, dtype="float32"))))[len(PROMPT) - 1 :]
    np.testing.assert_allclose(result.logprobs, expected[range(4), result.token_ids], atol=tolerance)


@pytest.fixture
def routes(monkeypatch):
    """The ids of each call of `fused_experts`, as it runs."""
    seen, run = [], SharedLayers._experts

    def recording(self, x, w1, w2, shares, ids, dtype):
        jax.debug.callback(lambda ids: seen.append(np.array(ids)), ids)
        return run(self, x, w1, w2, shares, ids, dtype)

    monkeypatch.setattr(SharedLayers, "_experts", recording)
    return seen


@pytest.mark.providers("cpu", "cuda")
def test_each_expert_of_a_desc_act_checkpoint_has_its_own_order(implementation, tmp_path):
    folder, plain = write_quantized_experts(tmp_path, write.gptq(desc_act="apart"))
    size, dtype = (2, "float32") if implementation == "cpu" else (1, "float16")
    llm = LLM(folder, dtype=dtype, implementation=implementation, tensor_parallel_size=size)
    (layer,) = llm.weights.layers
    assert (type(layer.w1), type(layer.w2)) == (Reordered, ops.QuantizedWeight)
    assert len(np.unique(layer.w1.order, axis=0)) == EXPERTS
    assert_as_plain(llm.generate([PROMPT], **OPTIONS)[0], plain, TOLERANCE[dtype])
    for step in llm._runner.compiled.values():
        assert [kind for kind, _ in collectives(step)] == ["all-reduce"] * (2 if size > 1 else 0)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("format", "size", "width"), [("int4", 1, 96), ("fp8", 2, 40)])
def test_the_option_rounds_the_experts_and_not_the_router(implementation, tmp_path, format, size, width):
    folder = write_experts(tmp_path, width, "float32")
    llm = LLM(folder, dtype="float32", quantization=format, tensor_parallel_size=size)
    loaded, plain = llm.weights, load_on(folder, size, "float32")
    (ours,), (theirs,) = jax.device_get((loaded.layers, plain.layers))
    np.testing.assert_array_equal(ours.router, theirs.router, strict=True)
    expected = ops.quantize(theirs.w2[..., :width], format, group_size=32 if format == "int4" else None)
    np.testing.assert_array_equal(ours.w2.dequantize()[..., :width], expected.dequantize())

    llm.update_weights(jax.tree.map(jnp.negative, plain))
    np.testing.assert_array_equal(
        jax.device_get(llm.weights.layers[0].w1).dequantize(), -ours.w1.dequantize()
    )
    llm.update_weights(plain)
    for name in ("w1", "w2"):
        updated = jax.device_get(getattr(llm.weights.layers[0], name))
        np.testing.assert_array_equal(updated.dequantize(), getattr(ours, name).dequantize())


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen3_moe", "moe_intermediate_size": 20, "mlp_only_layers": [0]},
        {"model_type": "granitemoe", "residual_multiplier": 0.22},
        {"model_type": "mixtral", "quantization_config": write.compressed_fp8("channel")[0]},
    ],
    ids=["padded, after a dense layer", "scaled", "quantised"],
)
def test_a_decode_steps_forward_pass_is_one_custom_call(implementation, tmp_path, settings):
    edit_config(tmp_path, **CONFIG | {"head_dim": 64, "num_experts": 8} | settings)
    llm = LLM(tmp_path, load_format="dummy", implementation=implementation)
    llm.generate([[1]], **OPTIONS)
    steps = [step.as_text() for step in llm._runner.compiled.values()]
    assert {text.count('custom_call_target="infiniops_') for text in steps} == {1}


@pytest.mark.providers("cpu")
def test_a_dummy_models_tokens_spread_over_the_experts(implementation, tmp_path, routes):
    sizes = {"num_hidden_layers": 8, "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 8}
    edit_config(tmp_path, **CONFIG | sizes | {"model_type": "qwen3_moe", "norm_topk_prob": True})
    model = read_model(ModelFiles(tmp_path))
    jax.jit(lambda weights: forward(model, weights, range(64)))(load_on(tmp_path, dummy=True))
    jax.effects_barrier()
    at_random = 64 * (1 - (1 - 4 / 64) ** 16)
    assert len(routes) == 8
    assert min(len(np.unique(ids[-16:])) for ids in routes) > 0.75 * at_random


@pytest.mark.providers("cpu")
def test_all_of_a_steps_padding_chooses_the_same_experts(implementation, tmp_path, routes):
    LLM(write_experts(tmp_path)).generate([[first, 7] for first in range(5)], **OPTIONS)
    jax.effects_barrier()
    assert [len(ids) for ids in routes] == [32, 8, 8, 8]
    for ids, real in zip(routes, [10, 5, 5, 5], strict=True):
        assert len(np.unique(ids[real:])) == 2


def test_the_engine_counts_only_the_experts_that_a_step_chooses(tmp_path):
    devices, model = Devices(jax.devices("cpu")[:1]), read_model(ModelFiles(write_experts(tmp_path)))
    weights = load_on(tmp_path)
    _, calls = probe(model, PlacedWeights(weights, jax.P(), devices), devices)
    one = 3 * HIDDEN * 96
    assert calls == [ExpertCall(2 * one * EXPERTS, one * EXPERTS, 2 / EXPERTS, 2 * (2 * HIDDEN + 96) * 2)]

    with_them, without = (StepMemory.of([(8, 8)], each, 264, devices).token_bytes for each in (calls, []))
    assert with_them - without == calls[0].token_bytes
    (layer,) = weights.layers
    matrices, router = [layer.router, layer.w1, layer.w2], EXPERTS * HIDDEN
    reading, multiplying = (PassCost.of(matrices, calls, 1, 1, DeviceCosts(0, 0, each)) for each in (0, 1))
    assert [reading.at(1), reading.at(99)] == pytest.approx([2 * (router + n * one) for n in (2, EXPERTS)])
    assert multiplying.per_token == pytest.approx(router + 2 * one)


def test_quantised_experts_are_found_in_each_turn_of_a_scan():
    def stack(*shape):
        return jax.eval_shape(lambda: ops.quantize(jnp.ones((3, 8, *shape)), "fp8"))

    def layers(x, w1, w2):
        def turn(x, layer):
            return ops.fused_experts(x, w1, w2, *ops.topk_softmax(x[:, :8], 2), layer=layer), None

        return jax.lax.scan(turn, x, jnp.arange(3))

    w1, w2 = stack(64, 128), stack(128, 32)
    jaxpr = jax.make_jaxpr(layers)(np.ones((7, 128), "float16"), w1, w2).jaxpr
    call = ExpertCall((w1.nbytes + w2.nbytes) // 3, 8 * 3 * 128 * 32, 2 / 8, 2 * (2 * 128 + 32) * 2)
    assert list(expert_calls(jaxpr, 7)) == [call] * 3
