"""How a model's heads and MLP are shared out among devices."""

from dataclasses import replace
from typing import NamedTuple

from infiniops_jax.models.config import Config


class Spans(NamedTuple):
    """One device's part of each width that is cut."""

    query: range
    kv: range
    mlp: range  # It may run past the MLP's end, into zeros.


def check_size(config: Config, size: int) -> None:
    sizes = [
        n
        for n in range(1, config.heads + 1)
        if config.heads % n == 0 and (config.kv_heads % n == 0 or n % config.kv_heads == 0)
    ]
    if size not in sizes:
        raise ValueError(
            f"`tensor_parallel_size` must divide the model's {config.heads} query heads, and divide or be a "
            f"multiple of its {config.kv_heads} KV heads: one of {', '.join(map(str, sizes))}, got {size}."
        )


def local_config(config: Config, size: int) -> Config:
    """The model as each of `size` devices sees it."""
    check_size(config, size)
    return replace(
        config,
        heads=config.heads // size,
        kv_heads=max(config.kv_heads // size, 1),
        mlp=-(-config.mlp // size),
    )


def spans_of(config: Config, size: int, rank: int) -> Spans:
    local = local_config(config, size)

    def heads(first: int, count: int) -> range:
        return range(first * config.head_size, (first + count) * config.head_size)

    return Spans(
        query=heads(rank * local.heads, local.heads),
        kv=heads(rank * config.kv_heads // size, local.kv_heads),
        mlp=range(rank * local.mlp, (rank + 1) * local.mlp),
    )
