"""Quantised models on the engine: checkpoints, `quantization=`, dummy weights, and training loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax.llama import LLM, PackedKV
from infiniops_jax.models.parameters import Reordered, SplitGateUp
from support import quantized_checkpoints as write
from support.checkpoints import CONFIG, edit_config, load_on, write_checkpoint
from support.hlo import collectives
from support.quantized_checkpoints import MODEL, UP, edit_tensors, write_quantized
from support.results import TOLERANCE, assert_greedy, counting_compiles, plain_logprobs

pytestmark = pytest.mark.providers("cpu", "cuda")

PROMPT = [17, 4, 250, 99, 31, 8, 120]
OPTIONS = {"max_new_tokens": 4, "ignore_eos": True}
BIASED = {"attention_bias": True, "mlp_bias": True}


def is_packed(node):
    return isinstance(node, ops.QuantizedWeight)


def dequantized(weights):
    return jax.tree.map(
        lambda node: node.dequantize() if is_packed(node) else node, weights, is_leaf=is_packed
    )


def assert_same_leaves(ours, theirs):
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), ours, theirs)


def test_desc_act_is_a_gather_but_for_the_down_projection(implementation, tmp_path):
    folder, plain = write_quantized(tmp_path, write.gptq(desc_act=True, lm_head=True), plain=[])
    llm = LLM(folder, implementation=implementation)
    assert_greedy(plain, PROMPT, llm.generate([PROMPT], **OPTIONS)[0])
    layer = llm.weights.layers[0]
    kinds = [type(each.weight) for each in (layer.qkv, layer.attention_out, layer.gate_up, layer.down)]
    assert kinds == [Reordered, Reordered, Reordered, ops.QuantizedWeight]


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    ("form", "size", "changes", "gathers"),
    [
        (write.compressed_fp8("block"), 2, BIASED | {"num_key_value_heads": 1}, 0),
        (write.gptq(64, desc_act="apart"), 2, {}, 1),
        # A device has 24 of the heads' channels, and the bias keeps the MLP's channels in their order.
        (
            write.w4a16(32, False, "group", ignore=["lm_head", UP]),
            2,
            BIASED | {"head_dim": 24, "num_attention_heads": 2},
            2,
        ),
    ],
)
def test_several_devices_give_the_plain_models_tokens(implementation, tmp_path, form, size, changes, gathers):
    folder, plain = write_quantized(tmp_path, form, form[0].get("ignore", ["lm_head"]), **changes)
    llm = LLM(folder, dtype="float32", implementation=implementation, tensor_parallel_size=size)
    assert_greedy(plain, PROMPT, llm.generate([PROMPT], **OPTIONS)[0], TOLERANCE["float32"])
    assert isinstance(llm.weights.layers[0].gate_up, SplitGateUp) == bool(gathers)
    for step in llm._runner.compiled.values():
        assert sorted(kind for kind, _ in collectives(step)) == ["all-gather"] * gathers + ["all-reduce"] * 2


@pytest.mark.parametrize(("format", "facts"), [("int4", "group_size=64"), ("fp8", "activations='fp8'")])
def test_the_option_quantises_the_layers_as_quantize_does(implementation, tmp_path, format, facts):
    folder = write_checkpoint(tmp_path, "float32", **MODEL)
    ours, plain = (
        LLM(folder, quantization=each, implementation=implementation).weights for each in (format, None)
    )
    options = {"group_size": 64} if format == "int4" else {"activations": "fp8"}
    layers = jax.tree.map(lambda w: ops.quantize(w, format, **options) if w.ndim == 2 else w, plain.layers)
    assert_same_leaves(ours, plain._replace(layers=layers))
    assert facts in repr(ours.layers[0].down.weight)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("format", "size"), [("fp8", 1), ("int4", 2)])
def test_update_weights_takes_plain_weights_under_the_option(implementation, tmp_path, format, size):
    # Quantised, this MLP is padded, and on two devices the heads' channels are too.
    sizes = MODEL | BIASED | {"intermediate_size": 100, "head_dim": 24, "num_attention_heads": 2}
    folder = write_checkpoint(tmp_path, "float16", **sizes)
    llm = LLM(folder, quantization=format, implementation=implementation, tensor_parallel_size=size)
    loaded, (before,) = llm.weights, llm.generate([PROMPT], **OPTIONS)
    plain = load_on(folder, size, "float32")

    llm.update_weights(jax.tree.map(jnp.negative, plain))
    with counting_compiles() as compiles:
        assert llm.generate([PROMPT], **OPTIONS)[0].logprobs != before.logprobs
        llm.update_weights(plain)
        llm.sleep()
        assert llm.generate([PROMPT], **OPTIONS)[0].logprobs == before.logprobs
    assert not compiles

    llm.update_weights(dequantized(loaded))  # These have the padded shapes.
    narrow = plain.layers[0]._replace(down=jax.tree.map(lambda w: w[..., :8], plain.layers[0].down))
    with pytest.raises(ValueError, match=r"layers\[0\].down.weight` must have the shape \[128, 100\]"):
        llm.update_weights(plain._replace(layers=[narrow]))


def test_a_quantised_model_is_neither_cast_nor_saved(implementation, tmp_path):
    folder, plain = write_quantized(tmp_path, write.compressed_fp8("channel"))
    llm = LLM(folder, quantization="fp8", implementation=implementation)
    rounded = jax.tree.map(lambda w: w.astype("bfloat16") if w.dtype == "float32" else w, llm.weights)
    with pytest.raises(ValueError, match=r"qkv.weight.scales` must have the dtype float32, got bfloat16"):
        llm.update_weights(rounded)
    with pytest.raises(ValueError, match="`save_pretrained` writes only 16- and 32-bit weights"):
        llm.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()

    halves = jax.tree.map(lambda w: w.astype("float16"), dequantized(llm.weights))
    LLM.from_model(llm.model, halves, implementation=implementation).save_pretrained(tmp_path / "saved")
    assert_same_leaves(load_on(tmp_path / "saved"), load_on(plain))


@pytest.mark.providers("cpu")
def test_from_model_shards_a_row_that_has_one_scale_but_cuts_no_group(implementation, tmp_path):
    llm = LLM(write_checkpoint(tmp_path, **MODEL), dtype="float32", tensor_parallel_size=2)
    layers = jax.tree.map(
        lambda w: ops.quantize(w, "fp8") if w.ndim > 1 else w, jax.device_get(llm.weights.layers)
    )
    weights = llm.weights._replace(layers=layers)
    llm.update_weights(dequantized(weights))
    llm.save_pretrained(tmp_path)
    quantized = LLM.from_model(llm.model, weights, implementation=implementation, tensor_parallel_size=2)
    assert_greedy(tmp_path, PROMPT, quantized.generate([PROMPT], **OPTIONS)[0], TOLERANCE["float32"])

    # Half of its five groups would be two and a half.
    down = layers[0].down._replace(weight=ops.quantize(np.ones((128, 320), "float32"), "int4", group_size=64))
    weights = weights._replace(layers=[layers[0]._replace(down=down)])
    with pytest.raises(ValueError, match=r"down.weight` .* each must get a multiple of 64 of an axis of 320"):
        LLM.from_model(llm.model, weights, implementation=implementation, tensor_parallel_size=2)


@pytest.mark.providers("cpu")
def test_gradients_pass_through_quantised_layers(implementation, tmp_path):
    folder, plain = write_quantized(tmp_path, write.gptq(desc_act=True))
    llm, tokens = LLM(folder, dtype="float32", implementation=implementation), np.array(PROMPT)

    @jax.jit
    @jax.grad
    def gradient(embedding, weights):
        kv, weights = (
            PackedKV(llm.model, [0, len(tokens)], len(tokens)),
            weights._replace(embedding=embedding),
        )
        hidden, _ = llm.model.forward(weights, tokens, np.arange(len(tokens)), kv)
        return jax.nn.log_softmax(llm.model.logits(weights, hidden))[-1, 3]

    ours, exact = (gradient(each.embedding, each) for each in (llm.weights, load_on(plain, dtype="float32")))
    np.testing.assert_allclose(ours, exact, atol=TOLERANCE["float32"] * abs(exact).max())


@pytest.mark.parametrize("form", [write.w4a16(64), write.compressed_fp8("channel", "dynamic")])
def test_dummy_weights_have_the_configs_format_and_a_plain_ones_spread(implementation, tmp_path, form):
    edit_config(tmp_path, **CONFIG | MODEL, quantization_config=form[0])
    weights = LLM(tmp_path, load_format="dummy", implementation=implementation).weights
    down = weights.layers[0].down.weight
    assert (down.activations, down.parts()[1].dtype) in [(None, "float16"), ("fp8", "float32")]
    assert not is_packed(weights.head)
    # As for independent draws of variance 1 / 320 and mean 0, which lie within 1 +- (128 / 320) ** 0.5.
    singular_values = np.linalg.svd(np.asarray(down.dequantize()), compute_uv=False)
    assert 0.3 < singular_values.min() < singular_values.max() < 1.75


@pytest.mark.parametrize("size", [1, 4])
def test_an_fp8_cache_takes_the_checkpoints_scales(implementation, tmp_path, size):
    if size > 1 and implementation != "cpu":
        pytest.skip("needs four devices")
    # The same model with other units for each head. Unscaled, its keys would vanish and its values saturate.
    folder = write_checkpoint(tmp_path, "float16", **MODEL)
    keys, values = np.float16([2**-8, 2**-7]), np.float16([2**9, 2**-3])

    def times(factors, channels, axis=0):
        return lambda old: (old.swapaxes(0, axis) * factors.repeat(channels)[:, None]).swapaxes(0, axis)

    edit_tensors(
        folder,
        {
            f"{write.K}.weight": times(keys, 32),
            f"{write.Q}.weight": times(1 / keys, 64),
            f"{write.V}.weight": times(values, 32),
            f"{write.OUT}.weight": times(1 / values, 64, axis=1),
            f"{write.LAYER}self_attn.k_scale": keys.reshape(2, 1, 1),
            f"{write.V}.v_scale": values,
        },
    )
    llm = LLM(folder, kv_cache_dtype="fp8", implementation=implementation, tensor_parallel_size=size)
    (result,) = llm.generate([PROMPT], **OPTIONS)
    reference = write_checkpoint(tmp_path / "unscaled", "float16", **MODEL)
    _, chosen = plain_logprobs(reference, PROMPT, result, jnp.float8_e4m3fn)
    np.testing.assert_allclose(result.logprobs, chosen, atol=TOLERANCE["float16"])
