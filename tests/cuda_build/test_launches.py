"""What the CUDA provider would launch on GPUs that are not here. It needs the module, and no GPU."""

import itertools

import jax
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax.providers.cuda import CudaProvider
from support import draws
from support.attention_cases import KvcacheCase, VarlenCase

pytestmark = pytest.mark.skipif(providers.CUDA.module is None, reason="needs the CUDA module")

KB = 1024
# Multiprocessors, shared bytes of each, and whether the build has Hopper's kernels for it.
RTX_4090, H100 = (128, 100 * KB, False), (132, 228 * KB, True)


@pytest.fixture
def launches(monkeypatch):
    """Makes `cuda` calls on CPU arrays, and returns the shared bytes of each kernel that they launch."""
    rehearsal = providers.CUDA.module.rehearsal

    class Rehearsing(CudaProvider):
        platform = "cpu"

        def target(self, operator):
            return f"rehearsal_{operator}"

    provider = Rehearsing()
    for operator, handler in rehearsal.handlers.items():
        jax.ffi.register_ffi_target(provider.target(operator), handler, platform="cpu")
    monkeypatch.setitem(providers.PROVIDERS, "cuda", provider)

    def rehearse(device, operator, *args, **kwargs):
        rehearsal.start(*device)
        with jax.default_device(jax.devices("cpu")[0]):
            jax.block_until_ready(operator(*args, **kwargs, implementation="cuda"))
        return rehearsal.shared_bytes()

    yield rehearse
    jax.clear_caches()


def attention_calls(head_size):
    for fp8, softcap, dtype in itertools.product([None, "float8_e5m2"], [0.0, 9.0], ["float16", "bfloat16"]):
        shared = {"head_size": head_size, "fp8": fp8, "softcap": softcap, "dtype": dtype, "page_size": 7}
        yield ops.flash_attn_varlen_func, VarlenCase(lengths=((70, 1100), (1, 5)), **shared)
        for queries in (1, 40):
            yield (
                ops.flash_attn_with_kvcache,
                KvcacheCase(lengths=(1100,), queries=queries, new_tokens=1, **shared),
            )


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_attention_fits_99_kb_where_there_is_no_more(launches, head_size):
    for operator, case in attention_calls(head_size):
        assert 0 < max(launches(RTX_4090, operator, **case.arguments())) <= 99 * KB, case


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_hopper_s_attention_takes_more_and_fits_too(launches, head_size):
    most = max(
        max(launches(H100, operator, **case.arguments())) for operator, case in attention_calls(head_size)
    )
    assert 99 * KB < most <= 227 * KB


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("rows", [1, 16, 17, 64, 256])
def test_gemm_fits_99_kb(launches, rng, rows, trans_b):
    a, b = draws.normal(rng, "bfloat16", rows, 256), draws.normal(rng, "bfloat16", 2, 256, 256)
    assert max(launches(RTX_4090, ops.gemm, a, b, trans_b=trans_b, layer=1)) <= 99 * KB


@pytest.mark.parametrize("shape", [(1, 128_256), (2000, 9)])
def test_sample_takes_two_launches_and_has_its_workspace(launches, rng, shape):
    assert launches(RTX_4090, ops.sample, draws.normal(rng, "bfloat16", *shape), jax.random.key(0)) == [0, 0]
