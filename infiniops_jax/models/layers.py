"""The layers that the families are made of. They hide tensor parallelism from a family's `forward`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine.operators import Operators
from infiniops_jax.models.config import Config
from infiniops_jax.models.parameters import Linear, SplitQKV
from infiniops_jax.models.sharding import TensorParallel


@dataclass(frozen=True, repr=False)
class SharedLayers:
    """The building blocks of a `forward`. With `parallel`, they run on one device's shards."""

    config: Config
    ops: Operators
    parallel: TensorParallel | None = None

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
        self, x: jax.Array, gate_up: Linear, down: Linear, activation: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        if gate_up.weight.ndim == 3:
            bias = None if gate_up.bias is None else gate_up.bias.reshape(-1)
            gate_up = Linear(gate_up.weight.reshape(-1, x.shape[1]), bias)
        x = activation(self._linear(x, gate_up))
        width, parallel = x.shape[1], self.parallel
        if width * (parallel.size if parallel else 1) > self.config.mlp:
            # The padding is not saved, so it must not count, whatever an optimizer does to it.
            channels = jnp.arange(width) + (parallel.rank() * width if parallel else 0)
            x = jnp.where(channels[None] < self.config.mlp, x, 0)
        return self._summed_linear(x, down)

    def _linear(self, x: jax.Array, weights: Linear) -> jax.Array:
        return self.ops.gemm(x, weights.weight, weights.bias, trans_b=True)

    def _key_or_value(self, x: jax.Array, weights: Linear) -> jax.Array:
        heads = self.config.kv_heads
        if self.parallel is None or self.parallel.size <= heads:
            return self._linear(x, weights)
        head = self.parallel.rank() * heads // self.parallel.size
        bias = None if weights.bias is None else weights.bias.reshape(heads, -1)[head]
        # `layer` reads that head's rows in place, where indexing would copy them.
        return self.ops.gemm(x, weights.weight.reshape(heads, -1, x.shape[1]), bias, trans_b=True, layer=head)

    def _summed_linear(self, x: jax.Array, weights: Linear) -> jax.Array:
        """The projection that ends a branch, times the branch's scale. Its inputs are sharded."""
        scale = self.config.residual_scale
        if self.parallel is None:
            return self.ops.gemm(x, weights.weight, weights.bias, alpha=scale, beta=scale, trans_b=True)
        part = self.ops.gemm(x, weights.weight, trans_b=True, preferred_element_type=jnp.float32)
        whole = jax.lax.psum(part, self.parallel.axis_name)  # Rounded once, as on one device.
        whole = whole if weights.bias is None else whole + weights.bias[None]
        return (whole if scale == 1 else whole * scale).astype(x.dtype)
