"""Which device and providers a model runs on, and how much room it has."""

import math
import os
from typing import Any

import jax

from infiniops_jax import providers
from infiniops_jax.llama.batching import PAGE_SIZE


def pick_device(implementation: str | None) -> Any:
    """JAX's default device, unless the implementation runs only on another kind."""
    providers.check_name("LLM", implementation)
    provider = providers.PROVIDERS[implementation or "xla"]
    if reason := provider.describe()["reason"]:
        raise RuntimeError(f"The {provider.name} provider cannot run here: {reason}")
    if provider.platform is None:
        return jax.device_put(0).device
    return jax.local_devices(backend=provider.platform)[0]


def provider_for(operator: str, implementation: str | None) -> str | None:
    return implementation if implementation and providers.PROVIDERS[implementation].has(operator) else None


def pick_page_size(implementation: str | None) -> int:
    return math.lcm(PAGE_SIZE, providers.page_multiple(implementation))


def free_bytes(device: Any) -> int:
    """What JAX may still allocate there. Where it keeps no count, all of the host's memory."""
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
