"""Loads a checkpoint's tensors into a model's weights. Each device reads only its shard."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from infiniops_jax.checkpoint.shards import Parameter
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.devices import AXIS, Devices
from infiniops_jax.models.config import MAX_VOCABULARY, Config
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.parameters import Weights
from infiniops_jax.models.unused_tensors import refuse_unused

DTYPES = ("float32", "float16", "bfloat16")


def load_weights(
    model: Decoder, tensors: Safetensors | RandomTensors, dtype: str, devices: Devices
) -> Weights:
    parameters = _stored_parameters(model, tensors, devices.size)
    # Any refusal comes before the long read.
    unused = tensors.unused_by(
        [each for parameter in jax.tree.leaves(parameters) for each in parameter.slices]
    )
    refuse_unused(tensors.name, unused)
    (embedding,) = parameters.embedding.slices
    if dtype == "auto":
        dtype = model.metadata.dtype or tensors.dtype_of(embedding)
    if dtype not in DTYPES:
        raise ValueError(
            f"The model's dtype must be one of {', '.join(DTYPES)}, got {dtype!r}. Pass `dtype`."
        )
    if model.config.tied and parameters.head and tensors.are_equal(embedding, *parameters.head.slices):
        parameters = parameters._replace(head=None)

    element = jnp.dtype(dtype)
    shapes = (parameter.shard(0, devices.size).shape for parameter in jax.tree.leaves(parameters))
    size = sum(map(math.prod, shapes)) * element.itemsize
    _check_room(model.config, size, dtype, devices)

    bar = tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, disable=None, leave=False)

    def load(parameter: Parameter) -> jax.Array:
        if parameter.axis is None:
            sharding = devices.sharding()
            arrays = tensors.load(parameter, element, list(devices.local.values()))
        else:
            sharding = devices.sharding(*[None] * parameter.axis, AXIS)
            arrays = [
                tensors.load(parameter.shard(rank, devices.size), element, [device])[0]
                for rank, device in devices.local.items()
            ]
        bar.update(arrays[0].nbytes)
        return jax.make_array_from_single_device_arrays(parameter.shape, sharding, arrays)

    with bar:
        return jax.tree.map(load, parameters)


def _stored_parameters(model: Decoder, tensors: Safetensors | RandomTensors, size: int) -> Any:
    """Under the names that this checkpoint uses. There is a head if it may differ from the embedding."""
    found = (location for location in model.locations if f"{location[0]}norm.weight" in tensors)
    body, head = next(found, model.locations[0])
    parameters = model.parameters(size, body, head)
    if not model.config.tied:
        return parameters
    # Tied weights may be stored under either name, or under both. If the two differ, both are used.
    if head not in tensors:
        return parameters._replace(head=None)
    if parameters.embedding.slices[0].name not in tensors:
        return parameters._replace(embedding=parameters.head, head=None)
    return parameters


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
