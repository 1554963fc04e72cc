"""Indexing an array whose rows are spread over devices, without gathering it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class ShardedRows:
    """Indices into an array that is sharded by rows. Each result comes from the device with its row."""

    indices: jax.Array  # Into the whole array.
    rows: int  # On one device.
    mesh_axes: tuple[str, ...]

    def local_indices(self) -> jax.Array:
        """Those of other devices are out of range, so they write nothing here."""
        return self.indices - jax.lax.axis_index(self.mesh_axes) * self.rows

    def merge(self, result: jax.Array) -> jax.Array:
        """Each index's result, from its own device. A bad index is bad on any."""
        owner = (self.indices // self.rows).clip(0, jax.lax.axis_size(self.mesh_axes) - 1)
        is_own = jnp.expand_dims(owner == jax.lax.axis_index(self.mesh_axes), range(owner.ndim, result.ndim))
        bits = jax.lax.bitcast_convert_type(result, f"uint{8 * result.dtype.itemsize}")  # To keep -0.0.
        merged = jax.lax.psum(jnp.where(is_own, bits, 0).astype(jnp.uint32), self.mesh_axes)
        return jax.lax.bitcast_convert_type(merged.astype(bits.dtype), result.dtype)
