"""Writes quantised checkpoints in NumPy, each beside a float32 one of the weights that it stands for."""

import json
import shutil
import zlib

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_config, write_checkpoint

FP8 = jnp.float8_e4m3fn
# On two devices, groups of 64 and of 128 cross the edge of the MLP's shards.
MODEL = {
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_attention_heads": 4,
    "head_dim": 32,
    "num_hidden_layers": 1,
    "tie_word_embeddings": False,
    "vocab_size": 264,
    "torch_dtype": "float16",
}
LAYER = "model.layers.0."
Q, K, V, OUT = (f"{LAYER}self_attn.{name}_proj" for name in "qkvo")
GATE, UP, DOWN = (f"{LAYER}mlp.{name}_proj" for name in ("gate", "up", "down"))


def words(values, columns=range(8)):
    """Each eight of a row in an int32, whose nibble `i` is their `columns[i]`."""
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % 8)]).astype(np.uint32)
    return sum(values[:, column::8] << np.uint32(4 * i) for i, column in enumerate(columns)).view(np.int32)


def _int4(rng, shape, group, symmetric, reordered):
    """Random values, scales, zero points and each input's group, and the weight that they make."""
    rows, columns = shape
    groups = np.arange(columns) // (columns if group == -1 else group)
    if reordered:  # Modules with the same input have the same order, unless each is to have its own.
        groups = (rng if reordered == "apart" else np.random.default_rng(columns)).permutation(groups)
    grid = rows, groups.max() + 1
    zeros = np.full(grid, 8) if symmetric else rng.integers(16, size=grid)
    values = (zeros[:, groups] + rng.integers(-7, 8, shape)).clip(0, 15)
    scales = (rng.uniform(0.2, 0.4, grid) * rng.choice([-1, 1], grid) / columns**0.5).astype(np.float16)
    return values, scales, zeros, groups, (values - zeros[:, groups]) * scales[:, groups].astype(np.float64)


def awq(group=32, **more):
    def module(rng, shape):
        values, scales, zeros, _, weight = _int4(rng, shape, group, False, False)
        qweight, qzeros = (words(each.T, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (values, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, weight

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    return config | more, module


def gptq(group=32, sym=False, desc_act=False, version="gptq", borrows=False, **more):
    def module(rng, shape):
        values, scales, zeros, groups, weight = _int4(rng, shape, group, sym, desc_act)
        qzeros = words((zeros.T - 1) % 16 if version == "gptq" and not borrows else zeros.T)
        if borrows:
            qzeros = qzeros - np.int32(0x11111111)
        tensors = {"qweight": words(values).T, "qzeros": qzeros, "scales": scales.T}
        return tensors | {"g_idx": groups.astype(np.int32)}, weight

    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": sym, "desc_act": bool(desc_act)}
    meta = {"meta": {"quantizer": ["gptqmodel:2.2.0"]}} if borrows else {}
    return config | {"checkpoint_format": version} | meta | more, module


def compressed(format, weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return config | {"ignore": ["lm_head"]} | more


def w4a16(group=32, symmetric=True, actorder=None, **more):
    def module(rng, shape):
        values, scales, zeros, groups, weight = _int4(rng, shape, group, symmetric, actorder == "group")
        tensors = {"weight_packed": words(values), "weight_scale": scales, "weight_shape": np.int64(shape)}
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
        return tensors | ({"weight_g_idx": groups.astype(np.int32)} if actorder == "group" else {}), weight

    strategy = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "actorder": actorder} | strategy
    return compressed("pack-quantized", weights, **more), module


def _fp8_module(block, scale_name="weight_scale", scale_dtype=np.float32, static=False):
    def module(rng, shape):
        rows, columns = (np.arange(n) // (size or n) for n, size in zip(shape, block, strict=True))
        values = (rng.normal(size=shape) * 50).astype(FP8)
        grid = rng.uniform(0.02, 0.04, (rows[-1] + 1, columns[-1] + 1)) / shape[1] ** 0.5
        grid = grid.astype(scale_dtype)
        tensors = {"weight": values, scale_name: grid.reshape(1) if block == (None, None) else grid}
        weight = values.astype(np.float64) * grid.astype(np.float64)[rows][:, columns]
        return tensors | ({"input_scale": np.float32([0.01])} if static else {}), weight

    return module


def compressed_fp8(strategy, activations=None, **more):
    block = {"tensor": (None, None), "channel": (1, None), "block": (128, 128)}[strategy]
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = fp8 | {"strategy": strategy, "block_structure": [128, 128] if strategy == "block" else None}
    inputs = activations and fp8 | {"dynamic": activations == "dynamic"}
    config = compressed("float-quantized", weights, inputs, **more)
    return config, _fp8_module(block, static=activations == "static")


def block_fp8(**more):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return config | more, _fp8_module((128, 128), "weight_scale_inv", jnp.bfloat16)


def write_quantized(root, form, plain=("lm_head",), fuse=False, **changes):
    """`root / "quantized"` and `root / "plain"`. With `fuse`, the first is a Phi-3."""
    (config, module), folder = form, write_checkpoint(root / "plain", "float16", **MODEL | changes)
    exact = {name: each.astype(np.float32) for name, each in load_file(folder / "model.safetensors").items()}
    stored = {name: each.astype(np.float16) for name, each in exact.items()}
    modules = {name[:-7]: [name] for name in exact if name.endswith(("_proj.weight", "lm_head.weight"))}
    for fused, parts in (
        {"self_attn.qkv_proj": (Q, K, V), "mlp.gate_up_proj": (GATE, UP)}.items() if fuse else ()
    ):
        modules[LAYER + fused] = [modules.pop(part)[0] for part in parts]
    for name, parts in modules.items():
        if name not in plain:
            ends = np.cumsum([len(stored.pop(part)) for part in parts])
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            tensors, weight = module(rng, (ends[-1], exact[parts[0]].shape[1]))
            stored |= {f"{name}.{kind}": tensor for kind, tensor in tensors.items()}
            exact |= dict(zip(parts, np.split(weight.astype(np.float32), ends[:-1]), strict=True))
    save_tensors(folder, exact)
    quantized = shutil.copytree(folder, root / "quantized")
    save_tensors(quantized, stored)
    edit_config(quantized, quantization_config=config, **{"model_type": "phi3"} if fuse else {})
    return quantized, folder


def save_tensors(folder, tensors):
    save_file(
        {name: np.array(each, order="C") for name, each in tensors.items()}, folder / "model.safetensors"
    )


def load_tensors(folder):
    """The library reads no fp8 into NumPy."""
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    dtypes = {"F8_E4M3": FP8, "BF16": jnp.bfloat16, "F16": "f2", "F32": "f4", "I32": "i4", "I64": "i8"}
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], dtypes[entry["dtype"]])
        .reshape(entry["shape"])
        .copy()
        for name, entry in json.loads(data[8:start]).items()
    }


def edit_tensors(folder, changes):
    """A change is a new tensor, a function of the old one, or `None` to remove it."""
    tensors = load_tensors(folder)
    tensors |= {name: new(tensors[name]) if callable(new) else new for name, new in changes.items()}
    save_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})
