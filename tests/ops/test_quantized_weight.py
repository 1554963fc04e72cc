"""`QuantizedWeight` and `quantize`, which are plain JAX and have no provider."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import infiniops_jax as ops
from support import assert_same_bits
from support.quantized import E4M3, dequantize, random_parts

from_parts = ops.QuantizedWeight.from_parts


def assert_same_parts(actual, expected):
    assert (actual[2] is None) == (expected[2] is None)
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(tuple(expected)), strict=True):
        assert_same_bits(found, wanted)


def exact(weight):
    return dequantize(*jax.device_get(weight.parts()))


@pytest.mark.parametrize(
    ("format", "shape", "options"),
    [
        ("int4", (16, 256), {"group_size": 128, "dtype": "bfloat16"}),
        ("int4", (2, 13, 200), {"group_size": 64, "zeros": True, "dtype": "float16"}),
        ("int4", (130, 33), {"group_size": 32, "zeros": True, "block_rows": 128}),
        ("int4", (1, 1), {}),
        ("int4", (0, 64), {"group_size": 32}),
        ("fp8", (3, 8, 96), {"dtype": "bfloat16"}),
        ("fp8", (21, 70), {"block_rows": None}),
        ("fp8", (260, 300), {"group_size": 128, "block_rows": 128}),
        ("fp8", (5, 0), {}),
    ],
    ids=str,
)
def test_parts_come_back_as_they_went_in(rng, format, shape, options):
    parts = random_parts(rng, format, shape, **options)
    weight = from_parts(*parts)
    assert (weight.shape, weight.ndim) == (shape, len(shape))
    assert_same_parts(weight.parts(), parts)
    assert_same_bits(weight.dequantize("float32"), dequantize(*parts).astype(np.float32))


def test_the_stored_form_keeps_its_meaning():
    """Users have files of these. Do not change this test to suit a change in the code."""
    values = np.uint8([[0] * 32 + [15], [9] * 32 + [4]])
    scales, zeros = np.float16([[0.5, 2], [-1, 0.25]]), np.uint8([[1, 3], [0, 15]])
    assert from_parts(values, scales).dequantize()[:, 31:].tolist() == [[-4, 14], [-1, -1]]
    assert from_parts(values, scales, zeros).dequantize()[:, 31:].tolist() == [[-0.5, 24], [-9, -2.75]]
    fp8 = np.uint8([[0x38, 0xC4, 0x7E, 0x01]]).view(E4M3)
    assert from_parts(fp8, np.float32([[2]])).dequantize().tolist() == [[2, -6, 896, 2**-8]]

    stored = ops.quantize(np.float16([[-4, 0, 1, 3.5], [4, 0, 1, -2]]), "int4").parts()
    assert_same_parts(stored, (np.uint8([[0, 8, 10, 15], [0, 8, 6, 12]]), np.float16([[0.5], [-0.5]]), None))
    stored = ops.quantize(np.float16([[896, -2, 0]]), "fp8").parts()
    assert_same_parts(stored, (np.uint8([[0x7E, 0xB8, 0]]).view(E4M3), np.float32([[2]]), None))


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_the_padding_holds_zeros(rng, format):
    parts = random_parts(rng, format, (3, 40), group_size=32, zeros=True)
    weight = from_parts(*parts)
    padded = ops.QuantizedWeight(weight.values, weight.scales).dequantize()
    np.testing.assert_array_equal(padded, np.pad(dequantize(*parts), [(0, 5), (0, 24)]).astype(np.float32))


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_an_fp8_nan_spoils_its_group_of_its_row(rng, byte):
    parts = random_parts(rng, "fp8", (9, 160), group_size=64, block_rows=None)
    parts.values.view(np.uint8)[[0, 5, 8], [3, 127, 150]] = byte
    expected = dequantize(*parts)
    expected[0, :64] = expected[5, 64:128] = expected[8, 128:] = np.nan
    np.testing.assert_array_equal(exact(from_parts(*parts)), expected)


@pytest.mark.parametrize(
    ("dtype", "columns", "group_size"),
    [("bfloat16", 256, 128), ("float16", 200, 64), ("float32", 300, -1)],
)
def test_int4_is_within_half_a_step(normal, dtype, columns, group_size):
    weight = normal(dtype, 2, 40, columns)
    weight[0, 0], weight[0, 1], weight[0, 2] = 0, abs(weight[0, 1]), np.sign(weight[0, 2])
    quantized = jax.jit(lambda w: ops.quantize(w, "int4", group_size=group_size))(weight)
    values, scales, zeros = jax.device_get(quantized.parts())
    groups = -(-columns // group_size) if group_size > 0 else 1
    assert (scales.dtype, scales.shape, zeros) == (weight.dtype, (2, 40, groups), None)
    steps = abs(dequantize(np.full_like(values, 9), scales))
    assert (abs(dequantize(values, scales) - weight.astype(np.float64)) <= steps * (0.5 + 1e-6)).all()
    assert (values.min(), values.max()) == (0, 15)


def test_int4_gains_from_its_sixteenth_value(normal):
    weight = normal("float32", 256, 128)
    step = abs(weight).max(-1, keepdims=True) / 7
    with_fifteen = np.std(np.round(weight / step) * step - weight)
    assert np.std(exact(ops.quantize(weight, "int4")) - weight) < 0.92 * with_fifteen


def test_fp8_takes_each_channel_to_448(normal):
    weight = normal("bfloat16", 2, 11, 70)
    weight[0, 0] = 0
    quantized = ops.quantize(weight, "fp8", activations="fp8")
    values, scales, _ = jax.device_get(quantized.parts())
    assert (quantized.activations, scales.dtype, values.dtype) == ("fp8", np.float32, E4M3)
    wide = weight.astype(np.float64)
    np.testing.assert_allclose(scales, abs(wide).max(-1, keepdims=True) / 448, rtol=2**-22)
    # Half a unit in the last of 4 bits, or half of the least subnormal.
    assert (abs(dequantize(values, scales) - wide) <= np.maximum(abs(wide) / 16, scales * 2.0**-10)).all()


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_a_weight_that_is_no_number_is_not_hidden(format):
    weight = np.ones((3, 32), np.float32)
    weight[:2, 7] = np.nan, np.inf
    assert jnp.isfinite(ops.quantize(weight, format).dequantize()[:, 7]).tolist() == [False, False, True]


def test_it_is_a_pytree_that_can_be_stacked_and_indexed(rng):
    parts = random_parts(rng, "fp8", (2, 130, 40), block_rows=128)
    layers = [from_parts(parts.values[i], parts.scales[i], activations="fp8") for i in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    assert (
        repr(stacked)
        == "QuantizedWeight(fp8[2, 130, 40], group_size=None, scales=float32, activations='fp8')"
    )
    assert_same_parts(jax.jit(ops.QuantizedWeight.parts)(stacked), parts)
    assert_same_parts(jax.tree.map(lambda leaf: leaf[1], stacked).parts(), layers[1].parts())
    assert_same_parts(jax.vmap(from_parts)(*parts).parts(), parts)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(stacked)]
    assert paths == [".values", ".scales"]
    assert "model" in repr(jax.tree.map(lambda _: P("model"), stacked))


def test_joined_weights_keep_their_own_tensor_scales(rng):
    halves = [random_parts(rng, "fp8", (8, 32), block_rows=None) for _ in range(2)]
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(from_parts(*half) for half in halves))
    np.testing.assert_array_equal(exact(joined), np.concatenate([dequantize(*half) for half in halves]))


WEIGHT = jax.ShapeDtypeStruct((1024, 2016), "bfloat16")


def test_nbytes_needs_no_arrays():
    weight = jax.eval_shape(lambda w: ops.quantize(w, "int4"), WEIGHT)
    assert (weight.shape, weight.nbytes) == (WEIGHT.shape, 1024 * (2016 // 2 + 16 * 2))


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_packing_makes_no_wide_copy(format):
    quantize = jax.jit(lambda w: ops.quantize(w, format)).trace(WEIGHT)
    pack = jax.jit(from_parts).trace(*jax.eval_shape(ops.QuantizedWeight.parts, quantize.out_info))
    for traced in (quantize, pack):
        assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 2 * WEIGHT.size


VALUES, SCALES = np.zeros((256, 256), np.uint8), np.ones((256, 2), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"values": VALUES.view(np.int8)}, TypeError, "`values` must be uint8 or float8_e4m3fn, got int8"),
        ({"values": VALUES[0]}, ValueError, r"`values` must be \[..., out, in\], got \[256\]"),
        ({"values": VALUES + 16}, ValueError, "`values` must be from 0 to 15, got 16"),
        ({"scales": VALUES}, TypeError, "`scales` must be float32 or float16 or bfloat16, got uint8"),
        ({"scales": SCALES[0]}, ValueError, r"`scales` must be \[row blocks, column blocks\], got \[2\]"),
        ({"scales": SCALES[:4]}, ValueError, r"1 or 2 or 256 row blocks .* got \[4, 2\]"),
        ({"scales": np.ones((1, 16), "f4")}, ValueError, r"1 or 2 or 4 or 8 column blocks, got \[1, 16\]"),
        ({"zeros": SCALES}, TypeError, "`zeros` must be uint8, got float32"),
        ({"zeros": VALUES}, ValueError, r"`zeros` must be \[256, 2\], got \[256, 256\]"),
        ({"zeros": VALUES[:, :2] + 99}, ValueError, "`zeros` must be from 0 to 15, got 99"),
        ({"values": VALUES.view(E4M3), "zeros": VALUES[:, :2]}, ValueError, "`zeros` must be None for fp8"),
        ({"activations": "fp8"}, ValueError, "`activations` must be None for int4, got 'fp8'"),
    ],
)
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_bad_parts_are_refused(place, changes, error, text):
    arguments = {"values": VALUES, "scales": SCALES} | changes
    with pytest.raises(error, match=f"^QuantizedWeight.from_parts: .*{text}"):
        from_parts(**{name: x if isinstance(x, str) else place(x) for name, x in arguments.items()})


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"weight": VALUES}, TypeError, "`weight` must be float32 or float16 or bfloat16, got uint8"),
        ({"weight": SCALES[0]}, ValueError, r"`weight` must be \[..., out, in\], got \[2\]"),
        ({"format": "int8"}, ValueError, '`format` must be "int4" or "fp8", got \'int8\''),
        ({"group_size": 16}, ValueError, "`group_size` must be 32, 64, 128, .* got 16"),
        ({"format": "fp8", "group_size": 32}, ValueError, "fp8 .* takes no `group_size`, got 32"),
        ({"format": "fp8", "activations": "int8"}, ValueError, '`activations` must be None or "fp8"'),
    ],
)
def test_bad_arguments_of_quantize_are_refused(changes, error, text):
    with pytest.raises(error, match=f"^quantize: {text}"):
        ops.quantize(**{"weight": SCALES, "format": "int4"} | changes)
