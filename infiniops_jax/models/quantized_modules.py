"""Which of a model's modules are quantised, and where their values come from."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

import numpy as np

from infiniops_jax.checkpoint.files import GPTQ_CONFIG, ModelFiles
from infiniops_jax.checkpoint.quantization.configs import read_quantization
from infiniops_jax.checkpoint.quantization.made import random_matrix, rounded_matrix
from infiniops_jax.checkpoint.quantization.matrix import Matrix
from infiniops_jax.checkpoint.quantization.scheme import Readings, Role
from infiniops_jax.checkpoint.quantization.stacked import Stack
from infiniops_jax.checkpoint.quantization.stored import stored_matrix
from infiniops_jax.checkpoint.quantization.stored_experts import stored_experts
from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.checkpoint.shards import TensorSlice, slices_in
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.models.config import Config
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.metadata import Quantization
from infiniops_jax.models.parameters import ExpertLayer, ExpertNames
from infiniops_jax.ops._packing import GROUP_SIZES

QUANTIZATIONS = ("fp8", "int4")  # What `quantization=` takes.


def with_quantization(model: Decoder, raw: Settings) -> Decoder:
    """The model with what a `quantization_config` says about each of its modules."""
    config = read_quantization(raw)
    # A config may name a module as transformers does in memory, which is another of the family's locations.
    namings = product(model.locations, model.expert_names or [None])
    aliases = [model.parameters(1, *location, expert_names=names) for location, names in namings]
    modules = [list(_modules(parameters)) for parameters in aliases]
    roles = {name: role for each in modules for name, role in each}
    found, routers = config.readings(roles), set(map(_module, _routers(aliases[0].layers)))
    experts = {_module(each) for each in slices_in(aliases[0]) if each.experts}
    readings: dict[str, Readings] = {}
    for names in zip(*([name for name, _ in each] for each in modules), strict=True):
        every = [reading for name in names for reading in found[name]]
        if roles[names[0]] == "embedding" and any(every):
            raise ValueError(f"a quantised embedding is not supported, and this quantises {names[0]}")
        # Exclusions are explicit, so one under any of the names is the likeliest reading. But "gate" means
        # the router and not the experts' `gate_up_proj`, and most writers leave a router plain unasked.
        own = names[:1] if names[0] in experts else names
        is_excluded = names[0] in routers or any(found[name][:1] == (None,) for name in own)
        likeliest = [None] if is_excluded or not every else []
        readings |= {name: tuple(dict.fromkeys([*likeliest, *found[name], *every])) for name in names}
    quantization = Quantization(readings, config.has_kv_scales)
    return replace(model, metadata=replace(model.metadata, quantization=quantization))


def with_gptq_config(model: Decoder, files: ModelFiles, tensors: Safetensors) -> Decoder:
    """The file is looked for only when the tensors need it, so other models ask the hub for nothing more."""
    if model.metadata.quantization or not any(name.endswith(".qweight") for name in tensors):
        return model
    with files.settings(GPTQ_CONFIG) as raw:
        if raw:
            return with_quantization(model, Settings({"quant_method": "gptq"} | raw))
    raise ValueError(
        f"The checkpoint {files.name!r} has the quantised tensor "
        f"{min(name for name in tensors if name.endswith('.qweight'))!s:.200}, but neither a "
        f"`quantization_config` in config.json nor a {GPTQ_CONFIG}."
    )


def format_to_round_to(model: Decoder, asked: str | None) -> str | None:
    """`None` if the option has nothing to do, because it is not given or the checkpoint is in that format."""
    stored = model.metadata.quantization.formats if model.metadata.quantization else set()
    if asked and stored - {asked}:
        raise ValueError(
            f"`quantization={asked!r}` is for a checkpoint that is not quantised, and this one already has "
            f"{' and '.join(sorted(stored))} weights. Leave the option out."
        )
    return None if stored else asked


def quantized_matrices(
    model: Decoder, parameters: Any, tensors: Safetensors | RandomTensors, dtype: np.dtype, format: str | None
) -> dict[str, Matrix]:
    """By the name that each module's plain weight would have. With `format`, the layers are rounded to it."""
    if format:
        return rounded_matrices(model.config, parameters.layers, tensors, dtype, format)
    if not (quantization := model.metadata.quantization):
        return {}
    used = {each.name for each in slices_in(parameters)}
    matrices, stacks = {}, dict(_stacks(parameters.layers))
    for name, weight in _weights_in([parameters.layers, parameters.head]).items():
        readings = quantization.readings[module := _module(weight)]
        if isinstance(tensors, RandomTensors):
            matrix = random_matrix(weight, readings[0], dtype) if readings[0] else None
        elif weight.experts:
            matrix = stored_experts(tensors, weight, stacks[name], readings)
        else:
            matrix = stored_matrix(tensors, module, weight.shape, readings, f"{module}.bias" in used)
        if matrix:
            matrices[name] = matrix
    return matrices


def rounded_matrices(
    config: Config, layers: Any, tensors: Safetensors | RandomTensors, dtype: np.dtype, format: str
) -> dict[str, Matrix]:
    widths = config.hidden, config.heads * config.head_size, *config.mlp_widths
    size = max((n for n in GROUP_SIZES if all(width % n == 0 for width in widths)), default=min(GROUP_SIZES))
    weights = _weights_in(layers)
    for router in _routers(layers):  # It is small, and an error in it sends a token to another expert.
        del weights[router.name]
    return {name: rounded_matrix(tensors, each, format, size, dtype) for name, each in weights.items()}


def _weights_in(parameters: Any) -> dict[str, TensorSlice]:
    matrices = (each for each in slices_in(parameters) if len(each.shape) == 2)
    return {each.name: TensorSlice.whole(each.name, *each.shape, experts=each.experts) for each in matrices}


def _routers(layers: Any) -> list[TensorSlice]:
    return slices_in([layer.router for layer in layers if isinstance(layer, ExpertLayer)])


def _stacks(layers: Any) -> Iterator[tuple[str, Stack]]:
    """For the name of each projection of the experts."""
    for layer in (each for each in layers if isinstance(each, ExpertLayer)):
        router, gate, up, down = (each.name for each in slices_in([layer.router, layer.w1, layer.w2]))
        pairs = zip(router.split("."), down.split("."), strict=False)
        block = ".".join(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        names = ExpertNames.stacked(router, block)
        for half, name in enumerate((gate, up)):
            yield name, Stack(names.gate_up[0], None if gate == up else half, is_fused=gate == up)
        yield down, Stack(names.down)


def _module(weight: TensorSlice) -> str:
    """Its name in a config. The first expert stands for all of a layer's."""
    return weight.name_for(0).removesuffix(".weight")


def _modules(parameters: Any) -> Iterator[tuple[str, Role]]:
    """One for each slice of a matrix, so that the same model under other names gives as many."""
    parts: dict[Role, Any] = {
        "embedding": parameters.embedding,
        "linear": parameters.layers,
        "head": parameters.head,
    }
    for role, part in parts.items():
        yield from ((_module(each), role) for each in slices_in(part) if len(each.shape) == 2)
