"""Indexing for the definitions, where an index may hold anything and none wraps round."""

import jax
import jax.numpy as jnp

MAX_INDEX = 2**31 - 1  # Indices reach the primitives as int32.


def in_range(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < size)


def take_or_nan(array: jax.Array, *indices: jax.Array | None) -> jax.Array:
    """`array[indices]`, NaN where one is out of range. An index that is `None` is left out."""
    used = tuple(index for index in indices if index is not None)
    if 0 in array.shape[: len(used)]:
        shape = jnp.broadcast_shapes(*(index.shape for index in used)) + array.shape[len(used) :]
        return jnp.full(shape, jnp.nan, array.dtype)
    return array.at[used].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def put_or_drop(array: jax.Array, values: jax.Array, *indices: jax.Array | None) -> jax.Array:
    """`array` with `values` at `indices`, but for those out of range."""
    used = tuple(index for index in indices if index is not None)
    return array.at[used].set(values, mode="drop", wrap_negative_indices=False) if array.size else array
