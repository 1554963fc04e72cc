"""Experts as compressed-tensors and transformers quantise them, against transformers on the same weights."""

from functools import partial

import pytest
from expert_writers import GRANITE_STACKS, compressed_experts, finegrained_fp8, repacked
from measures import assert_same_tokens, generate, load, random_prompts
from quantized_models import make_twins
from safetensors.torch import load_file

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]

qwen = partial(compressed_experts, router="mlp.gate", ignore=["re:.*mlp.gate$"])
mixtral = partial(compressed_experts, router="block_sparse_moe.gate", ignore=["re:.*block_sparse_moe.gate"])
hub_mixtral = partial(mixtral, modules=("w1", "w3", "w2"))
granite = partial(compressed_experts, router="block_sparse_moe.router.layer", ignore=["re:.*router"])
on_the_hub, stacked = partial(finegrained_fp8, hub_names=True), partial(finegrained_fp8, hub_names=False)

# The family, its writer, the number of devices, and the end of a tensor's name that the form must have.
CASES = {
    "qwen-w4a16": ("qwen3_moe", partial(qwen, preset="W4A16"), 1, "0.gate_proj.weight_packed"),
    "qwen-asymmetric-actorder": (
        "qwen3_moe",
        partial(qwen, preset="W4A16_ASYM", group_size=32, actorder="weight", ignore=["re:.*gate$"]),
        4,
        "0.gate_proj.weight_zero_point",
    ),
    # Without the `$`, the pattern leaves a dense layer's gate_proj plain, and not an expert's.
    "qwen-mixed-channel": (
        "qwen3_moe-mixed",
        partial(qwen, preset="FP8_DYNAMIC", ignore=["re:.*mlp.gate"]),
        2,
        "0.gate_proj.weight_scale",
    ),
    "qwen-tensor": ("qwen3_moe", partial(qwen, preset="FP8"), 2, "0.up_proj.input_scale"),
    "qwen-block": ("qwen3_moe", partial(qwen, preset="FP8_BLOCK"), 4, "0.up_proj.weight_scale"),
    "qwen-router": ("qwen3_moe", partial(qwen, preset="W4A16", ignore=[]), 2, "gate.weight_packed"),
    "qwen-one-plain-layer": (
        "qwen3_moe",
        partial(qwen, preset="W4A16", ignore=["re:.*gate$", "re:.*layers.0.mlp", "re:.*down_proj"]),
        1,
        "layers.0.mlp.experts.0.up_proj.weight",
    ),
    "mixtral-w4a16": ("mixtral", partial(hub_mixtral, preset="W4A16_ASYM"), 2, "0.w1.weight_packed"),
    "mixtral-tensor": (
        "mixtral",
        partial(hub_mixtral, preset="FP8", ignore=["re:.*gate"]),
        1,
        "w1.weight_scale",
    ),
    "mixtral-linearised": ("mixtral", partial(mixtral, preset="FP8_DYNAMIC"), 1, "0.up_proj.weight_scale"),
    "mixtral-renamed": ("mixtral", partial(qwen, preset="W4A16"), 4, "mlp.experts.0.up_proj.weight_packed"),
    "granite-linearised": ("granitemoe", partial(granite, preset="W4A16"), 1, "0.up_proj.weight_packed"),
    "granite-renamed": (
        "granitemoe",
        partial(granite, preset="FP8_BLOCK", router="block_sparse_moe.router"),
        2,
        "router.weight",
    ),
    "granite-stacks": (
        "granitemoe",
        partial(granite, preset="FP8_DYNAMIC", modules=GRANITE_STACKS),
        2,
        "input_linear.weight_scale",
    ),
    "repacked-int4": (
        "qwen3_moe",
        partial(repacked, write=qwen, preset="W4A16_ASYM"),
        2,
        "gate_up_proj.weight_packed",
    ),
    "transformers-qwen-hub": ("qwen3_moe", on_the_hub, 1, "0.up_proj.weight"),
    "transformers-qwen-stacked": ("qwen3_moe", stacked, 4, "experts.gate_up_proj"),
    "transformers-mixtral-hub": (
        "mixtral",
        partial(on_the_hub, activation_scheme="static"),
        2,
        "0.w3.weight",
    ),
    "transformers-mixtral-tensor": ("mixtral", partial(on_the_hub, weight_block_size=None), 1, "0.w3.weight"),
    "transformers-granite-hub": ("granitemoe", on_the_hub, 4, "input_linear.weight"),
    "transformers-granite-tensor": (
        "granitemoe",
        partial(stacked, weight_block_size=None),
        1,
        "gate_up_proj",
    ),
}
QUICK = "granite-linearised", "transformers-mixtral-hub"


def write_twins(family, write, folder):
    width = "moe_intermediate_size" if "qwen" in family else "intermediate_size"
    return make_twins("", family, folder, write, **{width: 256})


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.large) for name in CASES]
)
def test_a_checkpoint_gives_the_tokens_of_its_dequantised_weights(tmp_path, rng, name):
    family, write, size, tensor = CASES[name]
    quantized, dequantized = write_twins(family, write, tmp_path)
    assert any(key.endswith(tensor) for key in load_file(quantized / "model.safetensors"))
    prompts = random_prompts(rng, 33, 90)
    results = generate(quantized, "float32", "cpu", prompts, 16, tensor_parallel_size=size)
    assert_same_tokens(load(dequantized, "float32"), prompts, results)


@pytest.mark.large
def test_a_pattern_that_leaves_only_the_experts_gates_plain_is_refused(tmp_path):
    twins = write_twins("qwen3_moe", partial(qwen, preset="W4A16", ignore=["re:.*gate"]), tmp_path)
    with pytest.raises(ValueError, match=r"gate_proj.weight and .*up_proj.weight must be quantised alike"):
        generate(twins.quantized, "float32", "cpu", [[3]], 1)
