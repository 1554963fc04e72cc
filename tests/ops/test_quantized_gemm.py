"""`gemm` on a `QuantizedWeight`. The kernels' own edges are in test_quantized_kernels.py."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from support import assert_same_bits
from support.hlo import makers_of
from support.quantized import assert_product, dequantize, random_parts

smoke = pytest.mark.smoke


def linear(a, parts, c=None, activations=None, **options):
    """Packs at trace time, so that one program does it all."""
    return ops.gemm(a, ops.QuantizedWeight.from_parts(*parts, activations), c, trans_b=True, **options)


@pytest.mark.parametrize(
    ("format", "dtype", "rows", "shape", "options"),
    [
        pytest.param("int4", "bfloat16", (1,), (40, 384), {"group_size": 128, "zeros": True}, marks=smoke),
        pytest.param("fp8", "float16", (3,), (40, 160), {}, marks=smoke),
        ("int4", "float16", (2, 3), (13, 200), {"group_size": 64, "dtype": "bfloat16"}),
        ("int4", "bfloat16", (), (1, 1), {"zeros": True, "dtype": "float16"}),
        ("int4", "float32", (70,), (24, 96), {"group_size": 32, "zeros": True}),
        ("fp8", "bfloat16", (70,), (136, 288), {"group_size": 128, "block_rows": 128}),
        ("fp8", "float32", (5,), (9, 33), {"block_rows": None}),
        ("int4", "float16", (0,), (8, 32), {}),
        ("int4", "float16", (2,), (0, 32), {}),
        ("fp8", "float16", (2,), (8, 0), {}),
    ],
    ids=str,
)
def test_it_matches_the_reference(run, implementation, rng, normal, format, dtype, rows, shape, options):
    if (implementation, dtype) == ("cuda", "float32"):
        pytest.skip("cuda declines float32")
    a, c = normal(dtype, *rows, shape[1]), normal(dtype, shape[0])
    parts = random_parts(rng, format, shape, **options)
    out = run(linear, a, parts, c, alpha=0.5, beta=-2.0)
    assert_product(out, a, dequantize(*parts), c, 0.5, -2.0, implementation=implementation)


@pytest.mark.parametrize("rows", [2, 70])
def test_fp8_activations_and_an_unrounded_result(run, implementation, rng, normal, rows):
    a, parts = normal("bfloat16", rows, 256), random_parts(rng, "fp8", (24, 256))
    out = run(
        linear, a, parts, np.full((rows, 1), np.nan, a.dtype), "fp8", beta=0, preferred_element_type="f4"
    )
    options = {"implementation": implementation, "dtype": "float32", "activations": "fp8"}
    assert_product(out, a, dequantize(*parts), **options)


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize("batch", [(), (2, 2)], ids=["one matrix", "a batch"])
def test_a_layer_is_picked_and_a_bad_one_gives_nan(implementation, rng, normal, batch):
    a, c = normal("float16", *batch, 3, 72), normal("float16", *batch[1:], 1, 10)
    parts = random_parts(rng, "int4", (3, *batch, 10, 72), group_size=32)
    function = jax.jit(partial(ops.gemm, trans_a=True, trans_b=True, implementation=implementation))
    call = partial(function, a.mT, ops.QuantizedWeight.from_parts(*parts), c)
    assert_product(call(layer=2), a, dequantize(*parts)[2], c, implementation=implementation)
    for layer in (-1, 3, 2**30, 2**31 - 1, -(2**31)):  # Times the batch, 2**30 wraps round to 0.
        assert np.isnan(call(layer=layer)).all()


def test_an_fp8_nan_spoils_its_column(run, rng, normal):
    parts = random_parts(rng, "fp8", (8, 64), block_rows=None)
    parts.values[5, 40] = np.nan
    assert np.isnan(run(linear, normal("float16", 2, 64), parts)).tolist() == [[i == 5 for i in range(8)]] * 2


def test_refs_and_eager_calls(implementation, rng, normal):
    a, weight = normal("float16", 2, 40), ops.QuantizedWeight.from_parts(*random_parts(rng, "int4", (5, 40)))
    call = partial(ops.gemm, trans_b=True, implementation=implementation)
    arguments = a, weight, normal("float16", 5)
    assert_same_bits(call(*jax.tree.map(jax.new_ref, arguments)), call(*arguments))


def abstract_weight(*shape):
    return jax.eval_shape(partial(ops.quantize, format="int4"), jax.ShapeDtypeStruct(shape, "float16"))


@pytest.mark.providers("cpu", "cuda")
def test_a_batch_of_weights_is_not_copied(implementation):
    weight, a = abstract_weight(2, 3, 40, 224), jax.ShapeDtypeStruct((3, 1, 224), "float16")
    compiled = jax.jit(partial(ops.gemm, trans_b=True, layer=1)).lower(a, weight).compile()
    assert not makers_of(compiled, [weight.values.shape[axis:] for axis in range(3)])


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "grad"])
def test_temporary_memory_does_not_grow_with_the_layers(implementation, transform):
    def loss(x, weights):
        for weight in weights:
            x = ops.gemm(x, weight, trans_b=True, implementation=implementation)
        return x.sum()

    x, weight = jax.ShapeDtypeStruct((1, 1024), "float16"), abstract_weight(1024, 1024)
    few, many = (
        jax.jit(transform(loss)).lower(x, [weight] * layers).compile().memory_analysis().temp_size_in_bytes
        for layers in (2, 4)
    )
    assert many - few < weight.nbytes / 2


@pytest.mark.providers("cuda")
def test_cuda_leaves_float32_to_xla_with_a_warning(implementation, rng, normal, monkeypatch):
    monkeypatch.setattr(providers, "_warned", set())
    a, parts = normal("float32", 3, 64), random_parts(rng, "int4", (8, 64))
    with pytest.warns(ops.FallbackWarning, match="quantized_gemm .* got float32"):
        out = linear(a, parts)
    assert_product(out, a, dequantize(*parts), implementation="xla")


@pytest.mark.parametrize(
    ("changes", "leaves", "text"),
    [
        ({"trans_b": False}, {}, "`trans_b` must be True, got False"),
        ({"a": np.ones((1, 256), "f2")}, {}, r"`b` must be \[N, 256\], got \[5, 250\]"),
        ({"c": np.ones(8, "f2")}, {}, r"`c` must broadcast to \[1, 5\], got \[8\]"),
        ({"layer": 0}, {}, r"`b` must be \[layers, N, 250\], got \[5, 250\]"),
        ({}, {"values": None}, "its leaves must be arrays, got NoneType"),
        ({}, {"values": np.ones((1, 8, 32), "f2")}, "packed values must be uint32, got float16"),
        ({}, {"scales": np.ones((2, 2, 8), "f2")}, r"same rows .* got \[1, 8, 32\] and \[2, 2, 8\]"),
        ({}, {"scales": np.ones((1, 3, 8), "f2")}, r"whole groups, got \[1, 8, 32\] and \[1, 3, 8\]"),
    ],
)
def test_bad_arguments_are_refused(changes, leaves, text):
    weight = dataclasses.replace(ops.quantize(np.ones((5, 250), "f2"), "int4"), **leaves)
    with pytest.raises(ValueError, match=f"^gemm: .*{text}"):
        ops.gemm(**{"a": np.ones((1, 250), "f2"), "b": weight, "trans_b": True} | changes)
