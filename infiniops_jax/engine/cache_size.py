"""How many tokens the KV cache may hold."""

import numpy as np

from infiniops_jax.engine.devices import Devices, host_bytes_available
from infiniops_jax.models.config import Config


def pool_tokens(asked: int | None, config: Config, dtype: np.dtype, devices: Devices, page_size: int) -> int:
    """`config` has one device's heads, and the weights are already loaded."""
    token_bytes = 2 * config.layers * config.kv_heads * config.head_size * dtype.itemsize
    free = devices.free_bytes()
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
