"""A result's bits depend on its operands alone. Run as a script, this prints each call's digest."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from support import assert_same_bits, draws
from support.attention_cases import KvcacheCase, VarlenCase
from support.attention_draws import kvcache_cases

pytestmark = pytest.mark.providers("cpu", "cuda")


@cache
def calls(dtype):
    """Every operator, with enough work to be divided among threads or blocks."""
    rng = np.random.default_rng(0)
    normal = partial(draws.normal, rng, dtype)
    x, heads, ids = normal(64, 4096), normal(512, 4, 64), rng.integers(64, size=512)
    decode = KvcacheCase(dtype=dtype, lengths=(5000, 40, 900), new_tokens=1, page_size=16)
    prefill = VarlenCase(dtype=dtype, lengths=((200, 700), (65, 65)), causal=True)
    quantized = partial(ops.fuse(ops.gemm), trans_b=True, preferred_element_type="float32")
    slots = normal(512, 4), rng.integers(8, size=(512, 4))
    dense = normal(8, 512, 256), normal(8, 256, 256)
    packed = ops.quantize(dense[0], "int4"), ops.quantize(dense[1], "fp8")

    def experts(tokens, weights):
        per_token = (each[:tokens] for each in slots)
        rows = normal(tokens, 256)
        return partial(ops.fused_experts, rows, *weights, *per_token, preferred_element_type="float32")

    return {
        "embedding": partial(ops.embedding, ids, x, max_norm=64.0),
        "rms_norm": partial(ops.rms_norm, x, x[0]),
        "fused_add_rms_norm": partial(ops.fused_add_rms_norm, x, x[::-1], x[0]),
        "gemm": partial(ops.gemm, x[:3], x, trans_b=True, preferred_element_type="float32"),
        "gemm of many rows": partial(
            ops.fuse(ops.gemm), normal(130, 4096), x.T, preferred_element_type="float32"
        ),
        "gemm of many rows, [out, in]": partial(
            ops.fuse(ops.gemm),
            normal(130, 4096),
            normal(300, 4096),
            trans_b=True,
            preferred_element_type="float32",
        ),
        "gemm on int4": partial(quantized, x[:3], ops.quantize(normal(1000, 4096), "int4")),
        "gemm of many rows on fp8": partial(quantized, x, ops.quantize(normal(300, 4096), "fp8")),
        "rotary_embedding": partial(ops.rotary_embedding, ids, heads, heads, 64, x[:, :64], True),
        "reshape_and_cache_flash": partial(
            ops.reshape_and_cache_flash, heads, heads, *normal(2, 32, 16, 4, 64), rng.permutation(512)
        ),
        "flash_attn_varlen_func": partial(ops.flash_attn_varlen_func, **prefill.arguments()),
        "flash_attn_with_kvcache": partial(ops.flash_attn_with_kvcache, **decode.arguments()),
        "flash_attn_with_kvcache in splits": partial(
            ops.flash_attn_with_kvcache, **decode.arguments() | {"num_splits": 7}
        ),
        "copy": partial(ops.copy, x[0], x),
        "silu_and_mul": partial(ops.silu_and_mul, x),
        "gelu_and_mul": partial(ops.gelu_and_mul, x),
        "gelu_tanh_and_mul": partial(ops.gelu_tanh_and_mul, x),
        "argmax": partial(ops.argmax, x.astype(np.float32).round(), -1),
        "sample": partial(ops.sample, x, np.uint32([1, 2]), top_k=10 * np.arange(64), top_p=0.8),
        "topk_softmax": partial(ops.topk_softmax, x, 8),
        "fused_experts": experts(3, dense),
        "fused_experts of many tokens": experts(512, dense),
        "fused_experts on int4 and fp8": experts(64, packed),
        "grouped_mm": partial(ops.grouped_mm, normal(512, 256), dense[1], offs=np.sort(ids[:8]) * 8),
    }


def digest(results):
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(results))).hexdigest()


def test_the_same_bits_from_run_to_run(implementation):
    for name, call in calls("bfloat16").items():
        assert len({digest(call(implementation=implementation)) for _ in range(3)}) == 1, name


def digests_on(threads):
    # XLA sizes its pool by PJRT_NPROC, but has a thread for each device that the flags ask for.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
    environment |= {
        "PJRT_NPROC": str(threads),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


@pytest.mark.providers("cpu")
def test_the_same_bits_on_one_and_two_threads(implementation):
    one, two = digests_on(1), digests_on(2)
    assert one["digests"] == two["digests"]
    assert one["shared"] == []
    # The cache write may keep to one thread, so that the last token for a slot wins.
    assert set(two["digests"]) - set(two["shared"]) <= {"reshape_and_cache_flash"}


PER_SEQUENCE = ("q", "k", "v", "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table")


@pytest.mark.attention
@pytest.mark.providers("cpu", "cuda", "flash_attn")
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_with_one_split_a_row_has_the_same_bits_alone(for_all, run, implementation, limits, paged):
    cases = kvcache_cases(implementation, paged, append=paged).filter(lambda case: len(case.lengths) > 1)

    @for_all(cases, examples=12)
    def _(case):
        batch = replace(
            limits.fit(case), num_splits=1, lse=True, batch_idx=True, lengths_as="array"
        ).arguments()
        row = slice(index := case.seed % len(case.lengths), index + 1)
        alone = batch | {name: batch[name][row] for name in PER_SEQUENCE if name in batch}
        if case.alibi == "per sequence":
            alone["alibi_slopes"] = batch["alibi_slopes"][row]
        together, apart = (run(ops.flash_attn_with_kvcache, **given)[:2] for given in (batch, alone))
        for whole, own in zip(together, apart, strict=True):
            assert_same_bits(own, whole[row])


if __name__ == "__main__":
    report = {"digests": {}, "shared": []}
    for name, call in calls("float32").items():  # A narrower dtype could round a difference away.
        before = providers.CPU.module.helpers_scheduled()
        report["digests"][name] = digest(call(implementation="cpu"))
        if providers.CPU.module.helpers_scheduled() > before:
            report["shared"].append(name)
    print(json.dumps(report))
