"""AWQ, GPTQ and block FP8, as auto-round packs and unpacks them.

A writer changes a checkpoint's folder in place, and returns the dequantised weights in float32.
Each imports the package itself, so that the other parity tests run without it.
"""

import math
import re
import zlib

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_config


def awq(folder, group_size, sym=False, skipped=None):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    def pack(name, linear):
        scales, zeros = _int4_grid(linear, group_size, sym)
        layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T, device="cpu")
        weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, layer.group_size)
        return layer.state_dict(), weight.T

    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": not sym,
        "version": "gemm",
        "modules_to_not_convert": [skipped] if skipped else None,
    }
    return _rewrite(folder, torch.float16, config, pack, skipped)


def gptq(folder, group_size, version=1, sym=False, desc_act=False, skipped=None, zero="clamps", head=False):
    """Version 1 stores a zero point less one, which leaves no room for 0.

    auto-round "clamps": it stores 0, and reads that as 1. GPTQModel 7.4 subtracts from the packed word,
    which stores 15 and "borrows" from the next zero point. Its later source "wraps" each one alone.
    """
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    packer = qlinear_torch_zp if version == 1 and zero == "clamps" else qlinear_torch

    def packed(linear, scales, zeros):
        layer = packer.QuantLinear(4, group_size, linear.in_features, linear.out_features, False, g_idx=True)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, device="cpu")
        return layer

    def pack(name, linear):
        scales, zeros = _int4_grid(linear, group_size, sym)
        layer = packed(linear, scales, zeros)
        if desc_act:  # `pack` knows no order, but `forward` follows one.
            layer.g_idx = layer.g_idx[_activation_order(name, linear.in_features)]
        tensors = layer.state_dict()
        if zero == "wraps":
            tensors["qzeros"] = packed(linear, scales, (zeros - 1) % 16).qzeros
        elif zero == "borrows":
            tensors["qzeros"] = layer.qzeros - 0x11111111
        # `forward` wants a copy of the order for each square of the matrix.
        layer.g_idx = layer.g_idx.repeat(math.ceil(linear.out_features / linear.in_features))
        return tensors, layer.float()(torch.eye(linear.in_features)).T

    config = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
        "lm_head": head,
        **({"meta": {"quantizer": ["gptqmodel:7.4.0"]}} if zero == "borrows" else {}),
        **({"checkpoint_format": "gptq_v2"} if version == 2 else {}),
        **({"dynamic": {f"-:.*{re.escape(skipped)}.*": {}}} if skipped else {}),
    }
    return _rewrite(folder, torch.float16, config, pack, skipped, head)


def block_fp8(folder, scale_dtype=torch.float32, skipped=None):
    """Under the names and the config of Qwen3's FP8 checkpoints."""
    from auto_round.data_type.fp8 import quant_block_fp_sym

    def pack(name, linear):
        rounded, scales, _ = quant_block_fp_sym(linear.weight)
        rows, columns = (torch.arange(size) // 128 for size in rounded.shape)
        values = (rounded / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        stored = scales.to(scale_dtype)
        return {"weight": values, "weight_scale_inv": stored}, rounded * (stored / scales)[rows][:, columns]

    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        **({"modules_to_not_convert": ["lm_head", skipped]} if skipped else {}),
    }
    return _rewrite(folder, torch.bfloat16, config, pack, skipped)


def _int4_grid(linear, group_size, sym):
    """Scales and zero points, both [out, groups]. Half of the symmetric scales are negative."""
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym

    _, scales, zeros = (quant_tensor_sym if sym else quant_tensor_asym)(linear.weight, 4, group_size)
    zeros = torch.full(scales.shape, zeros) if sym else zeros
    return scales.view(linear.out_features, -1), zeros.view(linear.out_features, -1)


def _activation_order(name, size):
    """GPTQ takes it from a layer's input, so layers that share an input share an order."""
    shared = re.sub(r"\.(([qkv]|gate|up)_proj|w[13])$", "", name)
    return torch.randperm(size, generator=torch.Generator().manual_seed(zlib.crc32(shared.encode())))


@torch.no_grad()
def _rewrite(folder, dtype, config, pack, skipped, head=False):
    path, stored, dequantized = folder / "model.safetensors", {}, {}
    for key, tensor in load_file(path).items():
        name, tensor = key.removesuffix(".weight"), tensor.to(dtype)
        is_layer = name.endswith(("_proj", ".w1", ".w2", ".w3")) or (head and name == "lm_head")
        if is_layer and not (skipped and skipped in name):
            linear = torch.nn.Linear(*tensor.shape[::-1], bias=False)
            linear.weight.copy_(tensor)
            parts, dequantized[key] = pack(name, linear)
            stored |= {f"{name}.{part}": value.contiguous() for part, value in parts.items()}
        else:
            stored[key], dequantized[key] = tensor.clone(), tensor.float()
    save_file(stored, path, {"format": "pt"})
    edit_config(folder, quantization_config=config, dtype=str(dtype).removeprefix("torch."))
    return dequantized
