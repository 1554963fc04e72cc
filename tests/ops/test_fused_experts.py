import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from support import assert_same_bits
from support.experts import assert_mixed, expert_weights, routings
from support.quantized import dequantize, random_parts

smoke = pytest.mark.smoke

FORMATS = {
    "int4/32z": {"format": "int4", "group_size": 32, "zeros": True, "dtype": "float16"},
    "int4/64": {"format": "int4", "group_size": 64, "dtype": "bfloat16"},
    "int4/128": {"format": "int4", "group_size": 128, "dtype": "float32"},
    "int4/128z": {"format": "int4", "group_size": 128, "zeros": True, "dtype": "bfloat16"},
    "int4/rowz": {"format": "int4", "zeros": True, "dtype": "float32"},
    "fp8/row": {"format": "fp8", "dtype": "float32"},
    "fp8/block": {"format": "fp8", "group_size": 128, "block_rows": 128, "dtype": "bfloat16"},
}


class Case(NamedTuple):
    dtype: str
    tokens: int
    experts: int
    topk: int
    hidden: int
    width: int
    formats: str = "dense dense"  # Of w1 and w2.
    activation: str = "silu"
    result: str | None = None

    def __str__(self):
        return " ".join(str(each) for each in self if each)


def draw_weights(rng, case, *layers):
    """`w1` and `w2` with NumPy leaves, and their values."""
    given, exact = [], []
    dense = expert_weights(rng, case.dtype, case.experts, case.hidden, case.width, *layers)
    for weight, name in zip(dense, case.formats.split(), strict=True):
        values = weight
        if name != "dense":
            parts = random_parts(rng, shape=weight.shape, **FORMATS[name])
            parts = parts._replace(scales=(parts.scales / weight.shape[-1] ** 0.5).astype(parts.scales.dtype))
            weight, values = jax.device_get(ops.QuantizedWeight.from_parts(*parts)), dequantize(*parts)
        given.append(weight)
        exact.append(values)
    return given, exact


def with_nan_at(weight, index):
    if isinstance(weight, ops.QuantizedWeight):
        return dataclasses.replace(weight, scales=with_nan_at(weight.scales, index))
    weight = weight.copy()
    weight[index] = np.nan
    return weight


def checker_of(case, implementation):
    rounds = [implementation == "cuda" and name != "dense" for name in case.formats.split()]
    return partial(assert_mixed, activation=case.activation, dtype=case.result, rounds_weights=rounds)


def operator_of(case, implementation):
    options = {"activation": case.activation, "preferred_element_type": case.result}
    return jax.jit(partial(ops.fused_experts, **options, implementation=implementation))


@pytest.fixture
def check_every_routing(implementation, rng, normal):
    """NaN fills all that must not be read, and one token, which it must not spread from."""

    def check(case):
        call, (given, exact) = operator_of(case, implementation), draw_weights(rng, case)
        for name, ids in routings(rng, case.tokens, case.experts, case.topk).items():
            print(name)
            x = normal(case.dtype, case.tokens, case.hidden)
            if name == "some slots unused":
                x[1:2, -1] = np.nan
            weights = with_nan_at(normal("float32", *ids.shape), ids == -1)
            w1, w2 = (with_nan_at(each, ~np.isin(np.arange(case.experts), ids)) for each in given)
            checker_of(case, implementation)(call(x, w1, w2, weights, ids), x, *exact, weights, ids)

    return check


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("bfloat16", 1, 60, 8, 200, 72), marks=smoke),
        pytest.param(Case("float16", 200, 8, 2, 72, 200, result="float32"), marks=smoke),
        pytest.param(Case("float16", 3, 8, 2, 160, 96, "int4/32z fp8/row"), marks=smoke),
        pytest.param(Case("bfloat16", 200, 8, 2, 96, 160, "fp8/block int4/64"), marks=smoke),
        Case("float16", 0, 8, 2, 64, 64),
    ],
    ids=str,
)
def test_it_matches_the_reference(check_every_routing, case):
    check_every_routing(case)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    "case",
    [
        Case("float16", 1, 1, 1, 8, 8),
        Case("float16", 1, 8, 2, 1056, 328, result="float32"),
        Case("bfloat16", 1, 60, 12, 72, 64),
        Case("float16", 3, 4096, 8, 8, 8),
        Case("bfloat16", 3, 300, 8, 64, 72, activation="gelu"),
        pytest.param(Case("bfloat16", 16, 128, 8, 72, 64), marks=smoke),
        Case("float16", 16, 8, 1, 328, 1056),
        Case("float16", 33, 60, 2, 256, 64, activation="gelu_tanh"),
        Case("float16", 64, 128, 8, 64, 72),
        Case("bfloat16", 65, 1, 1, 328, 200),
        Case("float16", 65, 300, 2, 72, 64),
        Case("float16", 200, 3, 2, 1056, 256),
        Case("bfloat16", 700, 2, 1, 256, 328),
        pytest.param(Case("float16", 300, 128, 8, 24, 8), marks=smoke),
        Case("float16", 1025, 32, 8, 24, 40),
        pytest.param(Case("float16", 1, 8, 2, 96, 160, "fp8/row int4/32z"), marks=smoke),
        Case("bfloat16", 1, 8, 8, 384, 256, "int4/128z int4/128z"),
        Case("float16", 1, 3, 2, 1056, 384, "fp8/block fp8/block"),
        Case("bfloat16", 3, 8, 2, 160, 96, "fp8/row int4/rowz", "gelu", "float32"),
        Case("float16", 16, 60, 8, 96, 96, "int4/64 dense"),
        Case("bfloat16", 33, 8, 2, 160, 96, "dense fp8/row"),
        Case("float16", 64, 8, 8, 384, 160, "int4/128 int4/32z"),
        Case("float16", 65, 8, 2, 160, 96, "int4/rowz fp8/row", "gelu_tanh"),
        Case("bfloat16", 200, 8, 2, 384, 256, "int4/128z int4/128z"),
        Case("float16", 700, 8, 2, 160, 96, "fp8/row dense", result="float32"),
        Case("float16", 480, 8, 2, 160, 32, "int4/128z fp8/row"),
        Case("bfloat16", 700, 16, 4, 96, 32, "int4/32z int4/rowz"),
    ],
    ids=str,
)
def test_the_edges_of_the_kernels_tiles(check_every_routing, case):
    check_every_routing(case)


@pytest.mark.providers("cpu", "xla")
def test_float32_and_any_size(check_every_routing):
    check_every_routing(Case("float32", 70, 20, 3, 37, 13, activation="gelu"))


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_layer_is_picked_and_a_bad_one_gives_nan(implementation, rng, normal, tokens):
    case = Case("bfloat16", tokens, 8, 2, 64, 96, "dense int4/32z")
    given, exact = draw_weights(rng, case, 3)
    x, ids = normal(case.dtype, case.tokens, case.hidden), routings(rng, *case[1:4])["uniform"]
    weights, ids[1::7] = normal("float32", *ids.shape), -1
    call = partial(operator_of(case, implementation), x, *given, weights, ids)
    for layer in (0, 2):
        checker_of(case, implementation)(call(layer=layer), x, *(each[layer] for each in exact), weights, ids)
    for layer in (-1, 3, 2**29, 2**31 - 1, -(2**31)):  # Times the experts, 2**29 wraps round to 0.
        assert np.isnan(call(layer=layer)).all()


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_the_gelus_differ_in_the_tail(run, tokens, activation):
    """Random weights would hide that in 16 bits. These pass each gate to an output of its own."""
    x = np.tile(np.r_[np.linspace(-3.5, -2.5, 32), np.ones(32)].astype("float16"), (tokens, 1))
    identity, weights = np.eye(64, dtype="float16")[None], np.ones((tokens, 1), "float32")
    arguments = x, identity, identity[..., :32], weights, np.zeros((tokens, 1), np.int32), activation
    assert_mixed(run(ops.fused_experts, *arguments), *arguments)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("tokens", [16, 200])
def test_the_order_of_a_token_s_sum_does_not_depend_on_the_others(implementation, rng, normal, tokens):
    """Each row of a weight picks one value, so the only sum that rounds is the one over the slots."""
    case = Case("bfloat16", tokens, 8, 4, 200, 72, result="float32")
    x, weights = normal(case.dtype, tokens, case.hidden), normal("float32", tokens, case.topk)
    w1, w2 = (np.eye(w.shape[-1], dtype=x.dtype)[w.argmax(-1)] for w in draw_weights(rng, case)[0])
    call = partial(operator_of(case, implementation), x, w1, w2, weights)
    first, *others = routings(rng, *case[1:4]).values()
    for ids in others:
        ids[-1] = first[-1]
        assert_same_bits(np.asarray(call(ids))[-1], np.asarray(call(first))[-1])


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("leading", [(), (2, 3)], ids=str)
def test_any_leading_axes_16_bit_weights_and_int64_ids(run, rng, normal, leading):
    x, (w1, w2) = normal("float16", *leading, 64), expert_weights(rng, "float16", 4, 64, 8)
    weights, ids = normal("bfloat16", *leading, 2), rng.integers(4, size=(*leading, 2))
    out = run(ops.fused_experts, x, w1, w2, weights, ids)
    assert out.shape == x.shape
    assert_mixed(out.reshape(-1, 64), x.reshape(-1, 64), w1, w2, weights.reshape(-1, 2), ids.reshape(-1, 2))


def test_with_no_slots_every_row_is_zeros(run, rng, normal):
    slots = np.ones((3, 0), "float32"), np.ones((3, 0), np.int32)
    out = run(ops.fused_experts, normal("float16", 3, 8), *expert_weights(rng, "float16", 2, 8, 8), *slots)
    np.testing.assert_array_equal(out, np.zeros((3, 8), "float16"), strict=True)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    ("case", "decliners"),
    [
        (Case("float16", 5, 4, 2, 70, 13, "int4/32z fp8/row"), ("cpu", "cuda")),
        (Case("float32", 200, 8, 2, 64, 72), ("cuda",)),
        (Case("float16", 5, 4, 2, 60, 72), ("cuda",)),
    ],
    ids=str,
)
def test_the_rest_is_left_to_xla_with_a_warning(implementation, rng, normal, monkeypatch, case, decliners):
    if implementation not in decliners:
        pytest.skip(f"{implementation} has a kernel for it")
    monkeypatch.setattr(providers, "_warned", set())
    x, (given, exact) = normal(case.dtype, case.tokens, case.hidden), draw_weights(rng, case)
    slots = normal("float32", case.tokens, case.topk), routings(rng, *case[1:4])["uniform"]
    with pytest.warns(ops.FallbackWarning, match="fused_experts"):
        out = ops.fused_experts(x, *given, *slots)
    assert_mixed(out, x, *exact, *slots)
