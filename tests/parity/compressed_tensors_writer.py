"""Checkpoints whose tensors and config compressed-tensors writes, as it does for llmcompressor."""

import torch
from measures import load
from safetensors.torch import load_file, save_file


@torch.no_grad()
def compressed(folder, preset, ignore=(), kv_strategy=None, weights_only=False, model=None, **weight_options):
    """Changes the folder in place, and returns the dequantised weights in float32."""
    # Imported here, so that the other parity tests run without it.
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    scheme = {
        "targets": ["Linear"],
        "weights": PRESET_SCHEMES[preset]["weights"].model_dump() | weight_options,
        "input_activations": None if weights_only else PRESET_SCHEMES[preset].get("input_activations"),
    }
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        ignore=["lm_head", *ignore],
        kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": kv_strategy} if kv_strategy else None,
    )
    path, model = folder / "model.safetensors", model or load(folder, "bfloat16")
    original = set(load_file(path)) | (set(model.state_dict()) - {"lm_head.weight"})
    apply_quantization_config(model, config)
    _calibrate(model)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {
        key: tensor.clone().contiguous()
        for key, tensor in model.state_dict().items()
        if key != "lm_head.weight" or key in original
    }
    save_file(stored, path, {"format": "pt"})
    # It would list the modules that the patterns matched, but published configs have patterns too.
    compressor.quantization_config.ignore = ["lm_head", *ignore]
    compressor.update_config(folder)

    for key, parameter in model.named_parameters():
        if key.endswith("weight_scale"):  # The package dequantises in the dtype of the scales.
            parameter.data = parameter.data.float()
    compressor.decompress_model(model)
    return {key: tensor.float() for key, tensor in model.state_dict().items() if key in original}


def _calibrate(model):
    from compressed_tensors.quantization.utils import calculate_qparams

    for module in model.modules():
        if hasattr(module, "weight_scale"):
            arguments = module.quantization_scheme.weights
            scale, zero_point = calculate_qparams(*_ranges(module, arguments), arguments)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            module.weight_zero_point.copy_(zero_point.view_as(module.weight_scale))
    for key, parameter in model.named_parameters():
        if key.endswith("input_scale"):
            parameter.fill_(16 / 448)
        elif key.endswith(("k_scale", "v_scale")):
            # These clip many keys and values, and differ, so that a wrong scale shows even in 16 bits.
            least = (2 if key.endswith("k_scale") else 0.8) / 448
            parameter.uniform_(least, 1.8 * least)


def _ranges(linear, arguments):
    """The least and the greatest weight under each scale."""
    rows, columns = linear.weight.shape
    block = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    weight = linear.weight.float()[None]
    least, greatest = (torch.max_pool2d(sign * weight, block, ceil_mode=True)[0] for sign in (-1, 1))
    return -least, greatest
