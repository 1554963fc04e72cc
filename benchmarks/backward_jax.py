"""Attention's backward pass under `jax.jit`: ours, and JAX's own on cuDNN."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from backward_work import DETERMINISTIC, JAX_CUDNN, TORCH_CONTENDERS, Case, Entry, Prepared
from jax_timing import normal, one_result
from workloads import bounds, mean_timer

import infiniops_jax as ops

Layer = Sequence[jax.Array]  # `q`, `k`, `v` and the output's cotangent.


def _attention(who: str, case: Case) -> Callable[..., jax.Array]:
    if who == JAX_CUDNN:
        return partial(jax.nn.dot_product_attention, is_causal=case.is_causal, implementation="cudnn")
    options: dict[str, Any] = {"causal": case.is_causal, "deterministic": who == DETERMINISTIC}
    if not case.is_packed:
        return partial(ops.flash_attn_func, **options)
    ends, longest = bounds(case.lengths).astype("int32"), max(case.lengths)
    return lambda q, k, v: ops.flash_attn_varlen_func(q, k, v, ends, ends, longest, longest, **options)


def _types(case: Case) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in case.shapes]


def _compile_layers(step: Callable[..., Sequence[jax.Array]], types: Sequence[Any], count: int) -> Any:
    """A program that runs the step on each layer's arguments, and gives the first layer's results, flat."""

    def launch(layers: Sequence[Any]) -> tuple[Sequence[jax.Array], Any]:
        first, *others = (step(*layer) for layer in layers)
        matrices = [array.reshape(-1, array.shape[-1]) for each in others for array in each]
        return [array.ravel() for array in first], one_result(matrices)

    return jax.jit(launch).lower([types] * count).compile()


def require_backward_alone(who: str, program_text: str) -> None:
    kernels = set(re.findall(r'custom_call_target="([^"]*(?:infiniops|fmha)[^"]*)"', program_text))
    if any("backward" not in name.lower() for name in kernels) or not (kernels or who == JAX_CUDNN):
        raise ValueError(f"Expected the backward kernel alone, got {sorted(kernels)}.")


@functools.cache
def _compiled(who: str, case: Case) -> tuple[Callable[..., Any], Any]:
    """What turns a layer into its arguments, and the timed program, which takes a list of those."""
    attend, types = _attention(who, case), _types(case)

    def forward(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> list[Any]:
        return [jax.vjp(attend, q, k, v)[1], dout]

    def both(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> list[jax.Array]:
        out, pullback = jax.vjp(attend, q, k, v)
        return [*pullback(dout), out]

    if case.has_forward:
        return lambda *layer: list(layer), _compile_layers(both, types, case.layers)
    saving = jax.jit(forward).lower(*types)
    saved = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), saving.out_info)
    backward = _compile_layers(lambda pullback, dout: pullback(dout), saved, case.layers)
    require_backward_alone(who, backward.as_text())
    return saving.compile(), backward


@functools.cache
def _compiled_error(size: int) -> Any:
    def error(found: jax.Array, expected: jax.Array) -> jax.Array:
        found, expected = found.astype("float32"), expected.astype("float32")
        return jnp.sqrt(jnp.square(found - expected).sum() / jnp.square(expected).sum())

    return jax.jit(error).lower(*[jax.ShapeDtypeStruct([size], "bfloat16")] * 2).compile()


def relative_error(found: jax.Array, expected: jax.Array) -> float:
    return float(_compiled_error(found.size)(found, expected))


def compile_side_by_side(entries: Sequence[Entry]) -> None:
    """A failure comes again, and is reported, when its entry is prepared."""
    jax.devices()  # Starts the backend before the threads.
    shapes = {shape for entry in entries for shape in entry.case.shapes}
    with ThreadPoolExecutor() as pool:
        for entry in entries:
            if entry.who not in TORCH_CONTENDERS:
                pool.submit(_compiled, *entry)
        pool.map(lambda shape: normal(*shape).shape, shapes)
        pool.map(_compiled_error, set(map(math.prod, shapes)))


def random_layers(case: Case) -> list[Layer]:
    return jax.block_until_ready([[normal(*shape) for shape in case.shapes] for _ in range(case.layers)])


def prepare(who: str, case: Case, layers: Sequence[Layer]) -> Prepared:
    arguments_of, program = _compiled(who, case)
    launch = partial(program, [arguments_of(*layer) for layer in layers])
    return Prepared(mean_timer(launch, jax.block_until_ready), jax.block_until_ready(launch()[0][:3]))
