"""Which devices and providers a model runs on, and how much room it has."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from infiniops_jax import providers

AXIS = "model"
_PAGE_SIZE = 16  # Unless the provider needs a larger one.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class Devices:
    """The devices that one model is sharded over. A device's place among them is its rank."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.size = len(devices)
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.local = {
            rank: device for rank, device in enumerate(devices) if device.process_index == jax.process_index()
        }
        self.first_local = next(iter(self.local.values()))
        self.on_cpu = self.first_local.platform == "cpu"
        self.is_multi_process = len(self.local) < self.size

    def sharding(self, *axes: Any) -> Sharding:
        """With no axes, a copy on each device."""
        if self.size == 1:
            return make_single_device_sharding(self.first_local)
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def on_each(self, function: Any, in_specs: Any, out_specs: Any) -> Any:
        """The function as every device runs it on its own shards."""
        if self.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs)

    def replicate(self, array: np.ndarray) -> jax.Array:
        """Every process must pass the same values."""
        # On CPU, JAX may borrow the array's memory, and a borrowed buffer cannot be donated.
        copies = [jax.device_put(array, device, may_alias=False) for device in self.local.values()]
        if self.size == 1:
            return copies[0]
        return jax.make_array_from_single_device_arrays(array.shape, self.sharding(), copies)

    def from_process_0(self, values: np.ndarray) -> np.ndarray:
        """The 64-bit values that process 0 passed, in every process of the model."""
        if not self.is_multi_process:
            return values
        return np.array(multihost_utils.broadcast_one_to_all(values.view(np.uint32))).view(values.dtype)

    def free_bytes(self) -> int:
        """What JAX may still allocate on each. Where it keeps no count, a part of the host's memory."""
        stats = [device.memory_stats() or {} for device in self.local.values()]
        if all(stat.get("bytes_limit") for stat in stats):
            return min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)
        return _host_bytes() // len(self.local)


def _host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def host_bytes_available() -> int:
    """What the host can give now without swapping, where it says so."""
    with suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text()):
            return 1024 * int(found[1])
    return _host_bytes()


def check_implementation(implementation: str | None) -> None:
    providers.check_name("LLM", implementation)
    provider = providers.PROVIDERS[implementation or "xla"]
    if reason := provider.describe()["reason"]:
        raise RuntimeError(f"The {provider.name} provider cannot run here: {reason}")


def pick_devices(implementation: str | None, count: int, preferred: Any = None) -> Devices:
    """This process's own if it has enough, and else as many from each process.

    The first is `preferred`, or else the default device, unless the implementation cannot run on its kind.
    """
    provider = providers.PROVIDERS[implementation or "xla"]
    first = preferred or jax.device_put(0).device
    if provider.platform and first not in (suitable := jax.local_devices(backend=provider.platform)):
        first = suitable[0]
    own = [first, *(device for device in jax.local_devices(backend=first.platform) if device != first)]
    if count <= len(own):
        return Devices(own[:count])

    processes, found = jax.process_count(first.platform), jax.device_count(first.platform)
    if count > found:
        hint = " For more host devices, set JAX_NUM_CPU_DEVICES." if first.platform == "cpu" else ""
        raise ValueError(
            f"`tensor_parallel_size` must be at most {found}, the number of {first.platform} devices "
            f"that JAX sees, got {count}.{hint}"
        )
    by_process = [
        jax.local_devices(index, first.platform)[: count // processes] for index in range(processes)
    ]
    if sum(map(len, by_process)) != count:
        raise ValueError(
            f"`tensor_parallel_size` must take as many devices from each of the {processes} processes, "
            f"got {count}."
        )
    return Devices([device for devices in by_process for device in devices])


def pick_page_size(implementation: str | None) -> int:
    return math.lcm(_PAGE_SIZE, providers.page_multiple(implementation))
