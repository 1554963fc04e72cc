"""Each quantised format loads as exactly the weights that it stands for."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from infiniops_jax import QuantizedWeight
from infiniops_jax.engine.devices import Devices
from infiniops_jax.llama import LLM
from infiniops_jax.models import weights as loader
from infiniops_jax.models.parameters import Linear, Reordered, SplitGateUp, SplitQKV
from support import quantized_checkpoints as write
from support.checkpoints import edit_config, edit_json, load_on
from support.quantized_checkpoints import DOWN, GATE, OUT, UP, K, Q, V, edit_tensors, write_quantized


def as_matrix(weight):
    """In the checkpoint's order of inputs."""
    if isinstance(weight, Reordered):
        return as_matrix(weight.weight)[:, np.argsort(weight.order)]
    return np.asarray(weight.dequantize() if isinstance(weight, QuantizedWeight) else weight, np.float32)


def assert_holds(weights, plain):
    tensors, layer = load_file(plain / "model.safetensors"), weights.layers[0]
    pairs = [(layer.qkv, Q, K, V), (layer.attention_out, OUT), (layer.gate_up, GATE, UP), (layer.down, DOWN)]
    for linears, *names in pairs:
        held = [as_matrix(each.weight) for each in ([linears] if isinstance(linears, Linear) else linears)]
        expected = [tensors[f"{name}.weight"] for name in names]
        np.testing.assert_array_equal(np.concatenate(held), np.concatenate(expected), err_msg=names[0])
    np.testing.assert_array_equal(as_matrix(weights.head), tensors["lm_head.weight"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a module takes several, and the last overlaps."""
    monkeypatch.setattr(loader, "_LEAST_BLOCK_WEIGHTS", 56 * 128)


@pytest.fixture
def load(implementation):
    return lambda folder: load_on(folder, Devices([jax.device_put(0).device]))


FORMATS = {
    "awq": (write.awq(), "zeros=True"),
    "gptq v1": (write.gptq(), "zeros=True"),
    "gptq v1 that borrows": (write.gptq(borrows=True), "zeros=True"),
    "gptq v2": (write.gptq(version="gptq_v2"), "zeros=True"),
    "gptq, symmetric, a partial group": (write.gptq(128, sym=True), "group_size=128, scales=float16)"),
    "w4a16 by channel": (write.w4a16(-1), "group_size=None, scales=float16)"),
    "w4a16, asymmetric": (write.w4a16(symmetric=False), "zeros=True"),
    "fp8 by tensor": (write.compressed_fp8("tensor", "static"), "activations='fp8'"),
    "fp8 by channel": (write.compressed_fp8("channel"), "group_size=None, scales=float32)"),
    "block fp8": (write.block_fp8(), "group_size=128, scales=bfloat16, activations='fp8'"),
}


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_its_weights(tmp_path, load, name):
    form, facts = FORMATS[name]
    folder, plain = write_quantized(tmp_path, form)
    weights = load(folder)
    assert_holds(weights, plain)
    assert facts in repr(weights.layers[0].down.weight)
    assert isinstance(weights.layers[0].qkv, Linear)


@pytest.mark.parametrize(
    ("settings", "word", "points"),
    [
        ({}, 0x76543210, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({}, 0x7777777F, [0, 8, 8, 8, 8, 8, 8, 8]),
        ({"borrows": True}, 0x7777776F, [0, 8, 8, 8, 8, 8, 8, 8]),
        ({"version": "gptq_v2"}, 0x76543210, [0, 1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_version_1_of_gptq_stores_each_zero_point_less_one(tmp_path, settings, word, points):
    folder, _ = write_quantized(tmp_path, write.gptq(**settings))
    edit_tensors(folder, {f"{DOWN}.qzeros": lambda old: np.full_like(old, word)})
    _, _, zeros = load_on(folder).layers[0].down.weight.parts()
    assert zeros[:8, 0].tolist() == points


@pytest.mark.parametrize(
    ("form", "plain", "split"),
    [
        (write.awq(modules_to_not_convert=["k_proj"]), [K], SplitQKV),
        (write.gptq(dynamic={r"-:.*\.up_": {}, "+:.*up_proj": {"group_size": 64}}), [UP], SplitGateUp),
        (
            write.w4a16(symmetric=False, ignore=["lm_head", V, "re:.*(?<!_up)_proj_", "re:.*o_pr"]),
            [V, OUT],
            SplitQKV,
        ),
        (write.block_fp8(ignored_layers=[GATE]), [GATE], SplitGateUp),
    ],
)
def test_modules_that_the_config_leaves_out_stay_plain(tmp_path, form, plain, split):
    folder, exact = write_quantized(tmp_path, form, plain=[*plain, "lm_head"])
    weights = load_on(folder)
    assert_holds(weights, exact)
    assert split in map(type, weights.layers[0])


def test_modules_of_different_groups_and_scales_share_a_matrix(tmp_path):
    (config, by_32), (_, by_row) = write.w4a16(symmetric=False), write.w4a16(-1)
    rows = {"targets": ["re:.*[kv]_proj"], "weights": {"num_bits": 4, "group_size": -1}}
    config["config_groups"] |= {"group_1": rows}
    form = config, lambda rng, shape: (by_row if shape[0] == 64 else by_32)(rng, shape)
    folder, plain = write_quantized(tmp_path, form)
    edit_tensors(folder, {f"{K}.weight_scale": lambda scales: scales.astype(np.float32)})
    weights = load_on(folder)
    assert_holds(weights, plain)
    assert "int4[256, 128], group_size=32, scales=float32" in repr(weights.layers[0].qkv.weight)


@pytest.mark.parametrize("form", [write.awq(), write.block_fp8()])
def test_phi_3s_fused_modules(tmp_path, form):
    folder, plain = write_quantized(tmp_path, form, fuse=True)
    assert_holds(load_on(folder), plain)


def test_gemma_3s_modules_may_be_ignored_under_another_prefix(tmp_path):
    ignored = "model.language_model.layers.0.self_attn.o_proj"
    form = write.w4a16(symmetric=False, ignore=["lm_head", ignored])
    folder, plain = write_quantized(tmp_path, form, plain=[OUT, "lm_head"])
    tensors, config = write.load_tensors(folder), json.loads((folder / "config.json").read_text())
    norms = {"self_attn.q_norm": 32, "self_attn.k_norm": 32, "pre_feedforward_layernorm": 128}
    for name, width in (norms | {"post_feedforward_layernorm": 128}).items():
        tensors[f"{write.LAYER}{name}.weight"] = np.ones(width, np.float16)
    write.save_tensors(folder, {f"language_model.{name}": each for name, each in tensors.items()})
    outer = {"model_type": "gemma3", "quantization_config": config.pop("quantization_config")}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": config}))
    assert_holds(load_on(folder), plain)


def test_a_checkpoint_as_autogptq_writes_it(tmp_path):
    config, _ = form = write.gptq(lm_head=True)
    folder, plain = write_quantized(tmp_path, form, plain=[], vocab_size=258)
    edit_tensors(folder, {f"{Q}.bias": np.zeros(128, np.float16)})
    edit_config(folder, quantization_config=...)
    with pytest.raises(ValueError, match=r"lm_head.qweight, but neither .* nor a quantize_config.json"):
        LLM(folder)
    edit_json(folder / "quantize_config.json", **config | {"quant_method": ..., "checkpoint_format": ...})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    weights = LLM(folder).weights
    assert_holds(weights, plain)
    assert isinstance(weights.head, QuantizedWeight)


def test_the_room_check_counts_quantised_bytes(tmp_path, monkeypatch):
    folder, plain = write_quantized(tmp_path, write.gptq())
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(load_on(folder)))
    monkeypatch.setattr(Devices, "free_bytes", lambda _: size)
    load_on(folder)
    with pytest.raises(MemoryError, match="in float16"):
        load_on(plain)
    monkeypatch.setattr(Devices, "free_bytes", lambda _: size - 1)
    with pytest.raises(MemoryError, match="in int4 and float16"):
        load_on(folder)
