"""Experts from each form of checkpoint: what the devices hold, and what is refused."""

import json

import jax
import numpy as np
import pytest
from expert_checkpoints import (
    EXPERTS,
    HIDDEN,
    ROUTER,
    module,
    stack_experts,
    write_experts,
    write_quantized_experts,
)

from infiniops_jax import QuantizedWeight
from infiniops_jax.checkpoint import transfer
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.tensors import Safetensors
from infiniops_jax.engine.devices import Devices
from infiniops_jax.models import weights as loader
from infiniops_jax.models.families import read_model
from support import quantized_checkpoints as write
from support.checkpoints import CONFIG, edit_config, load_on
from support.quantized_checkpoints import FP8, LAYER, edit_tensors, load_tensors


def as_floats(weight):
    weight = jax.device_get(weight)
    return np.asarray(weight.dequantize() if isinstance(weight, QuantizedWeight) else weight, np.float32)


def assert_holds(layer, tensors, padded_width):
    gate, up, down = (
        np.stack([tensors[f"{module(expert, kind)}.weight"] for expert in range(EXPERTS)])
        for kind in ("gate", "up", "down")
    )
    none, more = (0, 0), (0, padded_width - down.shape[-1])
    w1 = as_floats(layer.w1).reshape(EXPERTS, 2, padded_width, HIDDEN)
    np.testing.assert_array_equal(w1, np.pad(np.stack([gate, up], 1), [none, none, more, none]))
    np.testing.assert_array_equal(as_floats(layer.w2), np.pad(down, [none, none, more]))
    np.testing.assert_array_equal(as_floats(layer.router), tensors[f"{ROUTER}.weight"])


# A block is some rows, one of gate and up, or two experts.
@pytest.mark.parametrize("block_bytes", [3000, 15_000, 55_000])
@pytest.mark.parametrize(
    ("is_stacked", "size", "width", "padded"), [(False, 1, 48, 48), (True, 1, 44, 48), (False, 2, 84, 96)]
)
def test_experts_reach_an_accelerator_in_blocks(
    tmp_path, monkeypatch, is_stacked, size, width, padded, block_bytes
):
    on_host = transfer._build_on_host

    def as_on_a_gpu(shape, dtype, *rest):
        is_large = np.prod(shape) * dtype.itemsize > block_bytes
        return (transfer._build_on_devices if is_large else on_host)(shape, dtype, *rest)

    tensors = load_tensors(write_experts(tmp_path, width))
    if is_stacked:
        stack_experts(tmp_path)
    monkeypatch.setattr(transfer, "BLOCK_BYTES", block_bytes)
    assert_holds(load_on(tmp_path, size).layers[0], tensors, padded)
    monkeypatch.setattr(transfer, "_build_on_host", as_on_a_gpu)
    (layer,) = load_on(tmp_path, size).layers
    assert_holds(layer, tensors, padded)
    np.testing.assert_array_equal(transfer.fetch(layer.w1), layer.w1, strict=True)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    ("form", "width", "padded", "block_rows"),
    [(write.awq(), 96, 96, 200), (write.block_fp8(), 40, 64, 24)],
    ids=["awq, two experts a block", "block fp8, part of an expert a block"],
)
def test_a_format_gives_its_weights(implementation, tmp_path, monkeypatch, form, width, padded, block_rows):
    monkeypatch.setattr(loader, "_LEAST_BLOCK_WEIGHTS", block_rows * HIDDEN)
    folder, plain = write_quantized_experts(tmp_path, form, width)
    (layer,) = load_on(folder, Devices([jax.device_put(0).device])).layers
    assert [type(each) for each in (layer.w1, layer.w2)] == [QuantizedWeight] * 2
    assert_holds(layer, load_tensors(plain), padded)


def test_four_devices_cut_groups_and_only_some_experts_need_zero_points(tmp_path):
    form = write.gptq(128, version="gptq_v2")
    folder, plain = write_quantized_experts(tmp_path, form, 768, chosen=r"experts|mlp\.gate\.")
    name = module(0, "down")
    tensors, weight = write.gptq(128, sym=True, version="gptq_v2")[1](np.random.default_rng(0), (HIDDEN, 768))
    edit_tensors(folder, {f"{name}.{kind}": tensor for kind, tensor in tensors.items()})
    (layer,) = load_on(folder, 4).layers
    assert isinstance(layer.router, QuantizedWeight)
    assert "group_size=64" in repr(layer.w2)
    assert_holds(layer, load_tensors(plain) | {f"{name}.weight": weight}, 768)


def test_actorder_by_group_gives_each_expert_its_order(tmp_path):
    folder, plain = write_quantized_experts(tmp_path, write.w4a16(symmetric=False, actorder="group"))
    (layer,), tensors = load_on(folder).layers, load_tensors(plain)
    x = np.random.default_rng(0).normal(size=HIDDEN).astype(np.float32)
    for expert in range(EXPERTS):
        gate, up, down = (tensors[f"{module(expert, kind)}.weight"] for kind in ("gate", "up", "down"))
        both = as_floats(layer.w1.weight)[expert] @ x[layer.w1.order[expert]]
        expected = down @ ((gate @ x) * (up @ x))
        got = as_floats(layer.w2)[expert] @ (both[:96] * both[96:])
        np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())


def test_rounding_while_loading_reads_both_forms_alike(tmp_path):
    def rounded():
        files, devices = ModelFiles(tmp_path), Devices(jax.devices("cpu")[:1])
        return loader.load_weights(read_model(files), Safetensors(files), "auto", devices, "fp8").layers

    write_experts(tmp_path)
    separate = rounded()
    stack_experts(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, rounded(), separate)


def test_dummy_experts_differ_and_are_the_same_on_any_number_of_devices(tmp_path):
    write_experts(tmp_path)
    one, two = (load_on(tmp_path, size, dummy=True).layers[0] for size in (1, 2))
    np.testing.assert_array_equal(one.w1, np.reshape(two.w1, one.w1.shape))
    np.testing.assert_array_equal(one.w2, two.w2)
    assert len(np.unique(as_floats(one.w1).reshape(-1, HIDDEN), axis=0)) == EXPERTS * 2 * 96


def test_a_config_that_skips_the_gate_means_the_router(tmp_path):
    form = write.awq(modules_to_not_convert=["gate"])[0]
    edit_config(tmp_path, **CONFIG | {"model_type": "mixtral"}, quantization_config=form)
    readings = read_model(ModelFiles(tmp_path)).metadata.quantization.readings
    first = {name: readings[f"{LAYER}block_sparse_moe.{name}"][0] for name in ("gate", "experts.0.w1")}
    assert (first["gate"], first["experts.0.w1"].format) == (None, "int4")


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"shared_expert_intermediate_size": 64}, "`shared_expert_intermediate_size` must be absent or 0"),
        ({"num_local_experts": 4}, "`num_local_experts` must be the same as `num_experts`, 5, got 4"),
        ({"num_experts_per_tok": 6}, "`num_experts_per_tok` must be at most the 5 experts, got 6"),
        ({"num_experts": 10**9}, "`num_experts` must be at most"),
        ({"mlp_only_layers": "0"}, "`mlp_only_layers` must be a list of integers"),
        ({"decoder_sparse_step": 0}, "`decoder_sparse_step` must be a positive integer"),
        (
            {"use_sliding_window": True, "layer_types": ["full_attention"]},
            "`layer_types` must be absent or all",
        ),
        ({"model_type": "granitemoeshared"}, "`model_type` must be one of"),
        ({"mlp_only_layers": [0]}, r"has no tensor model.layers.0.mlp.gate_proj.weight"),
        ({"moe_intermediate_size": 64}, r"experts.0.gate_proj.weight must be \[64, 128\], got \[96, 128\]"),
    ],
)
def test_a_config_that_it_would_get_wrong_is_refused(tmp_path, changes, text):
    edit_config(write_experts(tmp_path), **changes)
    with pytest.raises(ValueError, match=text):
        load_on(tmp_path)


STACK = f"{LAYER}mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("is_stacked", "changes", "text"),
    [
        (False, {f"{module(0, 'gate')}.weight": None}, "has no tensor .*experts.0.gate_proj.weight"),
        (False, {f"{module(4, 'up')}.weight": None}, "has no tensor .*experts.4.up_proj.weight"),
        (False, {f"{module(3, 'down')}.weight": np.transpose}, r"3.down_proj.weight must be \[128, 96\]"),
        (False, {f"{module(5, 'up')}.weight": np.ones(1, "f2")}, "would not use .*experts.5.up_proj.weight"),
        (True, {STACK: None}, "has no tensor .*experts.down_proj"),
        (True, {STACK: lambda old: old[1:]}, r"down_proj must be \[5, 128, 96\], got \[4, 128, 96\]"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, is_stacked, changes, text):
    write_experts(tmp_path)
    if is_stacked:
        stack_experts(tmp_path)
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=text):
        load_on(tmp_path)


@pytest.mark.parametrize(
    ("form", "options", "text"),
    [
        (
            write.awq(),
            {"chosen": r"experts\.[0-3]"},
            "experts.0.gate_proj is int4 .*4.gate_proj is not quantised",
        ),
        (
            write.awq(),
            {"chosen": "experts.*(up|down)"},
            "gate_proj.weight and .*up_proj.weight must be quantised",
        ),
        (write.gptq(desc_act="apart"), {"shared_order": "^$"}, "each expert's inputs in one order"),
        (write.gptq(desc_act="apart"), {"chosen": "experts.*down"}, "down_proj.weight reorders its inputs"),
    ],
)
def test_quantised_experts_that_cannot_be_one_weight_are_refused(tmp_path, form, options, text):
    with pytest.raises(ValueError, match=text):
        load_on(write_quantized_experts(tmp_path, form, **options)[0])


@pytest.mark.parametrize(
    ("form", "changes", "text"),
    [
        (write.block_fp8(), {}, r"has no tensor .*experts\.down_proj_scale_inv"),
        (write.block_fp8(), {f"{STACK}_scale_inv": np.ones((4, 1, 1), "f4")}, r"inv must be \[5, 1, 1\]"),
        (write.awq(), {}, "down_proj is F8_E4M3, which does not fit the quantisation config"),
        (write.w4a16(), {f"{STACK}.weight_packed": np.ones((5, 128, 8), "i4")}, r"must be \[5, 128, 12\]"),
        (write.compressed_fp8("channel"), {STACK: np.asarray, f"{STACK}_scale": np.ones(5, "f4")}, "not use"),
    ],
)
def test_a_faulty_quantised_stack_is_refused(tmp_path, form, changes, text):
    folder, plain = write_quantized_experts(tmp_path, form)
    stack_experts(plain)
    edit_tensors(plain, {STACK: lambda old: old.astype(FP8)} | changes)
    edit_config(plain, **json.loads((folder / "config.json").read_text()))
    with pytest.raises(ValueError, match=text):
        load_on(plain)


def test_stacked_scales_whose_blocks_span_separate_gate_and_up_are_refused(tmp_path):
    folder, _ = write_quantized_experts(tmp_path, write.block_fp8())
    edit_tensors(folder, {f"{LAYER}mlp.experts.gate_up_proj_scale_inv": np.ones((5, 2, 1), "f4")})
    with pytest.raises(ValueError, match="an expert's width must be a multiple of 128, got 96"):
        load_on(folder)
