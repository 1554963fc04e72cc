"""The functions that run on the device. Each takes the state, donated, and returns the next."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import infiniops_jax
from infiniops_jax._primitive.sharding import varying_axes
from infiniops_jax.engine.batch_inputs import DecodeInputs, PrefillInputs, SamplingInputs, unpack_copies
from infiniops_jax.engine.kv_cache import Cache, CacheLayout
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.paged_kv import DecodeBatch, PagedKV, PrefillBatch
from infiniops_jax.engine.protocol import Model, kv_scales_of
from infiniops_jax.engine.weights import WeightTree


class DeviceState(NamedTuple):
    """The arrays that one step hands to the next."""

    caches: Any  # A list of `Cache`.
    # [steps, 2, max_rows]: the last steps' tokens and the bits of their log-probabilities, newest first.
    results: Any


@dataclass(frozen=True, eq=False)
class StepFunctions:
    """One device's prefill and decode steps. JAX's caches may keep them, so they hold no array."""

    model: Model
    tree: WeightTree
    layout: CacheLayout
    ops: Operators

    def prefill(
        self, like: PrefillInputs, weights: list[jax.Array], state: DeviceState, packed: jax.Array
    ) -> DeviceState:
        inputs, batch = _prefill_batch(like, state, packed)
        positions = batch.positions[batch.last_tokens]
        tokens, logprobs, caches = self._next_tokens(weights, batch, state.caches, inputs.sampling, positions)
        return DeviceState(caches, results_with(tokens, logprobs, state.results))

    def decode(
        self, weights: list[jax.Array], state: DeviceState, inputs: DecodeInputs
    ) -> tuple[DeviceState, DecodeInputs]:
        """Also gives the next step's inputs, so that the host sends nothing while the rows stay the same."""
        lengths, batch = inputs.lengths, _decode_batch(state, inputs)
        tokens, logprobs, caches = self._next_tokens(
            weights, batch, state.caches, inputs.sampling, batch.positions
        )
        next_inputs = inputs._replace(tokens=tokens, lengths=lengths + (lengths >= 0))
        return DeviceState(caches, results_with(tokens, logprobs, state.results)), next_inputs

    def prefill_logits(
        self, like: PrefillInputs, block: int, weights: list[jax.Array], state: DeviceState, packed: jax.Array
    ) -> tuple[DeviceState, jax.Array, list[jax.Array] | None]:
        """For the sampler. It also gives the hidden states in blocks, if all devices have the same."""
        _, batch = _prefill_batch(like, state, packed)
        logits, hidden, caches = infiniops_jax.fuse(self._logits)(weights, batch, state.caches)
        return state._replace(caches=caches), logits, in_blocks(hidden, block)

    def decode_logits(
        self, weights: list[jax.Array], state: DeviceState, inputs: DecodeInputs, _logits: jax.Array
    ) -> tuple[DeviceState, DecodeInputs, jax.Array]:
        """For the sampler. The logits of the step before are donated, so that these have their address."""
        lengths, batch = inputs.lengths, _decode_batch(state, inputs)
        logits, _, caches = infiniops_jax.fuse(self._logits)(weights, batch, state.caches)
        own_rows = ~jnp.arange(len(lengths), dtype=jnp.int32)
        next_inputs = inputs._replace(tokens=own_rows, lengths=lengths + (lengths >= 0))
        return state._replace(caches=caches), next_inputs, logits

    @infiniops_jax.fuse
    def _next_tokens(
        self,
        arrays: list[jax.Array],
        batch: PrefillBatch | DecodeBatch,
        caches: list[Cache],
        sampling: SamplingInputs | None,
        positions: jax.Array,
    ) -> tuple[jax.Array, jax.Array, list[Cache]]:
        logits, _, caches = self._logits(arrays, batch, caches)
        tokens, logprobs = pick(self.ops, logits, sampling, positions)
        return tokens.astype(jnp.int32), logprobs, caches

    def _logits(
        self, arrays: list[jax.Array], batch: PrefillBatch | DecodeBatch, caches: list[Cache]
    ) -> tuple[jax.Array, jax.Array, list[Cache]]:
        weights = self.tree.join(arrays)
        kv = PagedKV(caches, batch, self.layout, self.ops, kv_scales_of(self.model, weights))
        hidden, kv = self.model.forward(weights, batch.tokens, batch.positions, kv)
        logits = self.model.logits(weights, batch.last_of_each(self.ops, hidden)).astype(jnp.float32)
        return logits, hidden, kv.caches


def in_blocks(hidden: jax.Array, block: int) -> list[jax.Array] | None:
    """For the scorer, if all devices have the same."""
    padded = jnp.pad(hidden, [(0, -len(hidden) % block), (0, 0)])
    return None if varying_axes(hidden) else jnp.split(padded, len(padded) // block)


def _prefill_batch(
    like: PrefillInputs, state: DeviceState, packed: jax.Array
) -> tuple[PrefillInputs, PrefillBatch]:
    inputs = unpack_copies(like, packed)
    page_size = state.caches[0][0].shape[-3]
    return inputs, PrefillBatch.of(inputs._replace(tokens=_resolve(inputs.tokens, state)), page_size)


def _decode_batch(state: DeviceState, inputs: DecodeInputs) -> DecodeBatch:
    lengths = inputs.lengths
    return DecodeBatch(_resolve(inputs.tokens, state), lengths.clip(0), lengths, inputs.block_table)


def _resolve(tokens: jax.Array, state: DeviceState) -> jax.Array:
    return jnp.where(tokens < 0, state.results[0, 0].take(~tokens, mode="clip"), tokens)


def pick(
    ops: Operators, logits: jax.Array, sampling: SamplingInputs | None, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if sampling is None:
        return ops.argmax(logits, -1), jax.nn.log_softmax(logits).max(-1)
    seeds, temperature, top_k, top_p = sampling
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(seeds, impl="threefry2x32"), positions)
    return ops.sample(logits, keys, temperature=temperature, top_k=top_k, top_p=top_p)


def results_with(tokens: jax.Array, logprobs: jax.Array, results: jax.Array) -> jax.Array:
    spare_rows = results.shape[-1] - len(tokens)
    newest = jnp.pad(jnp.stack([tokens, logprobs.view(jnp.int32)]), [(0, 0), (0, spare_rows)])
    return jnp.concatenate([newest[None], results[:-1]])
