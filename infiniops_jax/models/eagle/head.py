"""What the forms of EAGLE have in common: Llama's layers, and what they borrow from the target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint.shards import Parameter, TensorSlice
from infiniops_jax.engine.protocol import KV
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.models.decoder import HEAD
from infiniops_jax.models.layers import SharedLayers
from infiniops_jax.models.llama import llama_layer, llama_layer_tensors
from infiniops_jax.models.parameters import Linear, TensorNames
from infiniops_jax.models.sharding import TensorParallel, check_size
from infiniops_jax.models.weight_specs import weight_specs


class HeadWeights(NamedTuple):
    """A head's parameters. Only its layers are sharded."""

    embedding: jax.Array | None  # `None` if it is the target's.
    entry: Any  # What comes before the first layer. Each form has its own type.
    layers: list[Any]
    final_norm: jax.Array | None
    head: jax.Array | None  # `None` if it is the target's.
    target_ids: jax.Array | None

    @property
    def dtype(self) -> np.dtype:
        return self.layers[0].mlp_norm.dtype


class StoredNames(NamedTuple):
    """Where a checkpoint keeps a head's modules."""

    body: str
    layers: tuple[str, ...]  # The prefix of each, under the body's.
    fc: str


@dataclass(frozen=True, repr=False, kw_only=True)
class Head(SharedLayers, ABC):
    """The base of the forms that implement `EagleHead`. Its config's vocabulary is the target's."""

    names: StoredNames
    draft_vocabulary: int
    has_embedding: bool
    has_head: bool
    target_embedding_scale: float  # What the target's `embed` multiplies its table by.
    logit_scale: float = 1.0
    target_layers: tuple[int, ...] = ()

    @abstractmethod
    def with_own_tensors(self, parameters: HeadWeights, names: TensorNames) -> HeadWeights:
        """`parameters` with this form's entry, first layer and final norm."""

    @abstractmethod
    def from_target(self, weights: HeadWeights, streams: Sequence[jax.Array]) -> jax.Array: ...

    @abstractmethod
    def forward(
        self,
        weights: HeadWeights,
        target: Target,
        tokens: jax.Array,
        states: jax.Array,
        positions: jax.Array,
        kv: KV,
    ) -> tuple[jax.Array, KV]: ...

    def logits(self, weights: HeadWeights, target: Target, states: jax.Array) -> jax.Array:
        if weights.head is None:  # The target applies its own divisor.
            logits = target.model.logits(target.weights, states)
            return logits if self.logit_scale == 1 else logits * self.logit_scale
        scale = self.logit_scale / self.config.logit_divisor
        return self.product(states, weights.head, alpha=scale, preferred_element_type=jnp.float32)

    def target_ids(self, weights: HeadWeights) -> jax.Array | None:
        return weights.target_ids

    def shard(self, weights: HeadWeights, size: int, axis_name: str) -> tuple[Self, Any]:
        check_size(self.config, size)
        specs = weight_specs(
            partial(self.parameters, size), weights._replace(target_ids=None), size, axis_name
        )
        specs = specs._replace(target_ids=None if weights.target_ids is None else jax.P())
        return replace(self, parallel=TensorParallel(size, axis_name)), specs

    def parameters(self, size: int, quantized: bool = False) -> Any:
        """`HeadWeights` for `size` devices, with a `Parameter` in the place of each array of floats."""
        config, body = self.config, self.names.body
        names = TensorNames(config, size, body, quantized)
        embedding = _whole(f"{body}embed_tokens.weight", config.vocabulary, config.hidden)
        parameters = HeadWeights(
            embedding=embedding if self.has_embedding else None,
            entry=None,
            layers=[llama_layer_tensors(names.under(prefix)) for prefix in self.names.layers],
            final_norm=None,
            head=_whole(HEAD, self.draft_vocabulary, config.hidden) if self.has_head else None,
            target_ids=None,
        )
        return self.with_own_tensors(parameters, names)

    def fc_tensors(self, inputs: int, biased: bool = False) -> Linear:
        module, hidden = self.names.body + self.names.fc, self.config.hidden
        bias = _whole(f"{module}.bias", hidden) if biased else None
        return Linear(_whole(f"{module}.weight", hidden, inputs), bias)

    def embed(self, weights: HeadWeights, target: Target, tokens: jax.Array) -> jax.Array:
        if weights.embedding is not None:
            return self.embeddings(tokens, weights.embedding)
        x = target.model.embed(target.weights, tokens)
        # A head is trained on the target's table, with its own factor in place of the target's.
        scale = self.config.embedding_scale / self.target_embedding_scale
        return (x if scale == 1 else x.astype(jnp.float32) * scale).astype(weights.dtype)

    def run_layers(
        self, weights: HeadWeights, x: jax.Array, residual: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, jax.Array, KV]:
        """From the input of the first layer's attention, to the two terms of the last layer's output."""
        tables = self.rope_tables(positions)
        for index, layer in enumerate(weights.layers):
            if index:
                x, residual = self.add_and_norm(x, residual, layer.attention_norm)
            x, residual, kv = llama_layer(self, layer, index, x, residual, tables[index], kv)
        return x, residual, kv


def side_by_side(parts: Sequence[jax.Array]) -> jax.Array:
    """Concatenates `[T, width]` arrays as elementwise work. `jnp.concatenate` would end a run of `fuse`."""
    joined = parts[0][:, None]
    for index, part in enumerate(parts[1:], start=1):
        joined = jnp.where(np.arange(len(parts))[None, :, None] == index, part[:, None], joined)
    return joined.reshape(len(joined), -1)


def _whole(name: str, *shape: int) -> Any:
    return Parameter.concatenated(TensorSlice.whole(name, *shape))
