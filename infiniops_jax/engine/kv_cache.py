"""The KV cache's arrays: their layout, how many tokens they may hold, and how they grow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from infiniops_jax.engine.devices import AXIS, Devices, host_bytes_available
from infiniops_jax.engine.protocol import KVLayer

Cache = tuple[jax.Array, ...]  # K and V: [pages, page_size, kv_heads, head_size], after a stack's layer axis.


@dataclass(frozen=True)
class CacheLayout:
    """The shapes and dtypes of one device's KV cache."""

    layers: tuple[KVLayer, ...]
    dtypes: tuple[np.dtype, ...]  # Of each layer.
    # One K and one V array hold all layers, so that a traced index can pick one. Otherwise each layer has
    # its own.
    is_stacked: bool
    is_replicated: bool = False  # Every device has the same heads.

    def stored_as(self, dtype: Any) -> Self:
        """With `None`, the dtypes stay."""
        return self if dtype is None else replace(self, dtypes=(jnp.dtype(dtype),) * len(self.layers))

    def joined(self, others: Sequence["CacheLayout"]) -> Self:
        """With their layers too, for the size of a pool that has all of them."""
        layers = [layer for other in others for layer in other.layers]
        dtypes = [dtype for other in others for dtype in other.dtypes]
        return replace(self, layers=(*self.layers, *layers), dtypes=(*self.dtypes, *dtypes))

    @property
    def token_bytes(self) -> int:
        return sum(
            2 * layer.kv_heads * layer.head_size * dtype.itemsize
            for layer, dtype in zip(self.layers, self.dtypes, strict=True)
        )


def pool_tokens(
    asked: int | None, layout: CacheLayout, devices: Devices, page_size: int, reserved_bytes: int
) -> int:
    """How many tokens the cache may hold, with the weights already on the devices."""
    token_bytes, free = layout.token_bytes, devices.free_bytes()
    if asked is None:
        if devices.on_cpu:
            room = min(free, host_bytes_available() // len(devices.local)) // 2
        else:
            # Growing holds a layer twice, and leaves holes that are each too small for the next array.
            room = free - int(free * np.clip(3 / len(layout.layers), 1 / 12, 1 / 5))
        pages = max(0, min(room, free - reserved_bytes)) // (token_bytes * page_size)
        # Rounded, so that a process with a little less memory finds the same shapes in JAX's cache.
        dropped_bits = max(0, pages.bit_length() - 5)
        asked = min((pages >> dropped_bits << dropped_bits) * page_size, 2**30)
    tokens = int(devices.from_process_0(np.array([asked], np.int64))[0]) if asked < 2**63 else asked
    if not 0 < tokens * token_bytes <= free:
        tokens = tokens or page_size
        raise MemoryError(
            f"A KV cache of {tokens} tokens needs {tokens * token_bytes / 1e9:.2f} GB, "
            f"and {devices.first_local} has {free / 1e9:.2f} GB free."
        )
    return tokens


def partition_spec(layout: CacheLayout) -> PartitionSpec:
    """Unless they are replicated, each device has its own KV heads."""
    if layout.is_replicated:
        return PartitionSpec()
    return PartitionSpec(*[None] * (3 if layout.is_stacked else 2), AXIS)


def allocate(layout: CacheLayout, pages: int, page_size: int, devices: Devices) -> list[Cache]:
    return [(zeros(), zeros()) for zeros in _allocators(layout, pages, page_size, devices)]


def cache_types(layout: CacheLayout, pages: int, page_size: int, devices: Devices) -> list[Any]:
    """The shapes, dtypes and shardings of what `allocate` gives."""
    return [(each, each) for each in _array_types(layout, pages, page_size, devices)]


def grow(caches: list[Cache], layout: CacheLayout, pages: int, devices: Devices) -> None:
    """Replaces them with larger ones, so that a GPU never holds both the old pool and the new."""
    _allocators(layout, pages, caches[0][0].shape[-3], devices)  # So that waking from sleep compiles nothing.
    if layout.is_stacked and not devices.on_cpu:
        caches[0] = grown_through_host(caches[0], pages)
        return
    for index, (keys, values) in enumerate(caches):
        pad = _jit(_padded, keys.sharding, static_argnums=1)
        caches[index] = jax.block_until_ready((pad(keys, pages), pad(values, pages)))


def grown_through_host(stacks: Cache, pages: int) -> Cache:
    """Deletes the stacks. They travel a layer at a time, because JAX keeps a transfer's pinned memory."""
    saved = [[_to_host(_layer_of(stack, layer)) for layer in range(len(stack))] for stack in stacks]
    for stack in stacks:
        stack.delete()
    grown = []
    for old, layers in zip(stacks, saved, strict=True):
        stack = _zeros((len(old), pages, *old.shape[2:]), old.dtype, old.sharding)()
        write = _jit(_with_layer, old.sharding, donate_argnums=0)
        for layer, shards in enumerate(layers):
            arrays = [jax.device_put(shard, device) for device, shard in shards.items()]
            block = jax.make_array_from_single_device_arrays((1, *old.shape[1:]), old.sharding, arrays)
            stack = jax.block_until_ready(write(stack, block, layer))
        grown.append(stack)
    return tuple(grown)


@cache
def _jit(function: Callable[..., jax.Array], sharding: Sharding, **options: Any) -> Callable[..., jax.Array]:
    return jax.jit(function, out_shardings=sharding, **options)


def _allocators(
    layout: CacheLayout, pages: int, page_size: int, devices: Devices
) -> list[jax.stages.Compiled]:
    """A program for each layer's array, or one for the stack."""
    types = _array_types(layout, pages, page_size, devices)
    return [_zeros(each.shape, each.dtype, each.sharding) for each in types]


def _array_types(layout: CacheLayout, pages: int, page_size: int, devices: Devices) -> list[Any]:
    stack = (len(layout.layers),) if layout.is_stacked else ()
    of = partial(jax.ShapeDtypeStruct, sharding=devices.sharding(*partition_spec(layout)))
    shards = 1 if layout.is_replicated else devices.size
    return [
        of((*stack, pages, page_size, layer.kv_heads * shards, layer.head_size), dtype)
        for layer, dtype in zip(layout.layers[: 1 if stack else None], layout.dtypes, strict=False)
    ]


def zeros_program(shape: tuple[int, ...], dtype: Any, devices: Devices) -> jax.stages.Compiled:
    """It makes a copy on each device, with no transfer."""
    return _zeros(shape, np.dtype(dtype), devices.sharding())


@cache
def _zeros(shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding) -> jax.stages.Compiled:
    return jax.jit(partial(jnp.zeros, shape, dtype), out_shardings=sharding).lower().compile()


def _padded(array: jax.Array, pages: int) -> jax.Array:
    return jnp.pad(array, [*[(0, 0)] * (array.ndim - 4), (0, pages - array.shape[-4]), *[(0, 0)] * 3])


def _layer_of(stack: jax.Array, layer: int) -> jax.Array:
    return _jit(jax.lax.dynamic_index_in_dim, stack.sharding)(stack, layer)


def _with_layer(stack: jax.Array, block: jax.Array, layer: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, block, layer, axis=0)


def _to_host(array: jax.Array) -> dict[Any, np.ndarray]:
    return {shard.device: np.asarray(shard.data) for shard in array.addressable_shards}
