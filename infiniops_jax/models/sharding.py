"""How a model's heads and MLP are sharded over devices."""

from typing import NamedTuple

import jax

from infiniops_jax.models.config import Config


class TensorParallel(NamedTuple):
    """The mesh axis of the `shard_map` that a model runs in."""

    size: int
    axis_name: str

    def rank(self) -> jax.Array:
        return jax.lax.axis_index(self.axis_name)


def possible_sizes(config: Config) -> list[int]:
    return [
        n
        for n in range(1, config.heads + 1)
        if config.heads % n == 0 and (config.kv_heads % n == 0 or n % config.kv_heads == 0)
    ]


def check_size(config: Config, size: int, option: str = "tensor_parallel_size") -> None:
    if size not in (sizes := possible_sizes(config)):
        raise ValueError(
            f"`{option}` must divide the model's {config.heads} query heads, and divide or be a "
            f"multiple of its {config.kv_heads} KV heads: one of {', '.join(map(str, sizes))}, got {size}."
        )
