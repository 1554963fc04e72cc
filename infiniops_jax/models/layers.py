"""The layers that the families are made of. They hide tensor parallelism from a family's `forward`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.protocol import KVLayer
from infiniops_jax.models.config import Config
from infiniops_jax.models.parameters import Linear, Reordered, SplitGateUp, SplitQKV, Weight
from infiniops_jax.models.sharding import TensorParallel


@dataclass(frozen=True, repr=False)
class SharedLayers:
    """The building blocks of a `forward`. With `parallel`, they run on one device's shards."""

    config: Config
    ops: Operators
    parallel: TensorParallel | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(layers={self.config.layers}, hidden={self.config.hidden})"

    @property
    def kv_layers(self) -> list[KVLayer]:
        kv_heads = max(self.config.kv_heads // (self.parallel.size if self.parallel else 1), 1)
        return [KVLayer(kv_heads, self.config.head_size, window) for window in self.config.windows]

    def embeddings(self, tokens: jax.Array, table: jax.Array) -> jax.Array:
        x, scale = self.ops.embedding(tokens, table), self.config.embedding_scale
        # `x * scale` would first round the factor to 16 bits.
        return x if scale == 1 else (x.astype(jnp.float32) * scale).astype(x.dtype)

    def norm(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return self.ops.rms_norm(x, weight, self.config.epsilon)

    def add_and_norm(
        self, x: jax.Array, residual: jax.Array | None, weight: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The norm of `x + residual`, and that sum."""
        if residual is None:
            return self.norm(x, weight), x
        return self.ops.fused_add_rms_norm(x, residual, weight, self.config.epsilon)

    def norm_over_heads(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """One RMSNorm of all the heads of each token, `[T, heads, head_size]`."""
        if self.parallel is None:
            return self.norm(x.reshape(len(x), -1), weight).reshape(x.shape)
        wide, weight = x.astype(jnp.float32), weight.reshape(-1, self.config.head_size)
        # If devices repeat a KV head, they repeat each as often, so this is still the mean over all heads.
        mean_square = jax.lax.pmean(jnp.square(wide).mean((1, 2), keepdims=True), self.parallel.axis_name)
        first = self.parallel.rank() * len(weight) // self.parallel.size
        own_weight = jax.lax.dynamic_slice_in_dim(weight, first, x.shape[1]).astype(jnp.float32)
        return (wide * jax.lax.rsqrt(mean_square + self.config.epsilon) * own_weight[None]).astype(x.dtype)

    def qkv(self, x: jax.Array, weights: Linear | SplitQKV) -> list[jax.Array]:
        """q, k and v, each `[T, heads, head_size]`."""
        config = self.config
        if isinstance(weights, SplitQKV):
            each = (
                self._linear(x, weights.q),
                self._key_or_value(x, weights.k),
                self._key_or_value(x, weights.v),
            )
            return [projected.reshape(len(x), -1, config.head_size) for projected in each]
        heads = self._linear(x, weights).reshape(len(x), -1, config.head_size)
        return jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)

    def rope_tables(self, positions: jax.Array) -> list[jax.Array]:
        """For each layer. A table has a row for each token, so a long context costs nothing."""
        tables = {rope: rope.table(positions) for rope in dict.fromkeys(self.config.ropes)}
        return [tables[rope] for rope in self.config.ropes]

    def rotate(self, q: jax.Array, k: jax.Array, table: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = np.arange(len(q), dtype=np.int32)
        return self.ops.rotary_embedding(rows, q, k, self.config.head_size, table, is_neox=True)

    def attention_output(self, heads: jax.Array, weights: Linear) -> jax.Array:
        return self._summed_linear(heads.reshape(len(heads), -1), weights)

    def mlp(
        self,
        x: jax.Array,
        gate_up: Linear | SplitGateUp,
        down: Linear,
        activation: Callable[[jax.Array], jax.Array],
    ) -> jax.Array:
        x = activation(self._gate_and_up(x, gate_up))
        width, parallel = x.shape[1], self.parallel
        if width * (parallel.size if parallel else 1) > self.config.mlp:
            # The padding is not saved, so it must not count, whatever an optimizer does to it.
            channels = jnp.arange(width) + (parallel.rank() * width if parallel else 0)
            x = jnp.where(channels[None] < self.config.mlp, x, 0)
        return self._summed_linear(x, down)

    def experts(self, x: jax.Array, router: Weight, w1: Weight, w2: Weight) -> jax.Array:
        """The weighted sum of the SwiGLU MLPs that the router chooses, times the branch's scale."""
        experts, scale = self.config.experts, self.config.residual_scale
        assert experts
        shares, ids = self.ops.topk_softmax(self.product(x, router), experts.per_token, experts.renormalize)
        shares = shares if scale == 1 else shares * scale
        if isinstance(w1, Reordered):
            # Each expert takes its inputs in its own order, so each of a token's slots becomes a row.
            rows = jnp.take_along_axis(x[:, None], w1.order[ids], 2, mode="clip").reshape(ids.size, -1)
            by_slot = self._experts(
                rows, w1.weight, w2, shares.reshape(-1, 1), ids.reshape(-1, 1), jnp.float32
            )
            part = by_slot.reshape(*ids.shape, -1).sum(1)
        else:
            part = self._experts(x, w1, w2, shares, ids, jnp.float32 if self.parallel else None)
        return (jax.lax.psum(part, self.parallel.axis_name) if self.parallel else part).astype(x.dtype)

    def _experts(
        self, x: jax.Array, w1: Any, w2: Weight, shares: jax.Array, ids: jax.Array, dtype: Any
    ) -> jax.Array:
        if w1.ndim == 4:
            w1 = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 1, 3), w1)
        return self.ops.fused_experts(x, w1, w2, shares, ids, preferred_element_type=dtype)

    def product(
        self, x: jax.Array, weight: Weight, bias: jax.Array | None = None, **options: Any
    ) -> jax.Array:
        """`x @ weight.T + bias`, with the options of `gemm`."""
        return self.ops.gemm(*self._in_order(x, weight), bias, trans_b=True, **options)

    def _in_order(self, x: jax.Array, weight: Weight) -> tuple[jax.Array, Any]:
        """The inputs in the order of the matrix's columns, and that matrix."""
        if not isinstance(weight, Reordered):
            return x, weight
        # As a lookup in a table of one column, the gather does not end a run of `fuse`.
        if x.shape[:-1] == (1,):
            return self.ops.embedding(weight.order, x.reshape(-1, 1)).reshape(1, -1), weight.weight
        return jnp.take(x, weight.order, axis=-1, mode="clip"), weight.weight

    def _linear(self, x: jax.Array, weights: Linear) -> jax.Array:
        return self.product(x, weights.weight, weights.bias)

    def _gate_and_up(self, x: jax.Array, weights: Linear | SplitGateUp) -> jax.Array:
        if isinstance(weights, SplitGateUp):
            return jnp.concatenate([self._linear(x, each) for each in weights], axis=1)
        (x, matrix), bias = self._in_order(x, weights.weight), weights.bias
        if matrix.ndim == 3:
            matrix = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), matrix)
            bias = None if bias is None else bias.reshape(-1)
        return self.product(x, matrix, bias)

    def _key_or_value(self, x: jax.Array, weights: Linear) -> jax.Array:
        heads = self.config.kv_heads
        if self.parallel is None or self.parallel.size <= heads:
            return self._linear(x, weights)
        head = self.parallel.rank() * heads // self.parallel.size
        bias = None if weights.bias is None else weights.bias.reshape(heads, -1)[head]
        x, matrix = self._in_order(x, weights.weight)
        by_head = jax.tree.map(lambda leaf: leaf.reshape(heads, -1, *leaf.shape[1:]), matrix)
        # `layer` reads that head's rows in place, where indexing would copy them.
        return self.product(x, by_head, bias, layer=head)

    def _summed_linear(self, x: jax.Array, weights: Linear) -> jax.Array:
        """The projection that ends a branch, times the branch's scale. Its inputs are sharded."""
        scale = self.config.residual_scale
        if self.parallel is None:
            return self.product(x, weights.weight, weights.bias, alpha=scale, beta=scale)
        if isinstance(weights.weight, Reordered):  # Its columns are for inputs from any device.
            x = jax.lax.all_gather(x, self.parallel.axis_name, axis=1, tiled=True)
        part = self.product(x, weights.weight, preferred_element_type=jnp.float32)
        whole = jax.lax.psum(part, self.parallel.axis_name)  # Rounded once, as on one device.
        whole = whole if weights.bias is None else whole + weights.bias[None]
        return (whole if scale == 1 else whole * scale).astype(x.dtype)
