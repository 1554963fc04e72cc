"""Makes the drafter of each method, with its weights on the devices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from infiniops_jax._primitive.sharding import varying_axes
from infiniops_jax.engine.devices import AXIS, Devices
from infiniops_jax.engine.expert_calls import ExpertCall
from infiniops_jax.engine.kv_cache import CacheLayout
from infiniops_jax.engine.packed_weights import is_packed
from infiniops_jax.engine.probe import probe, probe_inputs
from infiniops_jax.engine.speculation.draft_model import ModelDrafter
from infiniops_jax.engine.speculation.drafter import Drafter
from infiniops_jax.engine.speculation.eagle import EagleDrafter, run_with_streams
from infiniops_jax.engine.speculation.ngram import NgramDrafter
from infiniops_jax.engine.speculation.policy import CPU_COSTS, GPU_COSTS, PassCost, StepCosts
from infiniops_jax.engine.speculation.protocol import EagleHead, Target
from infiniops_jax.engine.steps import StepFunctions
from infiniops_jax.engine.weights import PlacedWeights


class Speculation(NamedTuple):
    """A drafter, and what the engine needs beside it."""

    drafter: Drafter
    weights: PlacedWeights
    costs: StepCosts
    state_type: jax.ShapeDtypeStruct | None = None  # Of one slot's state.


class Drafted(NamedTuple):
    """The target, as the engine has it."""

    steps: StepFunctions
    weights: PlacedWeights
    devices: Devices
    cache_dtype: Any  # If the caller has chosen one.
    experts: Sequence[ExpertCall]


def with_ngrams(target: Drafted, shortest: int, longest: int) -> Speculation:
    no_weights = PlacedWeights([], PartitionSpec(), target.devices)
    return Speculation(NgramDrafter(shortest, longest), no_weights, _costs(target, [], layers=1, shards=1))


def with_draft(target: Drafted, model: Any, weights: Any, is_sharded: bool) -> Speculation:
    """`model` is an `EagleHead` or a `Model`. Unless it is sharded, every device runs all of it."""
    devices, ops = target.devices, target.steps.ops
    specs = PartitionSpec()
    if is_sharded:
        model, specs = model.shard(weights, devices.size, AXIS)
    elif devices.is_multi_process:  # Each process has loaded a copy.
        weights = jax.tree.map(devices.replicate, weights)
    placed, shards = PlacedWeights(weights, specs, devices), devices.size if is_sharded else 1
    vocabulary, layers = target.steps.model.vocab_size, tuple(model.kv_layers)
    if not isinstance(model, EagleHead):
        layout, experts = probe(model, placed, devices)
        layout = replace(layout.stored_as(target.cache_dtype), is_replicated=not is_sharded)
        drafter = ModelDrafter(StepFunctions(model, placed.tree, layout, ops), model.vocab_size < vocabulary)
        body, head = _matrices(placed, model.vocab_size)
        return Speculation(drafter, placed, _costs(target, body + head, len(layers), shards, experts))

    state = _state_type(target, model, placed)
    layout = CacheLayout(layers, (state.dtype,) * len(layers), is_stacked=False, is_replicated=not is_sharded)
    body, head = _matrices(placed, vocabulary)
    if model.target_ids(weights) is None:  # A smaller head counts as a part of the body.
        body += head or _matrices(target.weights, vocabulary)[1]
    eagle = EagleDrafter(model, placed.tree, layout.stored_as(target.cache_dtype), ops)
    return Speculation(eagle, placed, _costs(target, body, len(layers) + 1, shards), state)


def _state_type(target: Drafted, head: EagleHead, weights: PlacedWeights) -> jax.ShapeDtypeStruct:
    model = target.steps.model

    def state(target_arrays: list[jax.Array], arrays: list[jax.Array]) -> jax.Array:
        tokens, kv = probe_inputs(model)
        own = Target(model, target.steps.tree.join(target_arrays))
        streams = run_with_streams(own, head.target_layers, tokens, tokens, kv)[2]
        if any(map(varying_axes, streams)):
            raise ValueError("EAGLE needs a model that gives every device the same states.")
        return jnp.asarray(head.from_target(weights.tree.join(arrays), streams))[0]

    on_each = target.devices.on_each(state, (target.weights.specs, weights.specs), PartitionSpec())
    with jax.set_mesh(None):
        found = jax.eval_shape(on_each, target.weights.arrays, weights.arrays)
    return jax.ShapeDtypeStruct(found.shape, found.dtype)


def _matrices(weights: PlacedWeights, vocabulary: int) -> tuple[list[Any], list[Any]]:
    """Those that a pass may read whole: the body's, and one table of the vocabulary for the head."""
    leaves = jax.tree.leaves(weights.tree.join(weights.arrays), is_packed)
    matrices = [leaf for leaf in leaves if len(getattr(leaf, "shape", ())) > 1]
    tables = [matrix for matrix in matrices if vocabulary in matrix.shape]
    return [matrix for matrix in matrices if vocabulary not in matrix.shape], tables[:1]


def _costs(
    target: Drafted, matrices: list[Any], layers: int, shards: int, experts: Sequence[ExpertCall] = ()
) -> StepCosts:
    device, model = CPU_COSTS if target.devices.on_cpu else GPU_COSTS, target.steps.model
    body, head = _matrices(target.weights, model.vocab_size)
    own = PassCost.of(body + head, target.experts, len(model.kv_layers), target.devices.size, device)
    return StepCosts(device.step_bytes, own, PassCost.of(matrices, experts, layers, shards, device))
