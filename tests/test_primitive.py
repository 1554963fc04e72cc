"""The operators as JAX primitives: control flow, donation, and the choice of a provider."""

import logging
import warnings
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax.providers.cuda import covers
from support import assert_same_bits
from support.attention import Sequences
from support.hlo import makers_of

STEPS = 20
LOOPS = {
    "scan": lambda body, state: jax.lax.scan(
        lambda state, i: (body(i, state), None), state, jnp.arange(STEPS)
    )[0],
    "while_loop": lambda body, state: jax.lax.while_loop(
        lambda pair: pair[0] < STEPS, lambda pair: (pair[0] + 1, body(*pair)), (0, state)
    )[1],
}


@pytest.mark.attention
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_appends_to_a_donated_cache(implementation, limits, rng, loop):
    case = Sequences(rng, "bfloat16", [STEPS], [STEPS])
    q, k, v = (jnp.asarray(x[:, None, None]) for x in (case.q, case.k, case.v))
    attend = partial(
        ops.flash_attn_with_kvcache, block_table=np.array([[5, 2]]), implementation=implementation
    )

    def body(i, state):
        outs, *caches = state
        out, *caches = attend(q[i], *caches, k[i], v[i], cache_seqlens=i, layer=1)
        return [outs.at[i].set(out), *caches]

    caches = [jnp.zeros((3, 7, limits.page(16), 2, 64), "bfloat16") for _ in "kv"]
    addresses = [cache.unsafe_buffer_pointer() for cache in caches]
    decode = jax.jit(lambda caches: LOOPS[loop](body, [jnp.zeros_like(q), *caches]), donate_argnums=0)
    compiled = decode.lower(caches).compile()
    outs, *caches = compiled(caches)
    case.check(np.asarray(outs), causal=True)
    if implementation != "xla":
        assert [cache.unsafe_buffer_pointer() for cache in caches] == addresses
        assert not makers_of(compiled, [caches[0].shape, caches[0].shape[1:]])


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_what_is_not_donated_stays_as_it_was(implementation, normal, wrap):
    src, old = normal("float32", 4, 8), normal("float32", 4, 8)
    out = jnp.array(old)
    assert_same_bits(wrap(partial(ops.copy, implementation=implementation))(src, out), src)
    assert_same_bits(out, old)


WRITERS = {
    "fused_add_rms_norm": lambda x, y, **options: ops.fused_add_rms_norm(x, y, None, **options),
    "rotary_embedding": lambda x, y, **options: ops.rotary_embedding(
        np.array([1]), x, y, 128, np.eye(2, 64) - 0.5, True, **options
    ),
    "reshape_and_cache_flash": lambda x, y, **options: ops.reshape_and_cache_flash(
        y[:, :1], x[:, :1], x[:, :, None], y[:, :, None], np.array([2]), **options
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_writing_a_slice_leaves_the_sliced_array_alone(implementation, normal, name):
    """XLA:GPU passes a contiguous slice by its address, and drops its alias."""
    write, whole = partial(WRITERS[name], implementation=implementation), normal("bfloat16", 1, 12, 128)
    results, after = jax.jit(lambda x: (write(x[:, :4], x[:, 8:]), x + 0))(whole)
    assert_same_bits(after, whole)
    for result, expected in zip(results, write(whole[:, :4], whole[:, 8:]), strict=True):
        assert_same_bits(result, expected)


def test_runs_with_jit_disabled(implementation):
    with jax.disable_jit():
        assert ops.argmax(jnp.array([1.0, 5.0, 2.0]), implementation=implementation) == 1


@pytest.mark.providers("cpu", "cuda")
def test_none_picks_the_native_provider_and_logs_it(implementation, caplog):
    with caplog.at_level(logging.DEBUG, "infiniops_jax"):
        text = jax.jit(lambda x: ops.silu_and_mul(x)).lower(jnp.ones((3, 10))).as_text()
    assert f"infiniops_{implementation}_silu_and_mul" in text
    assert f"silu_and_mul runs on the {implementation} provider" in caplog.messages


def lowered_for(platform, function, *args):
    return jax.jit(lambda *args: function(*args)).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_other_platforms_get_plain_jax_with_no_warning():
    assert "custom_call" not in lowered_for("tpu", ops.silu_and_mul, jnp.ones(4))


@pytest.mark.parametrize(
    ("name", "platform", "reason"),
    [
        ("cpu", "tpu", "needs a cpu device"),
        ("cuda", "cpu", "needs a cuda device|not built"),
        ("flash_attn", "cuda", "has only flash_attn_varlen_func and"),
    ],
)
def test_a_named_provider_that_cannot_run_says_why(name, platform, reason):
    with pytest.raises(RuntimeError, match=f"silu_and_mul: the {name} provider .*({reason})"):
        lowered_for(platform, partial(ops.silu_and_mul, implementation=name), jnp.ones(4))


def test_a_missing_provider_warns_once_for_all_operators(monkeypatch):
    monkeypatch.setattr(providers.CUDA, "missing", "this test took it away")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = lowered_for("cuda", lambda x: ops.argmax(ops.silu_and_mul(x)), jnp.ones(4))
    assert "custom_call" not in text
    assert [(w.category, "took it away" in str(w.message)) for w in caught] == [(ops.FallbackWarning, True)]


@pytest.mark.providers("cuda")
@pytest.mark.parametrize(
    ("dtype", "head_size", "reason"), [("float32", 64, "got float32"), ("float16", 59, "got 59")]
)
def test_declined_attention_raises_if_named_and_else_warns(
    implementation, rng, monkeypatch, dtype, head_size, reason
):
    monkeypatch.setattr(providers, "_warned", set())
    case = Sequences(rng, dtype, [1], [9], head_size=head_size)
    operands = case.q[None], case.k[None], case.v[None]
    with pytest.raises(RuntimeError, match=reason):
        ops.flash_attn_with_kvcache(*operands, implementation=implementation)
    with pytest.warns(ops.FallbackWarning, match=reason):
        case.check(np.asarray(ops.flash_attn_with_kvcache(*operands)), causal=False)


@pytest.mark.parametrize(
    ("architecture", "covered", "without_ptx"),
    [
        ("80", [80, 86, 89, 90, 103, 120], [80, 86, 89]),
        ("80-virtual", [80, 86, 89, 90, 103, 120], []),
        ("86-real", [86, 89], [86, 89]),
        ("90a-real", [90], [90]),
        ("100-real", [103], [103]),
        ("120-real", [120], [120]),
    ],
)
def test_which_gpus_a_build_covers(architecture, covered, without_ptx):
    gpus = 75, 80, 86, 89, 90, 103, 120
    assert [gpu for gpu in gpus if covers(architecture, gpu)] == covered
    assert [gpu for gpu in gpus if covers(architecture, gpu, compiles_ptx=False)] == without_ptx


@pytest.mark.parametrize(
    ("built", "gpu", "driver", "text"),
    [
        (
            "86-real",
            90,
            13020,
            'built for 86-real, and this GPU is sm_90. .*CUDAARCHS="90" pip install --no-cache',
        ),
        ("80", 120, 13000, 'sm_120, whose driver is too old for their PTX. .*CUDAARCHS="120" pip install'),
    ],
)
def test_a_build_for_another_gpu_gives_the_rebuild_command(monkeypatch, built, gpu, driver, text):
    module = SimpleNamespace(
        cuda_version=13020, driver_cuda_version=lambda: driver, handlers=["silu_and_mul"]
    )
    monkeypatch.setattr(providers.CUDA, "missing", None)
    monkeypatch.setattr(providers.CUDA, "module", module)
    monkeypatch.setattr(providers.CUDA, "architectures", [built])
    monkeypatch.setattr(providers.CUDA, "_capabilities", lambda: [gpu])
    with pytest.raises(RuntimeError, match=text):
        lowered_for("cuda", ops.silu_and_mul, jnp.ones(4))
