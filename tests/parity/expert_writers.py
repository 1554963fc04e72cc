"""Checkpoints with quantised experts, as compressed-tensors and transformers write them.

Each writer changes the folder in place, and returns the dequantised weights under transformers' own names.
"""

from unittest import mock

import torch
import transformers
from compressed_tensors_writer import compressed
from measures import load
from safetensors.torch import load_file, save_file

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
GRANITE_STACKS = "input_linear", "output_linear"


def compressed_experts(folder, preset, router, modules=PROJECTIONS, **options):
    """The package quantises only `Linear`s, so the router and the experts first become those.

    `router` is its name within a layer. Granite's stacks become one tall `Linear` each, as llm-compressor
    made them before it had modules for each expert.
    """
    model, block = load(folder, "bfloat16"), router.split(".")[0]
    count, is_tall = model.config.num_local_experts, modules == GRANITE_STACKS
    weights, sources = model.state_dict(), {}
    for key in (key for key in weights if key.endswith(".experts.down_proj")):
        layer, own, *_ = key.rsplit(".", 3)
        scores = next(key for key in weights if key.startswith(f"{layer}.{own}.") and "experts" not in key)
        sources[scores] = [f"{layer}.{router}"]
        for stack, parts in (("gate_up_proj", modules[:-1]), ("down_proj", modules[-1:])):
            experts = [""] if is_tall else [f"experts.{index}." for index in range(count)]
            names = [f"{layer}.{block}.{expert}{part}" for expert in experts for part in parts]
            sources[f"{layer}.{own}.experts.{stack}"] = names
        delattr(model.get_submodule(layer), own)
    for key, names in sources.items():
        for name, weight in zip(names, weights[key].flatten(0, -2).chunk(len(names)), strict=True):
            _add_linear(model, name, weight)

    result = compressed(folder, preset, model=model, **options)
    for key, names in sources.items():
        result[key] = torch.cat([result.pop(f"{name}.weight") for name in names]).view_as(weights[key])
    if is_tall:
        stored = load_file(path := folder / "model.safetensors")
        stacks = {key: stored[key].unflatten(0, (count, -1)) for key in stored if "put_linear." in key}
        save_file({key: tensor.clone() for key, tensor in (stored | stacks).items()}, path, {"format": "pt"})
    return result


def repacked(folder, write, **options):
    """The names and shapes that llm-compressor's `repack_moe` gives to the int4 experts of `write`."""
    result, path = write(folder, **options), folder / "model.safetensors"
    stored, count = load_file(path), transformers.AutoConfig.from_pretrained(folder).num_local_experts
    for key in [key for key in stored if ".experts.0.down_proj." in key]:
        experts, kind = key.split(".0.down_proj.")
        for stack, parts in (("gate_up_proj", PROJECTIONS[:2]), ("down_proj", PROJECTIONS[2:])):
            each = [[stored.pop(f"{experts}.{i}.{part}.{kind}") for part in parts] for i in range(count)]
            stored[f"{experts}.{stack}.{kind}"] = torch.stack(list(map(torch.cat, each)))
        stored[f"{experts}.novices"] = torch.empty(0)
    save_file(stored, path, {"format": "pt"})
    return result


def _add_linear(module, name, weight):
    *parents, last = name.split(".")
    for parent in parents:
        if not hasattr(module, parent):
            module.add_module(parent, torch.nn.Module())
        module = getattr(module, parent)
    module.add_module(last, linear := torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
    linear.weight = torch.nn.Parameter(weight.clone())


def finegrained_fp8(folder, hub_names, **options):
    """transformers quantises while it loads. It asks for a GPU, which only its forward pass needs."""
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    with mock.patch(f"{quantizer}.validate_environment"):
        config = transformers.FineGrainedFP8Config(**options)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    weights = {key: tensor.float() for key, tensor in model.state_dict().items() if "activation" not in key}
    for key in [key for key in weights if key.endswith("_scale_inv")]:
        scales, weight = weights.pop(key), weights[key.removesuffix("_scale_inv")]
        for axis in (-2, -1):
            scales = scales.repeat_interleave(weight.shape[axis] // scales.shape[axis], axis)
        weight *= scales
    model.save_pretrained(folder, save_original_format=hub_names)
    return weights
