"""Puts a checkpoint's tensors into the model's weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from infiniops_jax.llama.checkpoint import RandomTensors, Safetensors, joined_shape
from infiniops_jax.llama.config import Config
from infiniops_jax.llama.device import Devices
from infiniops_jax.llama.model import Layer, Linear, Weights

DTYPES = ("float32", "float16", "bfloat16")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_weights(
    config: Config, tensors: Safetensors | RandomTensors, dtype: str, devices: Devices
) -> Weights:
    device = devices.first_local
    # Tied weights may be stored under either name, or under both, which transformers keeps apart.
    table_name = _HEAD if config.tied and _HEAD in tensors and _EMBEDDING not in tensors else _EMBEDDING
    has_own_head = not config.tied or (_HEAD in tensors and _EMBEDDING in tensors)
    if dtype == "auto":
        dtype = config.dtype or tensors.dtype_of(table_name)
    if dtype not in DTYPES:
        raise ValueError(
            f"The model's dtype must be one of {', '.join(DTYPES)}, got {dtype!r}. Pass `dtype`."
        )
    element = jnp.dtype(dtype)

    table = config.vocabulary, config.hidden
    plan = (
        {table_name: table},
        [_plan_layer(config, f"model.layers.{index}") for index in range(config.layers)],
        {"model.norm.weight": (config.hidden,)},
        {_HEAD: table} if has_own_head else None,
    )
    all_parts, structure = jax.tree.flatten(plan, is_leaf=lambda node: isinstance(node, dict))
    needed = sum(math.prod(joined_shape(parts)) for parts in all_parts) * element.itemsize
    if needed > (free := devices.free_bytes()):
        raise MemoryError(
            f"The weights need {needed / 1e9:.2f} GB in {dtype}, and {device} has {free / 1e9:.2f} GB free."
        )

    arrays = []
    with tqdm(
        desc="Loading weights", total=needed, unit="B", unit_scale=True, disable=None, leave=False
    ) as bar:
        for parts in all_parts:
            arrays.append(tensors.load(parts, element, device))
            bar.update(arrays[-1].nbytes)
    embedding, layers, final_norm, head = jax.tree.unflatten(structure, arrays)
    angles = config.rope.table(config.context, config.head_size)
    return Weights(
        embedding, jax.device_put(angles, device), layers, final_norm, head if has_own_head else embedding
    )


def _plan_layer(config: Config, prefix: str) -> Layer:
    """A `Layer` with the names and shapes of its parts in the place of each array."""

    def norm(name: str, width: int) -> Any:
        return {f"{prefix}.{name}.weight": (width,)}

    def linear(block: str, inputs: int, **outputs: int) -> Linear:
        names = {f"{prefix}.{block}.{name}_proj": width for name, width in outputs.items()}
        weight: Any = {f"{name}.weight": (width, inputs) for name, width in names.items()}
        bias: Any = {f"{name}.bias": (width,) for name, width in names.items()}
        return Linear(
            weight, bias if (config.mlp_bias if block == "mlp" else config.attention_bias) else None
        )

    q_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
    return Layer(
        attention_norm=norm("input_layernorm", config.hidden),
        qkv=linear("self_attn", config.hidden, q=q_width, k=kv_width, v=kv_width),
        q_norm=norm("self_attn.q_norm", config.head_size) if config.head_norms else None,
        k_norm=norm("self_attn.k_norm", config.head_size) if config.head_norms else None,
        attention_out=linear("self_attn", q_width, o=config.hidden),
        mlp_norm=norm("post_attention_layernorm", config.hidden),
        gate_up=linear("mlp", config.hidden, gate=config.mlp, up=config.mlp),
        down=linear("mlp", config.mlp, down=config.hidden),
    )
