"""The head of EAGLE-3."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from infiniops_jax.engine.protocol import KV
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.models.eagle.head import Head, HeadWeights, side_by_side
from infiniops_jax.models.llama import QKV_MODULES
from infiniops_jax.models.parameters import Linear, TensorNames


class Eagle3Entry(NamedTuple):
    """The weights before the first layer, in the order of their use."""

    stream_norms: list[jax.Array]  # One for each stream, or none.
    joined_norm: jax.Array | None
    fc: Linear | None  # `None` if the head reads the target's last state as it is.
    state_norm: jax.Array


@dataclass(frozen=True, repr=False, kw_only=True)
class Eagle3(Head):
    """One projection joins several of the target's streams. The first layer attends with the token too."""

    target_width: int
    # The config's options, under its names.
    fc_norm: bool
    norm_before_fc: bool
    norm_before_residual: bool
    norm_output: bool

    def with_own_tensors(self, parameters: HeadWeights, names: TensorNames) -> HeadWeights:
        count, width, first_names = (
            len(self.target_layers),
            self.target_width,
            names.under(self.names.layers[0]),
        )
        entry = Eagle3Entry(
            stream_norms=[names.norm(f"fc_norm.{index}", width) for index in range(count) if self.fc_norm],
            joined_norm=names.norm("input_norm", count * width) if count and self.norm_before_fc else None,
            fc=self.fc_tensors(count * width) if count else None,
            state_norm=first_names.norm("hidden_norm"),
        )
        twice_as_wide = replace(first_names, config=replace(self.config, hidden=2 * self.config.hidden))
        first, *others = parameters.layers
        layers = [first._replace(qkv=twice_as_wide.qkv(*QKV_MODULES)), *others]
        return parameters._replace(entry=entry, layers=layers, final_norm=names.norm("norm"))

    def from_target(self, weights: HeadWeights, streams: Sequence[jax.Array]) -> jax.Array:
        # A model may keep its residual stream in more bits than its other activations.
        entry, streams = weights.entry, [stream.astype(weights.dtype) for stream in streams]
        if entry.fc is None:
            return streams[0]
        if entry.stream_norms:
            streams = [self.norm(*pair) for pair in zip(streams, entry.stream_norms, strict=True)]
        x = side_by_side(streams)
        return self.product(x if entry.joined_norm is None else self.norm(x, entry.joined_norm), *entry.fc)

    def forward(
        self,
        weights: HeadWeights,
        target: Target,
        tokens: jax.Array,
        states: jax.Array,
        positions: jax.Array,
        kv: KV,
    ) -> tuple[jax.Array, KV]:
        x = self.norm(self.embed(weights, target, tokens), weights.layers[0].attention_norm)
        normed = self.norm(states, weights.entry.state_norm)
        residual = normed if self.norm_before_residual else states
        x, residual, kv = self.run_layers(weights, side_by_side([x, normed]), residual, positions, kv)
        if self.norm_output:
            assert weights.final_norm is not None
            return self.add_and_norm(x, residual, weights.final_norm)[0], kv
        return x + residual, kv

    def logits(self, weights: HeadWeights, target: Target, states: jax.Array) -> jax.Array:
        assert weights.final_norm is not None
        return super().logits(
            weights, target, states if self.norm_output else self.norm(states, weights.final_norm)
        )
