"""A small made checkpoint in each quantised format, and the same model with its weights dequantised."""

import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from auto_round_writers import awq, block_fp8, gptq
from compressed_tensors_writer import compressed
from made_families import make_family
from safetensors.torch import load_file, save_file

FORMATS = {
    "awq": partial(awq, group_size=64),
    "awq-symmetric-skips": partial(awq, group_size=128, sym=True, skipped="down_proj"),
    "gptq": partial(gptq, group_size=32),
    "gptq-wrapped-zeros": partial(gptq, group_size=32, zero="wraps"),
    "gptq-borrowed-zeros": partial(gptq, group_size=32, zero="borrows"),
    "gptq-partial-group-desc-act": partial(gptq, group_size=128, sym=True, desc_act=True),
    "gptq-head": partial(gptq, group_size=64, sym=True, head=True),
    "gptq-symmetric": partial(gptq, group_size=128, sym=True),
    "gptq-whole-rows": partial(gptq, group_size=-1, sym=True),
    "gptq-desc-act": partial(gptq, group_size=32, desc_act=True),
    "gptq-v2": partial(gptq, group_size=32, version=2),
    "gptq-v2-symmetric-skips": partial(gptq, group_size=64, version=2, sym=True, skipped="layers.1.mlp"),
    "gptq-v2-desc-act": partial(gptq, group_size=64, version=2, desc_act=True),
    "w4a16": partial(compressed, preset="W4A16"),
    "w4a16-asymmetric": partial(compressed, preset="W4A16_ASYM", group_size=32),
    "w4a16-channel": partial(compressed, preset="W4A16_ASYM", strategy="channel", group_size=None),
    "w4a16-ignores": partial(
        compressed, preset="W4A16", group_size=64, ignore=["re:.*0.self_attn", "model.layers.1.mlp.down_proj"]
    ),
    "fp8-tensor": partial(compressed, preset="FP8"),
    "fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "fp8-block": partial(compressed, preset="FP8_BLOCK"),
    "fp8-weights-only": partial(compressed, preset="FP8_DYNAMIC", weights_only=True),
    "fp8-ignores": partial(compressed, preset="FP8_DYNAMIC", ignore=["re:.*o_proj"]),
    "fp8-ignores-part-of-a-fused-layer": partial(compressed, preset="FP8", ignore=["re:.*[.](k|up)_proj"]),
    "qwen3-fp8": block_fp8,
    "qwen3-fp8-bfloat16-scales-skips": partial(
        block_fp8, scale_dtype=torch.bfloat16, skipped="model.layers.0.mlp.down_proj"
    ),
    "kv-scales": partial(compressed, preset="W4A16", group_size=64, kv_strategy="tensor"),
    "kv-scales-by-head": partial(
        compressed, preset="FP8_DYNAMIC", weights_only=True, kv_strategy="attn_head"
    ),
}


class Twins(NamedTuple):
    quantized: Path
    dequantized: Path


def make_twins(name, family, folder, write=None, **changes):
    """`write` is for a format that is not among `FORMATS`."""
    twins = Twins(folder / "quantized", folder / "dequantized")
    # 320 leaves a partial block of 128. 384 is an odd number of groups of 128.
    width = 320 if "fp8" in name or "partial" in name else 384
    # auto-round packs a head's rows 32 at a time.
    make_family(family, twins.quantized, **{"intermediate_size": width, "vocab_size": 1024} | changes)
    _make_uneven(twins.quantized / "model.safetensors")
    shutil.copytree(twins.quantized, twins.dequantized)
    weights = {key: tensor.contiguous() for key, tensor in (write or FORMATS[name])(twins.quantized).items()}
    save_file(weights, twins.dequantized / "model.safetensors", {"format": "pt"})
    return twins


def _make_uneven(path):
    """Normal weights would give every block about the same scale, and every zero point would be near 8."""
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for weight in (tensor for key, tensor in tensors.items() if key.endswith("_proj.weight")):
        for block in (block for rows in weight.split(128) for block in rows.split(128, dim=1)):
            block *= torch.empty(()).uniform_(0.4, 1.4)
        weight[::19, :64].abs_()  # Zero points of 0.
        weight[5::19, -64:].abs_().neg_()  # And of 15.
    save_file(tensors, path, {"format": "pt"})
