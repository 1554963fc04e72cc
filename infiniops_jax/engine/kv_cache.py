"""The KV cache's arrays: their layout, how many tokens they may hold, and how they grow."""

from dataclasses import dataclass
from functools import cache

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
    # its own, which can grow one at a time.
    is_stacked: bool

    @property
    def token_bytes(self) -> int:
        return sum(
            2 * layer.kv_heads * layer.head_size * dtype.itemsize
            for layer, dtype in zip(self.layers, self.dtypes, strict=True)
        )


def pool_tokens(asked: int | None, layout: CacheLayout, devices: Devices, page_size: int) -> int:
    """How many tokens the cache may hold, with the weights already on the devices."""
    token_bytes, free = layout.token_bytes, devices.free_bytes()
    if asked is None:
        # The rest is for activations, and on a host for everything else.
        room = (
            min(free, host_bytes_available() // len(devices.local)) // 2 if devices.on_cpu else free * 4 // 5
        )
        pages = room // (token_bytes * page_size)
        # Rounded, so that a process with a little less memory finds the same shapes in JAX's cache.
        dropped_bits = max(0, pages.bit_length() - 4)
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
    """Each device has its own KV heads."""
    return PartitionSpec(*[None] * (3 if layout.is_stacked else 2), AXIS)


def allocate(layout: CacheLayout, pages: int, page_size: int, devices: Devices) -> list[Cache]:
    stack = (len(layout.layers),) if layout.is_stacked else ()
    sharding = devices.sharding(*partition_spec(layout))
    caches: list[Cache] = []
    for layer, dtype in list(zip(layout.layers, layout.dtypes, strict=True))[: 1 if stack else None]:
        shape = *stack, pages, page_size, layer.kv_heads * devices.size, layer.head_size
        caches.append((_zeros(sharding)(shape, dtype), _zeros(sharding)(shape, dtype)))
    return caches


def grow(caches: list[Cache], pages: int) -> None:
    """Replaces a layer at a time, so that the old pool and the new are never both whole."""
    for index, (keys, values) in enumerate(caches):
        pad = _pad(keys.sharding)
        caches[index] = jax.block_until_ready((pad(keys, pages), pad(values, pages)))


@cache
def _zeros(sharding: Sharding) -> jax.stages.Wrapped:
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)


@cache
def _pad(sharding: Sharding) -> jax.stages.Wrapped:
    return jax.jit(_padded, static_argnums=1, out_shardings=sharding)


def _padded(array: jax.Array, pages: int) -> jax.Array:
    return jnp.pad(array, [(0, pages - len(array)), (0, 0), (0, 0), (0, 0)])
