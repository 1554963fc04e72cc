"""Small Qwen3-MoE checkpoints under the hub's names, plain and quantised."""

import re
import shutil
import zlib
from types import SimpleNamespace

import numpy as np

from support.checkpoints import edit_config, write_checkpoint
from support.quantized_checkpoints import LAYER, MODEL, load_tensors, save_tensors

EXPERTS, HIDDEN = 5, MODEL["hidden_size"]
ROUTER = f"{LAYER}mlp.gate"


def module(expert, kind):
    return f"{LAYER}mlp.experts.{expert}.{kind}_proj"


def write_experts(folder, width=96, dtype="float16"):
    """One layer."""
    rng = np.random.default_rng(1)
    write_checkpoint(folder, dtype, **MODEL | {"model_type": "qwen3"})
    tensors = {name: each for name, each in load_tensors(folder).items() if ".mlp." not in name}
    shapes = {ROUTER: (EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        shapes |= dict.fromkeys([module(expert, "gate"), module(expert, "up")], (width, HIDDEN))
        shapes[module(expert, "down")] = HIDDEN, width
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = (rng.normal(size=shape) * 1.5 / shape[1] ** 0.5).astype(dtype)
    save_tensors(folder, tensors)
    settings = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    edit_config(folder, model_type="qwen3_moe", **settings)
    return folder


def stack_experts(folder):
    """As transformers has them in memory."""
    tensors = load_tensors(folder)
    gate, up, down = (
        np.stack([tensors.pop(f"{module(expert, kind)}.weight") for expert in range(EXPERTS)])
        for kind in ("gate", "up", "down")
    )
    stacks = {"gate_up_proj": np.concatenate([gate, up], 1), "down_proj": down}
    save_tensors(folder, tensors | {f"{LAYER}mlp.experts.{name}": each for name, each in stacks.items()})


def write_quantized_experts(root, form, width=96, chosen="experts", shared_order="(gate|up)_proj"):
    """A checkpoint in which the modules that match `chosen` are quantised, and its plain twin."""
    (config, quantize), plain = form, write_experts(root / "plain", width)
    stored = load_tensors(plain)
    exact = {name: each.astype(np.float32) for name, each in stored.items()}
    for name in [name.removesuffix(".weight") for name in stored if re.search(chosen, name)]:
        values, order = (
            np.random.default_rng(zlib.crc32(each.encode()))
            for each in (name, re.sub(shared_order, "", name))
        )
        rng = SimpleNamespace(
            **{key: getattr(values, key) for key in ("integers", "uniform", "choice", "normal")}
        )
        rng.permutation = order.permutation
        tensors, weight = quantize(rng, stored.pop(f"{name}.weight").shape)
        stored |= {f"{name}.{kind}": tensor for kind, tensor in tensors.items()}
        exact[f"{name}.weight"] = weight.astype(np.float32)
    save_tensors(plain, exact)
    quantized = shutil.copytree(plain, root / "quantized")
    save_tensors(quantized, stored)
    skipped = {"modules_to_not_convert": ["self_attn"], "ignore": ["lm_head", "re:.*self_attn"]}
    edit_config(quantized, quantization_config=config | skipped)
    return quantized, plain
