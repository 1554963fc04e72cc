"""Runs every built operator on each device's providers and on `xla`, and compares."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import infiniops_jax as ops
from infiniops_jax import providers

_TOLERANCE = 2**-6  # Two units in bfloat16's last place: each side rounds on its own.


def check_devices(devices: Sequence[Any]) -> list[str]:
    """One line a problem."""
    problems = []
    cpus = [device for device in devices if device.platform == "cpu"]
    for device in devices:
        if device in cpus[1:]:  # JAX's CPU devices are all the same processor.
            continue
        provider = providers.NATIVE_TO.get("cuda" if device in providers.cuda.gpus() else device.platform)
        if provider is None:
            continue
        if reason := provider.describe()["reason"]:
            problems.append(f"{device} lacks the {provider.name} provider: {reason}")
            continue
        problems += _check(provider, _cases(page_size=16), device)
    linked = providers.FLASH_ATTN
    for device in devices:
        if device in providers.cuda.gpus() and not linked.missing:
            without_fp8 = [case for case in _cases(linked.page_multiple) if "k_scale" not in case.keywords]
            problems += [f"{linked.name}: {problem}" for problem in _check(linked, without_fp8, device)]
    return list(dict.fromkeys(problems))  # An operator has several cases.


def _check(provider: providers.Provider, cases: Sequence[partial[Any]], device: Any) -> list[str]:
    problems = []
    with jax.default_device(device):
        for case in cases:
            operator = case.func.__name__
            is_built = provider.has(operator) and operator not in providers.CPU.module.pruned
            if is_built and (problem := _compare(case, provider.name)):
                problems.append(f"{operator} on {device} {problem}")
    return problems


def _compare(case: Callable[..., Any], implementation: str) -> str | None:
    try:
        ours, plain = (
            [np.asarray(array, np.float32) for array in jax.tree.leaves(case(implementation=name))]
            for name in (implementation, "xla")
        )
    except RuntimeError as error:
        return f"failed: {error}"
    agrees = all(np.allclose(a, b, _TOLERANCE, _TOLERANCE) for a, b in zip(ours, plain, strict=True))
    return None if agrees else "disagrees with the xla provider"


def _cases(page_size: int) -> list[partial[Any]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(jnp.bfloat16)

    x, weight = normal(5, 256), normal(256)
    q, k, v = normal(5, 4, 64), normal(5, 2, 64), normal(5, 2, 64)
    caches = normal(40, page_size, 2, 64), normal(40, page_size, 2, 64)
    indices, table = np.array([3, 0, 90, 127, 17]), rng.permutation(40).reshape(5, 8)
    fp8_caches = caches[0].astype(jnp.float8_e4m3fn), caches[1].astype(jnp.float8_e4m3fn)
    scales: dict[str, Any] = {
        "k_scale": np.array([0.5, 2], np.float32),
        "v_scale": np.array([1, 0.25], np.float32),
    }
    biases: dict[str, Any] = {
        "window_size": (40, 0),
        "softcap": 2.0,
        "alibi_slopes": np.full(4, 0.1, np.float32),
    }
    prefill = partial(
        ops.flash_attn_varlen_func,
        q,
        cu_seqlens_q=np.array([0, 2, 5]),
        cu_seqlens_k=np.array([0, 9, 120]),
        max_seqlen_q=3,
        max_seqlen_k=128,
        block_table=table[:2],
    )
    decode = partial(
        ops.flash_attn_with_kvcache,
        q[:, None],
        k=k[:, None],
        v=v[:, None],
        cache_seqlens=indices,
        block_table=table,
    )
    return [
        partial(ops.embedding, indices, normal(128, 64)),
        partial(ops.embedding, indices, normal(128, 64), max_norm=4.0),
        partial(ops.rms_norm, x, weight),
        partial(ops.fused_add_rms_norm, x, normal(5, 256), weight),
        partial(ops.gemm, x, normal(72, 256), trans_b=True),
        partial(ops.gemm, q, normal(5, 64, 8), normal(8), 0.5, 2.0),
        partial(ops.rotary_embedding, indices, q, k, 64, normal(128, 64), True),
        partial(ops.reshape_and_cache_flash, k, v, *caches, indices),
        partial(ops.reshape_and_cache_flash, k, v, *fp8_caches, indices, "fp8", **scales),
        partial(prefill, *caches, causal=True),
        partial(prefill, *fp8_caches, **scales, **biases),
        partial(decode, *caches),
        partial(decode, *caches, rotary_cos=normal(128, 16), rotary_sin=normal(128, 16), **biases),
        partial(decode, *fp8_caches, return_softmax_lse=True, **scales),
        partial(ops.copy, weight, x),
        partial(ops.copy, weight.astype(np.float32) / 3, x),
        partial(ops.silu_and_mul, x),
        partial(ops.gelu_and_mul, x),
        partial(ops.gelu_tanh_and_mul, x),
        partial(ops.argmax, x, -1),
        partial(ops.sample, normal(5, 1000), np.array([0, 1], np.uint32), top_k=indices, top_p=0.8),
    ]
