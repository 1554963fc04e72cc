"""The head of EAGLE and EAGLE-2, and MiniCPM4's form of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from infiniops_jax.engine.protocol import KV
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.models.eagle.head import Head, HeadWeights, side_by_side
from infiniops_jax.models.parameters import Linear, TensorNames


class Eagle1Entry(NamedTuple):
    """The weights before the first layer, in the order of their use."""

    embedding_norm: jax.Array | None
    state_norm: jax.Array | None
    fc: Linear


@dataclass(frozen=True, repr=False, kw_only=True)
class Eagle1(Head):
    """One projection joins a token's embedding and the target's last state. There is no final norm."""

    fc_bias: bool
    input_norms: bool  # MiniCPM4 normalises both inputs, and its first layer keeps its own norm.

    def with_own_tensors(self, parameters: HeadWeights, names: TensorNames) -> HeadWeights:
        fc = self.fc_tensors(2 * self.config.hidden, self.fc_bias)
        if self.input_norms:
            entry = Eagle1Entry(names.norm("input_norm1"), names.norm("input_norm2"), fc)
            return parameters._replace(entry=entry)
        first, *others = parameters.layers
        layers = [first._replace(attention_norm=None), *others]
        return parameters._replace(entry=Eagle1Entry(None, None, fc), layers=layers)

    def from_target(self, weights: HeadWeights, streams: Sequence[jax.Array]) -> jax.Array:
        return streams[0]

    def forward(
        self,
        weights: HeadWeights,
        target: Target,
        tokens: jax.Array,
        states: jax.Array,
        positions: jax.Array,
        kv: KV,
    ) -> tuple[jax.Array, KV]:
        entry, x = weights.entry, self.embed(weights, target, tokens)
        if self.input_norms:
            x, states = self.norm(x, entry.embedding_norm), self.norm(states, entry.state_norm)
        x = residual = self.product(side_by_side([x, states]), *entry.fc)
        if self.input_norms:
            x = self.norm(x, weights.layers[0].attention_norm)
        x, residual, kv = self.run_layers(weights, x, residual, positions, kv)
        return x + residual, kv
