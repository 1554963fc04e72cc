import itertools
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from support import FLOAT32_NOISE, FLOATS, assert_same_bits
from support.references import first_largest
from support.sampling import assert_frequencies, log_softmax, probabilities

native = pytest.mark.providers("cpu", "cuda")

# Most tests keep to these two shapes, so that each compiles once. Neither row is aligned or whole chunks.
MANY, SMALL = 2000, 601
FEW, LARGE = 32, 20_011


@cache
def jitted(implementation):
    return jax.jit(partial(ops.sample, implementation=implementation))


def draw_on(implementation, logits, keys, temperature=1.0, top_k=0, top_p=1.0):
    """One row for each key, with traced options."""
    rows = partial(np.full, len(keys))
    options = {"temperature": rows(temperature, "f4"), "top_k": rows(top_k, "i4"), "top_p": rows(top_p, "f4")}
    logits = np.tile(logits, (len(keys), 1)) if logits.ndim == 1 else logits
    return jax.device_get(jitted(implementation)(logits, keys, **options))


@pytest.fixture
def draw(implementation):
    return partial(draw_on, implementation)


@pytest.fixture
def keys(rng):
    return lambda count: rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def mixed_options(count):
    """Temperatures, top-ks and top-ps, in turn."""
    each = [(0.7, 50, 0.9), (1, 0, 0.9), (0, 0, 1), (1.3, 0, 1), (2, 3000, 1), (1, 0, 0.01), (0.5, 7, 1)]
    return [np.resize(values, count) for values in zip(*each, strict=True)]


def assert_allowed(results, logits, *options):
    """Each token is one that its row's options keep, and has its raw log-probability."""
    tokens, logprobs = results
    assert (tokens.dtype, logprobs.dtype) == (np.int32, np.float32)
    for token, row, *own in zip(tokens, logits, *options, strict=True):
        assert probabilities(row, *own)[token] > 0, own
    exact = log_softmax(logits)[np.arange(len(tokens)), tokens]
    np.testing.assert_allclose(logprobs, exact, rtol=FLOAT32_NOISE, atol=FLOAT32_NOISE)


@pytest.mark.parametrize(
    "options", [(1, 0, 1), (0.6, 3, 1), (1.5, 40, 0.7), (1, 0, 0.9), (3, SMALL, 0.05)], ids=str
)
def test_frequencies_match_the_reference(draw, keys, normal, options):
    logits = 2 * normal("float32", SMALL)
    logits[::7] = -np.inf
    assert_frequencies(draw(logits, keys(MANY), *options)[0], probabilities(logits, *options))


@pytest.mark.parametrize(
    ("options", "count"), [((1, 5, 1), 5), ((1, 0, 0.5), 4), ((1, 0, 0.51), 5), ((1, 6, 0.5), 3)], ids=str
)
def test_ties_go_to_the_lowest_index(draw, keys, options, count):
    tied, logits = [0, 9, 255, 256, 257, 511, 512, 600], np.full(SMALL, -np.inf, "float32")
    logits[tied] = [-0.0, 0.0] * 4
    assert np.unique(draw(logits, keys(MANY), *options)[0]).tolist() == tied[:count]


@pytest.mark.parametrize("k", [2, 50, 79, 80, 5000, LARGE - 1])
@pytest.mark.parametrize("decimals", [1, 9], ids=["tied", "untied"])
def test_top_k_keeps_exactly_k(draw, keys, normal, k, decimals):
    """With equal weights, a top-p just above 1 / k keeps two of k tokens, and one just below keeps one."""
    logits = normal("float32", LARGE).round(decimals)
    tokens, _ = draw(logits, keys(FEW), np.inf, k, np.repeat([1 / (k - 0.5), 1 / (k + 0.5)], FEW // 2))
    best, second = np.argsort(-logits, kind="stable")[:2]
    assert list(map(set, np.split(tokens, 2))) == [{best, second}, {best}]


@pytest.mark.parametrize("spread", [1, 5], ids=["flat", "peaked"])
def test_each_row_has_its_own_options(draw, keys, normal, spread):
    logits, options = spread * normal("float32", FEW, LARGE), mixed_options(FEW)
    assert_allowed(draw(logits, keys(FEW), *options), logits, *options)


@pytest.mark.smoke
@native
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vocabulary", [1, 256, 14_001])
def test_dtypes_and_sizes(draw, keys, normal, dtype, vocabulary):
    logits, options = normal(dtype, 7, vocabulary), mixed_options(7)
    assert_allowed(draw(logits, keys(7), *options), logits, *options)


@native
@pytest.mark.parametrize("vocabulary", [128_256, 300_001])
def test_large_vocabularies(draw, keys, normal, vocabulary):
    logits, options = normal("float32", 7, vocabulary), mixed_options(7)
    logits[:, -50:] += 6
    assert_allowed(draw(logits, keys(7), *options), logits, *options)


@native
def test_a_long_tail_gets_its_probability(draw, keys):
    """Each of its tokens is a millionth as likely as the head."""
    logits = np.zeros(150_000, "bfloat16")
    logits[70_000] = 14
    batch = jnp.broadcast_to(logits, (50, len(logits)))
    assert_frequencies([draw(batch, keys(50))[0] for _ in range(40)], probabilities(logits))


def test_greedy_options_give_argmax(draw, keys, normal):
    logits = normal("float32", MANY, SMALL).round()
    greedy = [(0, 0, 1), (0, 9, 0.5), (1e-30, 1, 1), (1, 1, 0.5), (np.inf, 1, 1), (9, 0, 1e-30)]
    options = [np.resize(values, MANY) for values in zip(*greedy, strict=True)]
    np.testing.assert_array_equal(draw(logits, keys(MANY), *options)[0], first_largest(logits, -1))


@pytest.mark.parametrize(("temperature", "expected"), [(2e-38, [300]), (np.inf, [7, 300, 600])])
def test_extreme_temperatures_never_draw_minus_infinity(draw, keys, temperature, expected):
    logits = np.full(SMALL, -np.inf, "float32")
    logits[[7, 300, 600]] = -1e30, 50, 49
    tokens, _ = draw(logits, keys(MANY), temperature, np.resize([0, 5], MANY))
    assert np.unique(tokens).tolist() == expected


@pytest.mark.arbitrary_indices
def test_wild_rows_and_options_give_argmax_and_nan(draw, keys, rng, normal):
    wild = [np.nan, np.inf, -np.inf, 3e38, -3e38, 0, 1e-45]
    combinations = itertools.product(
        [*wild, 1, -1],
        [-(2**31), -1, 0, 2, 500, SMALL, 2**31 - 1],
        [np.nan, np.inf, -1, 0, 1e-37, 0.5, 1, 1.5],
    )
    temperature, top_k, top_p = np.resize(list(combinations), (MANY, 3)).T
    logits = normal("float32", MANY, SMALL)
    for row in logits[: MANY // 2]:
        row[rng.random(SMALL) < rng.choice([0.01, 0.9, 1])] = rng.choice(wild)
    tokens, logprobs = draw(logits, keys(MANY), temperature, top_k, top_p)
    is_good = np.isfinite(logits.max(-1)) & (temperature >= 0) & (top_k >= 0) & (top_p > 0) & (top_p <= 1)
    np.testing.assert_array_equal(np.isnan(logprobs), ~is_good)
    np.testing.assert_array_equal(tokens[~is_good], first_largest(logits, -1)[~is_good])
    assert ((tokens >= 0) & (tokens < SMALL)).all()
    assert np.isfinite(logits[is_good, tokens[is_good]]).all()


def test_a_row_has_the_same_bits_alone(draw, keys, normal):
    operands = normal("float32", FEW, LARGE), keys(FEW), *mixed_options(FEW)
    alone = [draw(*(operand[row : row + 1] for operand in operands)) for row in range(FEW)]
    for together, apart in zip(draw(*operands), zip(*alone, strict=True), strict=True):
        assert_same_bits(np.concatenate(apart), together)


@native
def test_a_key_gives_the_same_token_as_on_xla(draw, keys, normal):
    operands = 2 * normal("float32", FEW, LARGE), keys(FEW), *mixed_options(FEW)
    np.testing.assert_array_equal(draw(*operands)[0], draw_on("xla", *operands)[0])


@native
def test_a_tiny_change_in_the_logits_rarely_changes_the_token(draw, keys, normal):
    logits, others = normal("float32", MANY, SMALL), (keys(MANY), *mixed_options(MANY))
    nudged = logits + 1e-4 * normal("float32", MANY, SMALL)
    assert np.mean(draw(logits, *others)[0] != draw(nudged, *others)[0]) < 0.005


@native
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_rows_draw_independently_from_one_key_or_from_neighbouring_keys(implementation, impl):
    logits, sample = np.zeros((2, 1000, 4), "float32"), jitted(implementation)
    seeded = jax.vmap(jax.vmap(partial(jax.random.key, impl=impl)))(np.arange(2000).reshape(2, -1))
    for key in (seeded[0, 0], seeded):
        tokens = np.asarray(sample(logits, key)[0])
        for first, second in (tokens, tokens.reshape(-1, 2).T):
            assert_frequencies(4 * first + second, np.full(16, 1 / 16))
        np.testing.assert_array_equal(sample(logits, jax.random.key_data(key))[0], tokens)
    assert sample(logits[1, :9], seeded[1, :9])[0].tolist() == tokens[1, :9].tolist()


@native
def test_one_key_is_split_and_python_options_are_operands(implementation, draw, normal):
    logits, key = normal("float32", MANY, SMALL), jax.random.PRNGKey(3)
    tokens, _ = ops.sample(logits, key, temperature=2, top_k=9, top_p=0.8, implementation=implementation)
    np.testing.assert_array_equal(tokens, draw(logits, jax.random.split(key, MANY), 2, 9, 0.8)[0])


@native
def test_python_options_beyond_float32_stay_good(implementation):
    options = {"temperature": 1e300, "top_p": 1e-300, "top_k": 2**40, "implementation": implementation}
    token, logprob = ops.sample(np.float32([-np.inf, 2]), jax.random.key(0), **options)
    assert (token, logprob) == (1, 0)


def test_an_empty_batch(run):
    results = run(ops.sample, np.zeros((3, 0, 5), "float16"), jax.random.key(0), top_k=np.zeros((3, 0), "i4"))
    assert [(x.shape, x.dtype) for x in results] == [((3, 0), np.int32), ((3, 0), np.float32)]


def test_nothing_is_sorted(implementation, keys, normal):
    def sorts(function, *args, **options):
        return re.findall(r"hlo\.(?:sort|top_k)", function.lower(*args, **options).as_text())

    logits = normal("float32", 2, SMALL)
    assert sorts(jax.jit(jnp.sort), logits)
    assert sorts(jax.jit(partial(jax.lax.top_k, k=5)), logits)
    assert not sorts(jitted(implementation), logits, keys(2), top_k=5, top_p=0.5)
