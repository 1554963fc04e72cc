"""The gradients of `flash_attn_varlen_func`. In every case, rows that must not count hold NaN."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax import FallbackWarning, flash_attn_varlen_func, providers
from infiniops_jax.ops import flash_attn_backward
from support import assert_same_bits
from support.attention_gradients import GradientCase, gradients_of
from support.hlo import custom_calls

pytestmark = pytest.mark.attention

# The definition takes a second or more to compile, so it runs only some of the tests.
kernels = pytest.mark.providers("cpu", "cuda", "flash_attn")
on_gpu = pytest.mark.providers("cuda", "flash_attn")

gradients = partial(gradients_of, flash_attn_varlen_func)

# Whole prompts round the edges of tiles, a later chunk, more queries than keys, and empty ones.
MIXED = GradientCase((1, 65, 0, 257, 33, 140, 3, 128), (1, 65, 7, 257, 290, 40, 0, 128))
SMALL = GradientCase((40, 70, 33), (50, 130, 33), causal=True)


@pytest.fixture
def run_case(run, limits):
    """Gives the case that the provider took, and its gradients."""

    def call(case, **changes):
        case = limits.fit_gradients(case)
        return case, run(gradients, **case.arguments() | changes)

    return call


@pytest.fixture
def check(run_case):
    def call(case, **changes):
        case, found = run_case(replace(case, **changes))
        case.check(found)

    return call


@pytest.mark.smoke
@kernels
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_small_batch(check, head_size, deterministic):
    check(SMALL, head_size=head_size, deterministic=deterministic, lse=deterministic)


@kernels
@pytest.mark.parametrize(("dtype", "causal"), [("float16", False), ("bfloat16", True)])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (5, 1)])
def test_grouped_heads(check, dtype, causal, head_size, heads, kv_heads):
    check(MIXED, dtype=dtype, causal=causal, head_size=head_size, heads=heads, kv_heads=kv_heads)


@kernels
@pytest.mark.parametrize(("dtype", "causal"), [("float16", True), ("bfloat16", False)])
@pytest.mark.parametrize("head_size", [8, 32, 40, 72, 96, 160, 192, 256])
def test_head_sizes(check, dtype, causal, head_size):
    check(MIXED, dtype=dtype, causal=causal, head_size=head_size, heads=2, kv_heads=1)


@pytest.mark.providers("cpu", "xla")
def test_float32_and_an_odd_head_size(check):
    check(MIXED, dtype="float32", head_size=59, causal=True, lse=True)


OPTIONS = {
    "own key only": {"window_size": (0, 0)},
    "left": {"window_size": (70, -1)},
    "none to the left": {"window_size": (0, -1)},
    "right": {"window_size": (-1, 70)},
    "narrow": {"window_size": (5, 3)},
    "causal window": {"window_size": (129, 9), "causal": True},
    "wider than all": {"window_size": (2**31 - 1, 2**31 - 1)},
    "softcap": {"softcap": 2.0},
    "tiny softcap": {"softcap": 1e-3},
    "huge softcap": {"softcap": 1e7},
    "alibi": {"alibi": "per head"},
    "causal alibi by sequence": {"alibi": "per sequence", "causal": True},
    "negative scale": {"softmax_scale": -0.1, "causal": True},
    "negative scale and softcap": {"softmax_scale": -0.1, "softcap": 3.0},
    "zero scale": {"softmax_scale": 0.0, "causal": True},
    "lse": {"lse": True},
    "deterministic": {"deterministic": True, "window_size": (100, 30)},
    "no padding": {"padding": (0, 0, 0), "causal": True},
    "much padding": {"padding": (300, 200, 300), "causal": True},
}


@kernels
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("head_size", [64, 128])
def test_options(check, name, head_size):
    check(MIXED, **OPTIONS[name], head_size=head_size, heads=2, kv_heads=1)


@pytest.mark.parametrize(("dtype", "head_size"), [("bfloat16", 128), ("float16", 256)])
def test_every_option_at_once(check, dtype, head_size):
    options = {
        "window_size": (90, 20),
        "softcap": 5.0,
        "alibi": "per sequence",
        "softmax_scale": -0.07,
        "lse": True,
    }
    check(MIXED, **options, dtype=dtype, head_size=head_size)


LENGTHS = {
    "one long": ((700,), (700,)),
    "few keys": ((600, 200), (3, 1)),
    "few queries": ((2, 1), (600, 300)),
    "many tiny": (tuple(i * 7 % 5 for i in range(150)), tuple(i * 5 % 7 for i in range(150))),
}


@kernels
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", LENGTHS)
def test_lengths(check, name, causal):
    check(GradientCase(*LENGTHS[name], heads=2, kv_heads=1, causal=causal, deterministic=not causal))


def test_the_sum_over_many_tiles_of_queries_keeps_its_precision(check):
    check(GradientCase((64000,), (8,), heads=1, kv_heads=1, head_size=8))


@pytest.mark.parametrize(
    ("queries", "keys", "padding"),
    [
        ((0, 0), (5, 70), (0, 0, 0)),
        ((5, 70), (0, 0), (0, 0, 0)),
        ((0, 0), (0, 0), (0, 0, 0)),
        ((0, 9), (9, 0), (4, 4, 4)),
        ((), (), (4, 0, 4)),
    ],
    ids=["no queries", "no keys", "neither", "none that meet", "no sequences"],
)
def test_with_nothing_to_attend_to_the_gradients_are_zeros(check, queries, keys, padding):
    check(GradientCase(queries, keys, padding=padding, lse=True))


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        GradientCase((4096,), (4096,), heads=2, kv_heads=1, head_size=128, causal=True),
        GradientCase((2048, 1000), (2048, 1500), "float16", head_size=64, lse=True),
        GradientCase((2100, 900), (2500, 700), heads=2, head_size=256, causal=True, window_size=(600, 0)),
        GradientCase((250,) * 12, (250,) * 12, heads=16, kv_heads=4, head_size=128, causal=True),
        GradientCase((600,) * 14, (600,) * 14, heads=15, kv_heads=5, head_size=40, causal=True),
    ],
    ids=["4k", "full", "window", "more work than blocks", "an odd KV head"],
)
def test_thousands_of_tokens(check, case, deterministic):
    check(case, deterministic=deterministic)


def test_a_cotangent_on_the_lse_alone(run, implementation, limits):
    case = limits.fit_gradients(replace(SMALL, lse=True))
    arguments = case.arguments()

    def of_lse(q, k, v, dout, dlse, **options):
        lse = lambda *x: flash_attn_varlen_func(*x, **options, return_attn_probs=True)[1]  # noqa: E731
        return jax.vjp(lse, q, k, v)[1](dlse)

    expected = run(gradients, **arguments | {"dout": np.zeros_like(arguments["dout"]), "deterministic": True})
    found = run(of_lse, **arguments | {"deterministic": True})
    assert found[0].any()
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_attention_merged_from_two_halves_of_the_keys_has_the_gradients_of_the_whole(run):
    """As in ring attention, where the halves' weights come from their LSEs."""
    case = GradientCase((150,), (200,), "float16", padding=(0, 0, 0))

    def merged(q, k, v, cu_seqlens_q, implementation, **_):
        attend = partial(flash_attn_varlen_func, return_attn_probs=True, implementation=implementation)
        outs, lses, _ = zip(
            *(
                attend(q, k[half], v[half], cu_seqlens_q, np.int32([0, 100]), 150, 100)
                for half in (slice(100), slice(100, 200))
            ),
            strict=True,
        )
        shares = jax.nn.softmax(jnp.stack(lses), 0).mT[..., None]
        return (shares * jnp.stack(outs)).sum(0).astype(q.dtype)

    case.check(run(partial(gradients_of, merged), **case.arguments()))


@pytest.mark.providers("cpu", "cuda")
def test_the_backward_operator_ignores_unseen_rows_of_the_forward_results(run):
    case = replace(MIXED, window_size=(20, 0), lse=True)

    def backward(q, k, v, dout, dlse, implementation, **call):
        out, lse, _ = flash_attn_varlen_func(q, k, v, **call, return_attn_probs=True)
        sees = case.seen()[0]
        operands = {"dout": dout, "dlse": dlse, "q": q, "k": k, "v": v}
        operands |= {
            "out": jnp.where(sees[:, None, None], out, jnp.nan),
            "lse": jnp.where(sees, lse, jnp.nan),
        }
        operands |= {name: call[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "alibi_slopes")}
        options = {name: call[name] for name in ("softcap", "max_seqlen_q", "max_seqlen_k", "deterministic")}
        options |= {"softmax_scale": 0.125, "window_left": 20, "window_right": 0}
        return flash_attn_backward.OPERATOR(implementation, operands, **options)

    case.check(run(backward, **case.arguments()))


@kernels
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sequence_of_nan_does_not_reach_its_neighbours(run_case, deterministic):
    case = replace(SMALL, lse=True, deterministic=deterministic)
    arguments, (queries, keys) = case.arguments(), case.rows(1)
    for name, rows in (("q", queries), ("dout", queries), ("k", keys), ("v", keys)):
        arguments[name][rows] = np.nan
    arguments["dlse"][:, queries] = np.nan
    case.check(run_case(case, **arguments)[1], ignored=1)


# The queries of `SMALL` end at 40, 110 and 143 of 146, and its keys at 52, 182 and 215 of 220.
BAD_BOUNDS = [
    ({"cu_seqlens_q": np.int32([0, 40, 2, 143])}, slice(40, None), slice(52, None)),
    ({"cu_seqlens_q": np.int32([0, 40, 110, 147])}, slice(110, None), slice(182, None)),
    ({"cu_seqlens_q": np.int32([-(2**31), 40, 110, 143])}, slice(None), slice(None)),
    ({"cu_seqlens_k": np.int32([2, 52, 2**31 - 1, 215])}, slice(40, None), slice(52, None)),
    ({"cu_seqlens_k": np.int32([2, 52, 182, 221])}, slice(110, None), slice(182, None)),
    ({"cu_seqlens_k": np.int32([-5, 52, 182, 215])}, slice(None), slice(None)),
    ({"max_seqlen_q": 69}, slice(40, 110), slice(52, 182)),
    ({"max_seqlen_k": 129}, slice(40, 110), slice(52, 182)),
]


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize("deterministic", [False, True])
def test_bad_traced_bounds_give_nan(implementation, deterministic):
    if deterministic and implementation == "xla":
        pytest.skip("the definition has one way to sum")
    case = replace(SMALL, deterministic=deterministic)
    static = [name for name, value in case.arguments().items() if not isinstance(value, np.ndarray)]
    function = jax.jit(partial(gradients, implementation=implementation), static_argnames=static)
    for changes, nan_queries, nan_keys in BAD_BOUNDS:
        case.check(function(**case.arguments() | changes), nan_queries, nan_keys)


def test_layer(implementation):
    arguments = SMALL.arguments()
    stacked = {name: np.stack([np.full_like(arguments[name], np.nan), arguments[name]]) for name in "kv"}
    function = jax.jit(
        lambda layer: gradients(**arguments | stacked, layer=layer, implementation=implementation)
    )
    dq, dk, dv = jax.device_get(function(1))
    SMALL.check([dq, dk[1], dv[1]])
    assert not dk[0].any()
    assert not dv[0].any()
    for bad in (2, -1):
        assert np.isnan(function(bad)[0][:143]).all()


@kernels
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_deterministic_gradients_have_the_same_bits_each_time(implementation, limits, head_size):
    lengths = (500, 130) if implementation == "cpu" else (3000, 130, 900)
    case = GradientCase(lengths, lengths, head_size=limits.head_size(head_size), deterministic=True)
    arguments = case.arguments()
    arrays = {name: jnp.asarray(arguments.pop(name)) for name in ("q", "k", "v", "dout")}
    function = jax.jit(partial(gradients, **arguments, implementation=implementation))
    first = function(**arrays)
    for _ in range(5):
        for again, expected in zip(function(**arrays), first, strict=True):
            assert_same_bits(again, expected)


def compiled_loss(implementation, tokens, sequences, heads, kv_heads, head_size):
    def loss(q, k, v, bounds):
        options = {"causal": True, "implementation": implementation}
        return flash_attn_varlen_func(q, k, v, bounds, bounds, tokens, tokens, **options).sum(dtype="float32")

    q, k = (jax.ShapeDtypeStruct((tokens, count, head_size), "bfloat16") for count in (heads, kv_heads))
    bounds = jax.ShapeDtypeStruct((sequences + 1,), "int32")
    return jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(q, k, k, bounds).compile()


@kernels
def test_each_pass_is_one_call_of_a_kernel(implementation):
    backward = "cpu" if implementation == "cpu" else "cuda"
    assert custom_calls(compiled_loss(implementation, 64, 2, 2, 1, 64)) == {
        f"infiniops_{implementation}_flash_attn_varlen_func": 1,
        f"infiniops_{backward}_flash_attn_backward": 1,
    }


@pytest.mark.providers("cpu", "cuda")
def test_8192_packed_tokens_need_under_1_gb(implementation):
    assert compiled_loss(implementation, 8192, 32, 32, 8, 128).memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.providers("xla")
def test_the_definition_s_memory_is_linear_in_the_tokens(implementation):
    half, whole = (
        compiled_loss(implementation, tokens, sequences, 32, 8, 128).memory_analysis().temp_size_in_bytes
        for tokens, sequences in ((4096, 4), (8192, 32))
    )
    assert whole < 2.2 * half
    assert whole < 2e9


@pytest.mark.providers("cpu", "cuda")
def test_where_the_provider_declines_both_passes_fall_back_and_warn(implementation, monkeypatch):
    monkeypatch.setattr(providers, "_warned", set())
    if implementation == "cpu":  # It takes float32, which `cuda` does not.
        monkeypatch.setattr(providers.CPU, "declines", lambda _: "it takes no float32")
    case = replace(SMALL, dtype="float32", head_size=20, lse=True)
    with pytest.warns(FallbackWarning, match="float32") as caught:
        case.check(jax.jit(lambda: gradients(**case.arguments()))())
    assert {str(each.message).split()[1] for each in caught} == {
        "flash_attn_varlen_func",
        "flash_attn_backward",
    }
