"""Moves an array to or from devices a block of rows at a time, so that no second copy of it ever exists."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_BYTES = 4 << 20
_ALIGNMENT = 64  # On CPU, JAX adopts a buffer with this alignment, and copies any other.

# Writes the array's rows or matrices, from the given one on, into a block of zeros. They are counted
# through all the axes before theirs.
Fill = Callable[[np.ndarray, int], None]


def build(shape: tuple[int, ...], dtype: np.dtype, fill: Fill, devices: Sequence[Any]) -> list[jax.Array]:
    """The same array on each device."""
    axis, step = _blocks(shape, dtype)
    at_once = devices[0].platform == "cpu" or shape[axis] <= step
    return (_build_on_host if at_once else _build_on_devices)(shape, dtype, fill, devices)


def fetch(array: jax.Array) -> np.ndarray:
    """The whole of an array that may be sharded. `np.asarray` would leave a host copy cached in it."""
    whole = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id:
            continue
        target = whole[shard.index]
        axis, step = _blocks(target.shape, target.dtype)
        step = min(step, target.shape[axis])
        for outer, first in product(np.ndindex(target.shape[:axis]), block_starts(target.shape[axis], step)):
            target[outer][first : first + step] = np.asarray(_read(shard.data, (*outer, first), step))
    return whole


def _blocks(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, int]:
    """The outermost axis that can be cut into blocks, and how many of its entries a block has."""
    for axis in range(max(len(shape) - 1, 1)):
        if step := BLOCK_BYTES // (math.prod(shape[axis + 1 :]) * dtype.itemsize):
            break
    return axis, max(step, 1)


def block_starts(rows: int, step: int) -> list[int]:
    """The last block overlaps the one before, so that one compiled program serves for all."""
    return [*range(0, rows - step, step), rows - step]


def _build_on_host(
    shape: tuple[int, ...], dtype: np.dtype, fill: Fill, devices: Sequence[Any]
) -> list[jax.Array]:
    size, (axis, step) = math.prod(shape) * dtype.itemsize, _blocks(shape, dtype)
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    array = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
    rows = array.reshape(-1, *shape[axis + 1 :])
    for first in range(0, len(rows), step):
        fill(rows[first : first + step], first)
    return jax.block_until_ready([jax.device_put(array, device, may_alias=True) for device in devices])


def _build_on_devices(
    shape: tuple[int, ...], dtype: np.dtype, fill: Fill, devices: Sequence[Any]
) -> list[jax.Array]:
    """A transfer is staged in pinned memory of its own size, which JAX keeps, so each is small."""
    axis, step = _blocks(shape, dtype)
    arrays = [zeros(shape, dtype, device) for device in devices]
    for count, outer in enumerate(np.ndindex(shape[:axis])):
        for first in block_starts(shape[axis], step):
            block = np.zeros((step, *shape[axis + 1 :]), dtype)
            fill(block, count * shape[axis] + first)
            arrays = [_write(array, block, (*outer, first)) for array in jax.block_until_ready(arrays)]
    return jax.block_until_ready(arrays)


def zeros(shape: tuple[int, ...], dtype: np.dtype, device: Any) -> jax.Array:
    """`jnp.zeros(device=...)` makes its array on the default device first."""
    return _zeros(jax.device_put(np.zeros((), dtype), device), shape)


@partial(jax.jit, static_argnums=1)
def _zeros(zero: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(zero, shape)


@partial(jax.jit, donate_argnums=0)
def _write(array: jax.Array, block: jax.Array, start: tuple[int, ...]) -> jax.Array:
    block = jnp.expand_dims(block, range(array.ndim - block.ndim))
    return jax.lax.dynamic_update_slice(array, block, (*start, *[0] * (array.ndim - len(start))))


@partial(jax.jit, static_argnums=2)
def _read(array: jax.Array, start: tuple[int, ...], count: int) -> jax.Array:
    shape = count, *array.shape[len(start) :]
    sizes = jax.lax.broadcast_shapes(shape, (1,) * array.ndim)
    return jax.lax.dynamic_slice(array, (*start, *[0] * (len(shape) - 1)), sizes).reshape(shape)
