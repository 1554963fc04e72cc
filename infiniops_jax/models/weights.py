"""Puts a checkpoint's tensors into the model's weights, each device taking its share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from infiniops_jax.checkpoint.shards import Piece, Share
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.devices import AXIS, Devices
from infiniops_jax.models.config import MAX_VOCABULARY, Config
from infiniops_jax.models.llama import Layer, Linear, Weights
from infiniops_jax.models.sharding import Spans, spans_of

DTYPES = ("float32", "float16", "bfloat16")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_weights(
    config: Config, tensors: Safetensors | RandomTensors, dtype: str, devices: Devices
) -> Weights:
    """The weights that are cut, such as `qkv`, are the devices' shares end to end in order of rank."""
    embedding, head = _tables(config, tensors)
    plans = [_plan(config, spans_of(config, devices.size, rank), embedding, head) for rank in devices.local]
    # Any refusal comes before the long read.
    tensors.check([piece for share in jax.tree.leaves(plans[0]) for piece in share.pieces])
    if dtype == "auto":
        dtype = config.dtype or tensors.dtype_of(embedding)
    if dtype not in DTYPES:
        raise ValueError(
            f"The model's dtype must be one of {', '.join(DTYPES)}, got {dtype!r}. Pass `dtype`."
        )
    if config.tied and head and tensors.are_equal(embedding, head):
        head, plans = None, [plan._replace(head=None) for plan in plans]

    element = jnp.dtype(dtype)
    size = sum(math.prod(share.shape) for share in jax.tree.leaves(plans[0])) * element.itemsize
    _check_room(config, size, dtype, devices)

    local = list(devices.local.values())
    bar = tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, disable=None, leave=False)

    def load(*by_device: Share) -> jax.Array:
        if (axis := by_device[0].axis) is None:
            arrays = tensors.load(by_device[0], element, local)
        else:
            arrays = [tensors.load(s, element, [d])[0] for s, d in zip(by_device, local, strict=True)]
        bar.update(arrays[0].nbytes)
        return _join(arrays, axis, devices)

    with bar:
        return jax.tree.map(load, *plans)


def _check_room(config: Config, size: int, dtype: str, devices: Devices) -> None:
    if size > (free := devices.free_bytes()):
        each = f" on each of {devices.size} devices" if devices.size > 1 else ""
        raise MemoryError(
            f"The weights need {size / 1e9:.2f} GB in {dtype}{each}, and {devices.first_local} has "
            f"{free / 1e9:.2f} GB free. config.json gives {config.layers} layers, a `hidden_size` of "
            f"{config.hidden}, an `intermediate_size` of {config.mlp} "
            f"and a `vocab_size` of {config.vocabulary}."
        )
    if config.vocabulary > MAX_VOCABULARY:  # A narrow model's weights may fit where its logits would not.
        raise ValueError(
            f"`vocab_size` in config.json must be at most {MAX_VOCABULARY:,}, got {config.vocabulary}."
        )


def _join(arrays: list[jax.Array], axis: int | None, devices: Devices) -> jax.Array:
    shape = tuple(n * devices.size if index == axis else n for index, n in enumerate(arrays[0].shape))
    sharding = devices.sharding() if axis is None else devices.sharding(*[None] * axis, AXIS)
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


def _tables(config: Config, tensors: Safetensors | RandomTensors) -> tuple[Piece, Piece | None]:
    """The embedding, and the head if it may be another tensor."""
    embedding, head = (Piece.whole(name, config.vocabulary, config.hidden) for name in (_EMBEDDING, _HEAD))
    if not config.tied:
        return embedding, head
    # Tied weights may be stored under either name, or under both. If the two differ, both are used.
    if _HEAD not in tensors:
        return embedding, None
    return (embedding, head) if _EMBEDDING in tensors else (head, None)


def _plan(config: Config, spans: Spans, embedding: Piece, head: Piece | None) -> Any:
    """`Weights` with one device's `Share` in the place of each array."""
    fields: dict[str, Any] = {
        "embedding": Share((embedding,)),
        "layers": [_plan_layer(config, spans, f"model.layers.{index}") for index in range(config.layers)],
        "final_norm": _vector("model.norm.weight", config.hidden),
        "head": Share((head,)) if head else None,
    }
    return Weights(**fields)


def _vector(name: str, width: int) -> Any:
    return Share((Piece.whole(name, width),))


def _plan_layer(config: Config, spans: Spans, prefix: str) -> Layer:
    def norm(name: str, width: int) -> Any:
        return _vector(f"{prefix}.{name}.weight", width)

    def cut_outputs(block: str, biased: bool, **outputs: tuple[int, range]) -> Linear:
        def joined(kind: str, *inputs: int) -> Any:
            pieces = (
                Piece.whole(f"{prefix}.{block}.{name}_proj.{kind}", width, *inputs)._replace(rows=span)
                for name, (width, span) in outputs.items()
            )
            return Share(tuple(pieces), axis=0)

        return Linear(joined("weight", config.hidden), joined("bias") if biased else None)

    def cut_inputs(name: str, biased: bool, width: int, span: range) -> Linear:
        piece = Piece.whole(f"{prefix}.{name}.weight", config.hidden, width)._replace(columns=span)
        weight: Any = Share((piece,), axis=1)
        return Linear(weight, _vector(f"{prefix}.{name}.bias", config.hidden) if biased else None)

    query = config.heads * config.head_size, spans.query
    kv = config.kv_heads * config.head_size, spans.kv
    mlp = config.mlp, spans.mlp
    return Layer(
        attention_norm=norm("input_layernorm", config.hidden),
        qkv=cut_outputs("self_attn", config.attention_bias, q=query, k=kv, v=kv),
        q_norm=norm("self_attn.q_norm", config.head_size) if config.head_norms else None,
        k_norm=norm("self_attn.k_norm", config.head_size) if config.head_norms else None,
        attention_out=cut_inputs("self_attn.o_proj", config.attention_bias, *query),
        mlp_norm=norm("post_attention_layernorm", config.hidden),
        gate_up=cut_outputs("mlp", config.mlp_bias, gate=mlp, up=mlp),
        down=cut_inputs("mlp.down_proj", config.mlp_bias, *mlp),
    )
