"""What every built-in family has: the members of the model protocol that do not depend on its diagram."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.checkpoint.shards import Parameter, TensorSlice
from infiniops_jax.engine.protocol import KV
from infiniops_jax.models.config import Config
from infiniops_jax.models.layers import SharedLayers
from infiniops_jax.models.metadata import CheckpointMetadata
from infiniops_jax.models.parameters import ExpertNames, SplitQKV, TensorNames, Weights
from infiniops_jax.models.sharding import TensorParallel, check_size
from infiniops_jax.models.weight_specs import mismatch, weight_specs

BODY, HEAD = "model.", "lm_head.weight"


@dataclass(frozen=True, repr=False)
class Decoder(SharedLayers, ABC):
    """The base of the built-in families. A family adds its config, its tensors' names and its `diagram`."""

    architectures: ClassVar[tuple[str, ...]]  # Its classes in transformers. It is saved as the first.
    defaults: ClassVar[Mapping[str, Any]]  # transformers' values for keys that `config.json` lacks.
    # Where a checkpoint may keep the model: the prefix of the body's tensors, and the head's name.
    locations: ClassVar[tuple[tuple[str, str], ...]] = ((BODY, HEAD),)
    # How a checkpoint may name a layer's experts. They are saved under the first.
    expert_names: ClassVar[tuple[ExpertNames, ...]] = ()

    metadata: CheckpointMetadata = field(compare=False, kw_only=True)
    # The checkpoint's scales for an fp8 cache: for each layer, for keys and values, one or one for each head.
    cache_scales: tuple[tuple[tuple[float, ...], ...], ...] | None = field(default=None, kw_only=True)

    @classmethod
    def text_config(cls, raw: Settings) -> Settings:
        """The config of the language model alone."""
        return raw

    @classmethod
    @abstractmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        """It refuses any setting that the family would otherwise get wrong."""

    @abstractmethod
    def layer_tensors(self, names: TensorNames) -> Any:
        """One layer of the weights, with a `Parameter` in the place of each array.

        Its projections are the fields `qkv`, `attention_out`, `gate_up` and `down`, unless it is
        an `ExpertLayer`.
        """

    @abstractmethod
    def diagram(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV, list[jax.Array]]:
        """`forward`'s results, and the residual stream that enters each layer and then the final norm."""

    def forward(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV]:
        return self.diagram(weights, tokens, positions, kv)[:2]

    def forward_with_streams(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV, layers: tuple[int, ...]
    ) -> tuple[jax.Array, KV, list[jax.Array]]:
        if not all(0 <= layer <= self.config.layers for layer in layers):
            raise ValueError(f"Each of `layers` must be from 0 to {self.config.layers}, got {layers}.")
        hidden, kv, streams = self.diagram(weights, tokens, positions, kv)
        return hidden, kv, [streams[layer] for layer in layers]

    def embed(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        return self.embeddings(tokens, weights.embedding)

    def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
        head = weights.embedding if weights.head is None else weights.head
        return self.product(hidden, head, preferred_element_type=jnp.float32)

    @property
    def vocab_size(self) -> int:
        return self.config.vocabulary

    @property
    def context_length(self) -> int:
        return min(
            self.config.context, *(rope.max_context or self.config.context for rope in self.config.ropes)
        )

    def kv_scales(self, weights: Weights) -> jax.Array | np.ndarray | None:
        if self.cache_scales is None:
            return None
        scales = np.array(self.cache_scales, np.float32)
        if self.parallel is None or scales.shape[2] == 1:
            return scales
        first = self.parallel.rank() * self.config.kv_heads // self.parallel.size
        return jax.lax.dynamic_slice_in_dim(scales, first, self.kv_layers[0].kv_heads, axis=2)

    def shard(self, weights: Weights, size: int, axis_name: str) -> tuple[Self, Any]:
        check_size(self.config, size)
        head = None if getattr(weights, "head", None) is None else HEAD
        specs = weight_specs(partial(self.parameters, size, BODY, head), weights, size, axis_name)
        return replace(self, parallel=TensorParallel(size, axis_name)), specs

    def parameters(
        self,
        size: int,
        body: str = BODY,
        head: str | None = None,
        quantized: bool = False,
        expert_names: ExpertNames | None = None,
    ) -> Any:
        """`Weights` for `size` devices, with a `Parameter` in the place of each array.

        With `quantized`, the MLP is padded as quantised matrices need.
        """
        names = TensorNames(self.config, size, body, quantized)

        def layer(index: int) -> Any:
            experts = (expert_names or self.expert_names[0]) if self.config.has_experts(index) else None
            return self.layer_tensors(replace(names.under(f"layers.{index}."), expert_names=experts))

        return Weights(
            embedding=self.table(f"{body}embed_tokens.weight"),
            layers=[layer(index) for index in range(self.config.layers)],
            final_norm=names.norm("norm"),
            head=self.table(head) if head else None,
        )

    def table(self, name: str) -> Any:
        """The `Parameter` for an embedding or a head."""
        return Parameter.concatenated(TensorSlice.whole(name, self.config.vocabulary, self.config.hidden))

    def parameters_of(self, weights: Weights) -> Any:
        """The `parameters` that describe these weights, whichever number of devices they were loaded for."""
        head, heads = None if getattr(weights, "head", None) is None else HEAD, self.config.heads
        is_split = isinstance(weights, Weights) and isinstance(weights.layers[0].qkv, SplitQKV)
        fault = None
        for size in [n for n in range(heads, 1, -1) if heads % n == 0] if is_split else [1]:
            if not (fault := mismatch(parameters := self.parameters(size, head=head), weights)):
                return parameters
        raise ValueError(f"These weights are not those of this {type(self).__name__}: {fault}.")
