"""Builds an array on devices a block of rows at a time, so that no second copy of it ever exists."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_BYTES = 4 << 20
_ALIGNMENT = 64  # On CPU, JAX adopts a buffer with this alignment, and copies any other.

# Writes the array's rows, from the given one on, into a block of zeros.
Fill = Callable[[np.ndarray, int], None]


def build(shape: tuple[int, ...], dtype: np.dtype, fill: Fill, devices: Sequence[Any]) -> list[jax.Array]:
    """The same array on each device."""
    step = max(BLOCK_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)
    in_one_piece = devices[0].platform == "cpu" or shape[0] <= step
    return (_build_on_host if in_one_piece else _build_on_devices)(shape, dtype, fill, devices, step)


def _build_on_host(
    shape: tuple[int, ...], dtype: np.dtype, fill: Fill, devices: Sequence[Any], step: int
) -> list[jax.Array]:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    array = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
    for first in range(0, len(array), step):
        fill(array[first : first + step], first)
    return jax.block_until_ready([jax.device_put(array, device, may_alias=True) for device in devices])


def _build_on_devices(
    shape: tuple[int, ...], dtype: np.dtype, fill: Fill, devices: Sequence[Any], step: int
) -> list[jax.Array]:
    """A transfer is staged in pinned memory of its own size, which JAX keeps, so each is small."""
    arrays = [_zeros(jax.device_put(np.zeros((), dtype), device), shape) for device in devices]
    # The last block overlaps the one before, so that one compiled update serves for all.
    for first in (*range(0, shape[0] - step, step), shape[0] - step):
        block = np.zeros((step, *shape[1:]), dtype)
        fill(block, first)
        arrays = [_write(array, block, first) for array in jax.block_until_ready(arrays)]
    return jax.block_until_ready(arrays)


# `jnp.zeros(device=...)` makes its array on the default device first.
@partial(jax.jit, static_argnums=1)
def _zeros(zero: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(zero, shape)


@partial(jax.jit, donate_argnums=0)
def _write(array: jax.Array, block: jax.Array, first: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, block, first, axis=0)
