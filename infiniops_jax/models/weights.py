"""Loads a checkpoint's tensors into a model's weights. Each device reads only its shard."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from tqdm import tqdm

from infiniops_jax import QuantizedWeight
from infiniops_jax.checkpoint.quantization.matrix import Matrix
from infiniops_jax.checkpoint.quantization.packing import QuantizedParameter
from infiniops_jax.checkpoint.shards import EACH_EXPERT, Parameter, slices_in
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.devices import AXIS, Devices
from infiniops_jax.models.config import MAX_VOCABULARY, Config
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.kv_scales import kv_scale_names
from infiniops_jax.models.parameters import ExpertNames, Weights
from infiniops_jax.models.quantized_layout import InputOrder, QuantizedLayout
from infiniops_jax.models.quantized_modules import quantized_matrices
from infiniops_jax.models.unused_tensors import refuse_unused

DTYPES = ("float32", "float16", "bfloat16")
_LEAST_BLOCK_WEIGHTS, _MOST_BLOCK_WEIGHTS = 1 << 18, 1 << 25


def load_weights(
    model: Decoder,
    tensors: Safetensors | RandomTensors,
    dtype: str,
    devices: Devices,
    quantization: str | None = None,
) -> Weights:
    """With `quantization`, the layers' plain matrices are rounded to that format."""
    is_quantized = bool(quantization or (model.metadata.quantization and model.metadata.quantization.formats))
    parameters = _stored_parameters(model, tensors, devices.size, is_quantized)
    (embedding,) = parameters.embedding.slices
    if dtype == "auto":
        dtype = model.metadata.dtype or tensors.dtype_of(embedding)
    if dtype not in DTYPES:
        raise ValueError(
            f"The model's dtype must be one of {', '.join(DTYPES)}, got {dtype!r}. Pass `dtype`."
        )
    element = jnp.dtype(dtype)

    # Any refusal comes before the long read.
    matrices = quantized_matrices(model, parameters, tensors, element, quantization)
    unused = tensors.unused_by(
        [each for each in slices_in(parameters) if each.name not in matrices]
    ).difference(
        kv_scale_names(model, stored_location(model, tensors)[0]),
        *(each.tensors for each in matrices.values()),
    )
    refuse_unused(tensors.name, unused)
    head = parameters.head and parameters.head.slices[0]
    if model.config.tied and head and head.name not in matrices and tensors.are_equal(embedding, head):
        parameters = parameters._replace(head=None)
    weights = load_parameters(model.config, parameters, matrices, tensors, element, devices)
    return (
        _with_weak_attention(weights)
        if model.config.experts and isinstance(tensors, RandomTensors)
        else weights
    )


def load_parameters(
    config: Config,
    parameters: Any,
    matrices: Mapping[str, Matrix],
    tensors: Safetensors | RandomTensors,
    element: np.dtype,
    devices: Devices,
) -> Any:
    """The same tree with an array in the place of each `Parameter`. Those in `matrices` are quantised."""
    if matrices:
        parameters = QuantizedLayout(config, matrices, devices.size).applied_to(parameters)

    size = sum(_bytes_on_each(each, element, devices.size) for each in jax.tree.leaves(parameters))
    formats = sorted({matrix.format for matrix in matrices.values()})
    _check_room(config, size, " and ".join([*formats, element.name]), devices)

    bar = tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, disable=None, leave=False)

    def load(parameter: Parameter | QuantizedParameter | InputOrder) -> Any:
        loaded: jax.Array | QuantizedWeight
        if isinstance(parameter, QuantizedParameter):
            loaded = _load_quantized(parameter, devices, size)
        elif isinstance(parameter, InputOrder):
            sharding = _sharding(parameter.axis, devices)
            loaded = jax.make_array_from_callback(
                parameter.values.shape, sharding, parameter.values.__getitem__
            )
        else:
            loaded = _load_plain(parameter, tensors, element, devices)
        bar.update(_bytes_on_each(parameter, element, devices.size))
        return loaded

    with bar:
        return jax.tree.map(load, parameters)


def stored_location(model: Decoder, tensors: Safetensors | RandomTensors) -> tuple[str, str]:
    """The prefix of the body's tensors in this checkpoint, and the head's name."""
    found = (location for location in model.locations if f"{location[0]}norm.weight" in tensors)
    return next(found, model.locations[0])


def _with_weak_attention(weights: Weights) -> Weights:
    """At full strength, random attention makes a sequence's tokens so alike that they share experts."""
    layers = [layer._replace(attention_norm=layer.attention_norm / 64) for layer in weights.layers]
    return weights._replace(layers=layers)


def _load_plain(
    parameter: Parameter, tensors: Safetensors | RandomTensors, dtype: np.dtype, devices: Devices
) -> jax.Array:
    if parameter.axis is None:
        arrays = tensors.load(parameter, dtype, list(devices.local.values()))
    else:
        arrays = [
            tensors.load(parameter.shard(rank, devices.size), dtype, [device])[0]
            for rank, device in devices.local.items()
        ]
    return jax.make_array_from_single_device_arrays(
        parameter.shape, _sharding(parameter.axis, devices), arrays
    )


def _load_quantized(parameter: QuantizedParameter, devices: Devices, model_bytes: int) -> QuantizedWeight:
    def join(whole: jax.ShapeDtypeStruct, *shards: jax.Array) -> jax.Array:
        # Where a row has one scale, every device that shares the row has it.
        axis = None if whole.shape == shards[0].shape else parameter.layout.axis
        return jax.make_array_from_single_device_arrays(whole.shape, _sharding(axis, devices), list(shards))

    # A block's temporaries take up to 16 bytes a weight, so they stay within 6% of the model.
    block_weights = min(max(model_bytes // 256, _LEAST_BLOCK_WEIGHTS), _MOST_BLOCK_WEIGHTS)
    # By their leaves, since a shard of one group has the structure of a weight with no groups.
    whole, structure = jax.tree.flatten(parameter.whole)
    shards = map(jax.tree.leaves, parameter.build(devices.local, block_weights))
    return jax.tree.unflatten(structure, map(join, whole, *shards))


def _sharding(axis: int | None, devices: Devices) -> Sharding:
    return devices.sharding() if axis is None else devices.sharding(*[None] * axis, AXIS)


def _bytes_on_each(parameter: Parameter | QuantizedParameter | InputOrder, dtype: np.dtype, size: int) -> int:
    if isinstance(parameter, QuantizedParameter):
        return parameter.shard.nbytes
    if isinstance(parameter, InputOrder):
        return parameter.values.nbytes // (1 if parameter.axis is None else size)
    return math.prod(parameter.shard(0, size).shape) * dtype.itemsize


def _stored_parameters(
    model: Decoder, tensors: Safetensors | RandomTensors, size: int, quantized: bool
) -> Any:
    """Under the names that this checkpoint uses. There is a head if it may differ from the embedding."""
    body, head = stored_location(model, tensors)
    parameters = model.parameters(size, body, head, quantized, _stored_expert_names(model, tensors, body))
    if not model.config.tied:
        return parameters
    # Tied weights may be stored under either name, or under both. If the two differ, both are used.
    if not _is_stored(head, tensors):
        return parameters._replace(head=None)
    if parameters.embedding.slices[0].name not in tensors:
        return parameters._replace(embedding=parameters.head, head=None)
    return parameters


def _stored_expert_names(
    model: Decoder, tensors: Safetensors | RandomTensors, body: str
) -> ExpertNames | None:
    """Those that match the most tensors, so that one that is missing is reported under its own name."""
    layers = [f"{body}layers.{index}." for index in range(model.config.layers)]

    def matches(names: ExpertNames) -> int:
        own = [
            name.replace(EACH_EXPERT, "0")
            for name in (f"{names.router}.weight", names.gate_up[0], names.down)
        ]
        return sum(_is_stored(layer + name, tensors) for layer in layers for name in own)

    return max(model.expert_names, key=matches, default=None)


def _is_stored(weight: str, tensors: Safetensors | RandomTensors) -> bool:
    """Whether plain or quantised."""
    module = weight.removesuffix(".weight")
    names = weight, f"{module}.qweight", f"{module}.weight_packed", f"{weight}.weight_packed"
    return any(name in tensors for name in names)


def _check_room(config: Config, size: int, dtype: str, devices: Devices) -> None:
    if size > (free := devices.free_bytes()):
        each = f" on each of {devices.size} devices" if devices.size > 1 else ""
        mlp = f"an `intermediate_size` of {config.mlp}"
        if config.experts:
            mlp = f"{config.experts.count} experts with a width of {config.experts.width}"
        raise MemoryError(
            f"The weights need {size / 1e9:.2f} GB in {dtype}{each}, and {devices.first_local} has "
            f"{free / 1e9:.2f} GB free. config.json gives {config.layers} layers, a `hidden_size` of "
            f"{config.hidden}, {mlp} and a `vocab_size` of {config.vocabulary}."
        )
    if config.vocabulary > MAX_VOCABULARY:  # A narrow model's weights may fit where its logits would not.
        raise ValueError(
            f"`vocab_size` in config.json must be at most {MAX_VOCABULARY:,}, got {config.vocabulary}."
        )
