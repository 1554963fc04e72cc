"""What the elementwise kernels compute inside a run, against NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import infiniops_jax as ops
from support import FLOATS, assert_rounded, assert_same_bits
from support.hlo import runs_of

pytestmark = pytest.mark.providers("cpu", "cuda")


def copied(x):
    return ops.copy(x, x)


def in_a_run(function, *arrays, programs=1):
    """Its results, computed between two rows of copies by so many programs of a single run."""

    def between_copies(*arrays):
        return jax.tree.map(copied, function(*map(copied, arrays)))

    lowered = jax.jit(ops.fuse(between_copies)).lower(*arrays)
    (run,) = runs_of(lowered)
    assert [step.operator for step in run].count("elementwise") == programs
    return jax.device_get(lowered.compile()(*arrays))


def wide(*arrays):
    return [np.asarray(array, np.float64) for array in arrays]


def assert_same_values(actual, expected):
    """The same bits, except that all NaNs are alike."""
    assert_same_bits(*(np.where(np.isnan(x), x.dtype.type(np.nan), x) for x in (actual, expected)))


FUNCTIONS = {
    "neg": (jnp.negative, np.negative),
    "abs": (jnp.abs, np.abs),
    "square": (jnp.square, np.square),
    "sqrt": (jnp.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "exp": (jnp.exp, np.exp),
    "sigmoid": (jax.nn.sigmoid, special.expit),
    "tanh": (jnp.tanh, np.tanh),
    "erf": (lax.erf, special.erf),
    "erfc": (lax.erfc, special.erfc),
    "fifth power": (lambda x: x**5, lambda x: x**5),
    "negative power": (lambda x: x**-2, lambda x: x**-2.0),
    "reciprocal": (lambda x: 3 / x, lambda x: 3 / x),
    "difference": (lambda x: 3 - jnp.abs(x), lambda x: 3 - abs(x)),
    "relu": (jax.nn.relu, lambda x: np.maximum(x, 0) + 0.0),
    "clamp": (lambda x: lax.clamp(x.dtype.type(-1), x, x.dtype.type(2)), lambda x: np.clip(x, -1, 2)),
    "soft cap": (lambda x: 30 * jnp.tanh(x / 30), lambda x: 30 * np.tanh(x / 30)),
}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_are_rounded_once_and_keep_special_values(implementation, dtype):
    sizes = np.concatenate([np.geomspace(1e-6, 1, 200), np.linspace(0, 5, 1000), np.linspace(5, 88.5, 200)])
    x = np.concatenate([SPECIAL, sizes, -sizes, [100, -100, 6e4, -6e4]]).astype(dtype)
    results = in_a_run(
        lambda x: {name: ours(x) for name, (ours, _) in FUNCTIONS.items()}, x, programs=len(FUNCTIONS)
    )
    for name, (_, reference) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            exact = reference(*wide(x))
            nearest = exact.astype(dtype)
        is_special = ~np.isfinite(nearest) | (exact == 0)
        assert_same_values(results[name][is_special], nearest[is_special])
        # erfc has exp(-x * x) in it, which magnifies the rounding of that square.
        terms = abs(exact) * (np.maximum(wide(x)[0].clip(0, 10) ** 2 / 16, 1) if name == "erfc" else 1)
        assert_rounded(results[name][~is_special], exact[~is_special], dtype, terms[~is_special])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "activation", [jax.nn.silu, jax.nn.gelu, lambda x: jax.nn.gelu(x, approximate=False), jax.nn.leaky_relu]
)
def test_a_gated_activation_is_one_program_and_as_exact_as_xlas(implementation, normal, dtype, activation):
    def gated(x):
        gate, up = jnp.split(x, 2, axis=1)
        return activation(gate) * up

    x = normal(dtype, 9, 400) * 2
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = np.asarray(gated(*wide(x)))
    ours, xlas = (abs(wide(y)[0] - exact).mean() for y in (in_a_run(gated, x), jax.jit(gated)(x)))
    # In float32 both are within about a unit in the last place, and either may be ahead.
    assert ours <= max(xlas * 1.01, np.finfo(np.float32).eps * abs(exact).mean())


BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum]
BINARY += [jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal]


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_operations_give_what_jax_does_for_special_values_in_either_order(implementation, dtype):
    def function(a, b):  # The negated operand is the one in the accumulator.
        return [f(-a, b) for f in BINARY] + [f(a, -b) for f in BINARY]

    a, b = np.array(list(itertools.product([*SPECIAL, 0.5], repeat=2))).T.astype(dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(function(jnp.asarray(a), jnp.asarray(b)))
    for pair in zip(in_a_run(function, a, b, programs=2 * len(BINARY)), expected, strict=True):
        assert_same_values(*pair)


def test_logic_and_casts_of_bools(implementation, rng):
    p, q = rng.random((2, 3, 50)) < 0.5
    x = rng.choice(SPECIAL, (3, 50)).astype("bfloat16")

    def function(p, q, x):
        return p & q, p | q, p ^ q, ~p, x.astype(bool), p.astype("float16"), jnp.where(p, q, x > 0)

    expected = (
        p & q,
        p | q,
        p ^ q,
        ~p,
        x != 0,
        p.astype("float16"),
        np.where(p, q, np.nan_to_num(wide(x)[0]) > 0),
    )
    jax.tree.map(assert_same_bits, in_a_run(function, p, q, x, programs=7), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cast_rounds_even_if_it_is_undone(implementation, normal, dtype):
    x = np.append(normal("float32", 300), np.float32([1e5, -3.4e38, 1e-7, np.nan]))
    with np.errstate(over="ignore"):
        expected = x.astype(dtype).astype(np.float32) * 2
    assert_same_values(in_a_run(lambda x: x.astype(dtype).astype("float32") * 2, x), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_comparison_sees_its_operands_rounded(implementation, normal, dtype):
    a, b = normal(dtype, 2, 300)
    assert in_a_run(lambda a, b, product: a * b == product, a, b, a * b).all()


# The edges of a packet, a tile and a block. The last two are large enough for a GPU thread to take
# several packets.
SHAPES = [
    (1, 1),
    (1, 2560),
    (3, 7),
    (5, 8),
    (2, 3, 44),
    (70, 520),
    (2, 1031),
    (0, 8),
    (601, 2056),
    (601, 2051),
]


@pytest.mark.parametrize("row_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "shape",
    [pytest.param(each, marks=[pytest.mark.smoke] * (each[0] in (5, 601))) for each in SHAPES],
    ids=str,
)
def test_rows_columns_and_scalars_broadcast(implementation, normal, rng, shape, row_dtype):
    def function(x, row, keep, mask, scale):
        total = x * row + scale
        masked = jnp.where(keep & mask, total, -2)
        return total.astype(x.dtype), masked, x > row

    x, row, scale = normal("bfloat16", *shape), normal(row_dtype, shape[-1]), normal("bfloat16")
    keep, mask = rng.random((*shape[:-1], 1)) < 0.7, rng.random(shape) < 0.7
    total, masked, larger = in_a_run(function, x, row, keep, mask, scale, programs=2)
    x, row, scale = wide(x, row, scale)
    exact, terms = x * row + scale, abs(x * row) + abs(scale)
    assert_rounded(total, exact, "bfloat16", terms)
    assert_rounded(masked, np.where(keep & mask, exact, -2), row_dtype, terms)
    np.testing.assert_array_equal(larger, x > row)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:3],
        pytest.param(lambda x: x[1:, ::2, 3:20], marks=pytest.mark.smoke),
        lambda x: x[:, :, 8:],
        lambda x: x[:, :, 5:6],
        lambda x: x[:, :, ::3],
        lambda x: x[2, 3, 4],
    ],
)
def test_operands_may_be_views(implementation, normal, dtype, view):
    x = normal(dtype, 4, 6, 24)
    y = normal(dtype, *view(x).shape)
    assert_same_bits(in_a_run(lambda x, y: view(x) - y, x, y), np.asarray(view(x) - y))


def test_broadcasts_along_any_axis(implementation, normal):
    def function(x, heads):
        across = lax.broadcast_in_dim(heads, (2, 3, 8), (1,))
        return x * across, jnp.repeat(x, 2, axis=1), jnp.broadcast_to(across, (4, 2, 3, 8)) + x

    x, heads = normal("float32", 2, 3, 8), normal("float32", 3)
    expected = x * heads[:, None], x.repeat(2, axis=1), np.stack([heads[:, None] + x] * 4)
    jax.tree.map(assert_same_bits, in_a_run(function, x, heads, programs=3), expected)


def long_chain(xs):
    total = xs[0]
    for _ in range(60):
        total = xs[1] - total
    return total


def many_live_values(xs):
    total = xs[0] + xs[1]
    parts = [total * factor for factor in range(2, 9)]
    return sum(parts[1:], parts[0])


def many_outputs(xs):
    return list(itertools.accumulate([xs[0]] * 8))[1:]


@pytest.mark.parametrize(
    ("function", "programs"), [(long_chain, 2), (sum, 2), (many_live_values, 2), (many_outputs, 2)]
)
def test_work_past_a_programs_limits_is_split(implementation, rng, function, programs):
    xs = list(rng.integers(-9, 9, (9, 2, 20)).astype(np.float32))
    actual = in_a_run(lambda *xs: function(xs), *xs, programs=programs)
    jax.tree.map(np.testing.assert_array_equal, actual, function(xs))
