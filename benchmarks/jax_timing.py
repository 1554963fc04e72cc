"""Random arrays and timing for the engines that run under `jax.jit`."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from workloads import PREFILL_LAYERS, Workload, decode_layers, seconds

_seeds = itertools.count()
# A draw is slow to compile, so arrays are cut from draws of these sizes where they fit.
_DRAW_SIZES = (2**23, 2**27)


@partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape).astype(dtype)


@partial(jax.jit, static_argnums=(1, 2))
def _cut(values: jax.Array, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return values[: math.prod(shape)].reshape(shape).astype(dtype)


def normal(*shape: int, dtype: str = "bfloat16") -> jax.Array:
    for size in _DRAW_SIZES:
        if math.prod(shape) <= size:
            return _cut(_normal(next(_seeds), (size,), "float32"), shape, dtype)
    return _normal(next(_seeds), shape, dtype)


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    return seconds(partial(jax.jit(function), *arguments), jax.block_until_ready)


def time_decode(
    attend: Callable[..., jax.Array],
    work: Workload,
    cache_shape: tuple[int, ...],
    dtype: str = "bfloat16",
    read: Sequence[int] = (),
) -> float:
    """Seconds a call of `attend(q, k_cache, v_cache)`, each call's output being the next one's query.

    `q` is packed. `read` is how many keys each row reads, if not all.
    """
    cache = partial(normal, *cache_shape, dtype=dtype)
    caches = [(cache(), cache())]
    layers = min(decode_layers(read or work.lengths, work.heads), int(10e9 // caches[0][0].nbytes))
    caches += [(cache(), cache()) for _ in range(layers - 1)]

    def chain(q: jax.Array, caches: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        for cache in caches:
            q = attend(q, *cache)
        return q

    return timed(chain, normal(sum(work.queries), *work.heads.q_shape), caches) / layers


def time_appends(
    attend: Callable[..., tuple[jax.Array, ...]],
    work: Workload,
    cache_shape: tuple[int, ...],
    wrap: Callable[..., Any],
) -> float:
    """As `time_decode`, for an `attend` that also returns the caches. `wrap` gets the chain of calls.

    The host takes about 30 µs for each call, so this cannot time a shorter one.
    """
    layers, rounds = decode_layers(work.lengths, work.heads), 4

    def chain(q: jax.Array, caches: list[list[jax.Array]]) -> tuple[jax.Array, list[list[jax.Array]]]:
        appended = []
        for cache in caches:
            q, *cache = attend(q, *cache)
            appended.append(cache)
        return q, appended

    @partial(jax.jit, donate_argnums=0)
    def repeat(state: Any) -> Any:
        return jax.lax.fori_loop(0, rounds, lambda _, state: wrap(chain)(*state), state)

    caches = [[normal(*cache_shape) for _ in "kv"] for _ in range(layers)]
    state = normal(sum(work.queries), *work.heads.q_shape), caches

    def launch() -> jax.Array:
        nonlocal state
        state = repeat(state)
        return state[0]

    return seconds(launch, jax.block_until_ready) / (layers * rounds)


def time_prefill(
    attend: Callable[..., jax.Array],
    work: Workload,
    q_axes: Sequence[int],
    kv_axes: Sequence[int],
    dtype: str = "bfloat16",
) -> float:
    """Seconds a call of `attend(q, k, v)`. The axes are those before the heads."""
    layers = [
        [
            normal(*q_axes, *work.heads.q_shape),
            *(normal(*kv_axes, *work.heads.kv_shape, dtype=dtype) for _ in "kv"),
        ]
        for _ in range(PREFILL_LAYERS)
    ]
    return timed(lambda layers: [attend(*qkv) for qkv in layers], layers) / len(layers)


def time_gemm(
    product: Callable[..., jax.Array], work: Workload, wrap: Callable[..., Any] = lambda f: f
) -> float:
    """The time of one product(a, b, bias), among many on weights of their own."""
    (m, k, n), count = work.sizes, int(2e9 // work.bytes)
    shape = (k, n) if work.option else (n, k)
    layers = [(normal(m, k), normal(*shape), normal(n)) for _ in range(count)]
    # Separate activations keep XLA from joining the products.
    products = wrap(lambda layers: [product(*layer) for layer in layers])
    return timed(lambda layers: one_result(products(layers)), layers) / count


def one_result(matrices: Sequence[jax.Array]) -> Any:
    """A scalar that needs all of each matrix to be computed. One result keeps the host's part small."""
    return sum(matrix[0, 0] for matrix in jax.lax.optimization_barrier(matrices))
