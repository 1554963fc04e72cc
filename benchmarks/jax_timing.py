"""Random arrays and timing for the engines that run under `jax.jit`."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from workloads import HEAD_SIZE, HEADS, KV_HEADS, PREFILL_LAYERS, decode_layers, seconds

_seeds = itertools.count()


@partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape).astype(dtype)


def normal(*shape: int, dtype: str = "bfloat16") -> jax.Array:
    return _normal(next(_seeds), shape, dtype)


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    return seconds(partial(jax.jit(function), *arguments), jax.block_until_ready)


def time_decode(
    attend: Callable[..., jax.Array],
    lengths: Sequence[int],
    cache_shape: tuple[int, ...],
    dtype: str = "bfloat16",
) -> float:
    """Seconds a call of `attend(q, k_cache, v_cache)`, each call's output being the next one's query.

    `lengths` are the keys that each row reads.
    """
    cache = partial(normal, *cache_shape, dtype=dtype)
    caches = [(cache(), cache())]
    layers = min(decode_layers(lengths), int(10e9 // caches[0][0].nbytes))
    caches += [(cache(), cache()) for _ in range(layers - 1)]

    def chain(q: jax.Array, caches: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        for cache in caches:
            q = attend(q, *cache)
        return q

    return timed(chain, normal(len(lengths), HEADS, HEAD_SIZE), caches) / layers


def time_prefill(attend: Callable[..., jax.Array], *token_axes: int, dtype: str = "bfloat16") -> float:
    """Seconds a call of `attend(q, k, v)`."""
    layers = [
        [
            normal(*token_axes, HEADS, HEAD_SIZE),
            *(normal(*token_axes, KV_HEADS, HEAD_SIZE, dtype=dtype) for _ in "kv"),
        ]
        for _ in range(PREFILL_LAYERS)
    ]
    return timed(lambda layers: [attend(*qkv) for qkv in layers], layers) / len(layers)
