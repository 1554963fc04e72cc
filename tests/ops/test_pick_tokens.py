"""The engine's sampler against each option's definition in NumPy, in float64."""

from functools import cache, partial

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax.ops.pick_tokens import BIAS, OPTIONS, as_words, pick_tokens
from support import assert_same_bits
from support.sampling import assert_frequencies, log_softmax, probabilities

OFF = {"top_p": 1, "mask_row": -1, "counts_row": -1, "repetition_penalty": 1}
PENALTIES = {"repetition_penalty": 1.6, "presence_penalty": 0.7, "frequency_penalty": -0.3}
BIASED = {"bias_count": 60}
MIXED = [
    {},
    {"top_count": 20},
    {"temperature": 1, "top_count": 1},
    {"temperature": 0.7, "min_p": 0.02, "top_count": 5, "counts_row": 0, **PENALTIES},
    {"temperature": 1.4, "top_p": 0.8, "top_count": 20, "mask_row": 0},
    {"temperature": 0.9, "top_k": 7, "top_count": 9, **BIASED},
    {"temperature": 1, "top_k": 1, "top_count": 2},
    {"temperature": 1, "min_p": 1, "top_count": 2},
    {"temperature": 2, "top_p": 0.3, "top_k": 300, "min_p": 0.1, "mask_row": 1, "counts_row": 2, **BIASED},
    {"top_count": 20, "mask_row": 2, "counts_row": 1, **PENALTIES},
    {"temperature": 0.5, "top_p": 0.95, "top_count": 3, "counts_row": 3, **PENALTIES, **BIASED},
]


class Case:
    """Random operands. The masks allow half, a tenth and three of the tokens."""

    def __init__(self, rng, rows, vocabulary):
        self.logits = 2 * rng.standard_normal((len(rows), vocabulary), np.float32)
        self.options = np.zeros(len(rows), OPTIONS)
        self.options["seed"] = rng.integers(2**64, size=len(rows), dtype=np.uint64)
        self.options["position"] = 10
        for record, row in zip(self.options, rows, strict=True):
            for name, value in (OFF | row).items():
                record[name] = value
        self.allowed = rng.random((3, vocabulary)) < [[0.5], [0.1], [0]]
        self.allowed[:, [0, vocabulary // 2, -1]] = True
        self.counts = rng.choice(np.int32([0, 0, 0, 1, 2, 3, 8]), (4, vocabulary))
        self.biases = np.zeros(64, BIAS)
        self.biases["token"] = np.sort(rng.integers(vocabulary, size=64))
        self.biases["value"], self.biases["end"] = rng.uniform(-3, 6, 64), rng.choice([10, 11], 64)
        self.biases["value"][5] = -np.inf
        self.biases, self.options["first_bias"] = (
            np.tile(self.biases, len(rows)),
            range(3, 64 * len(rows), 64),
        )

    def run(self, implementation, processed=False, **changes):
        allowed = np.pad(self.allowed, [(0, 0), (0, -self.allowed.shape[1] % 32)])
        masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
        operands = {"masks": masks, "biases": as_words(self.biases), "counts": self.counts} | changes
        return jax.device_get(
            jitted(implementation, processed)(self.logits, as_words(self.options), **operands)
        )

    def raw(self, row):
        mask = self.options[row]["mask_row"]
        return np.where(mask < 0 or self.allowed[mask], self.logits[row].astype(np.float64), -np.inf)

    def adjusted(self, row):
        own, logits = self.options[row], self.raw(row)
        for token, value, end in self.biases[own["first_bias"] :][: own["bias_count"]]:
            logits[token] += value if own["position"] < end else 0
        if own["counts_row"] >= 0:
            counts, penalty = self.counts[own["counts_row"]], own["repetition_penalty"]
            logits *= np.where(counts == 0, 1, np.where(logits > 0, 1 / penalty, penalty))
            logits -= own["frequency_penalty"] * (counts // 2) + own["presence_penalty"] * (counts > 1)
        return logits

    def chances(self, row):
        own, logits = self.options[row], self.adjusted(row)
        logits[np.exp((logits - logits.max()) / (own["temperature"] or 1)) < own["min_p"]] = -np.inf
        return probabilities(logits, float(own["temperature"]), own["top_k"], float(own["top_p"]))

    def logprobs(self, row, processed):
        if not (processed and self.options[row]["temperature"]):
            return log_softmax(self.adjusted(row) if processed else self.raw(row))
        with np.errstate(divide="ignore"):
            return np.log(self.chances(row))


@cache
def jitted(implementation, processed):
    return jax.jit(partial(pick_tokens, processed=processed, implementation=implementation))


def assert_reports(case, tokens, logprobs, processed):
    for row, own in enumerate(case.options):
        expected, count = case.logprobs(row, processed), min(own["top_count"], case.logits.shape[1])
        best = np.argsort(-expected, kind="stable")[:count]
        np.testing.assert_allclose(logprobs[row, : 1 + count], expected[[tokens[row, 0], *best]], 1e-5, 1e-5)
        is_kept = expected[best] > -np.inf
        assert tokens[row, 1 : 1 + count][is_kept].tolist() == best[is_kept].tolist()
        assert np.isneginf(logprobs[row, 1 + count :]).all()
        assert set(logprobs[row, : 1 + count][tokens[row, : 1 + count] == tokens[row, 0]]) == {
            logprobs[row, 0]
        }


@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
@pytest.mark.parametrize("vocabulary", [7, pytest.param(6001, marks=pytest.mark.smoke)])
def test_each_row_follows_its_own_options(implementation, rng, vocabulary, processed):
    case = Case(rng, MIXED, vocabulary)
    tokens, logprobs, counts = case.run(implementation, processed)
    assert_reports(case, tokens, logprobs, processed)
    assert all(case.chances(row)[token] > 0 for row, token in enumerate(tokens[:, 0]))
    for token, own in zip(tokens[:, 0], case.options, strict=True):
        case.counts[own["counts_row"], token] += 2 * (own["counts_row"] >= 0)
    assert_same_bits(counts, case.counts)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
def test_a_vocabulary_of_more_chunks_than_a_block_has_threads(implementation, rng, processed):
    case = Case(rng, [MIXED[1], MIXED[3], MIXED[5], MIXED[9], MIXED[10]], 262_400)
    assert_reports(case, *case.run(implementation, processed)[:2], processed)


def test_ties_go_to_the_lowest_id(implementation, rng):
    case = Case(rng, [row for row in MIXED if "counts_row" not in row] * 2, 6001)
    case.logits = np.round(case.logits / 3)
    assert_reports(case, *case.run(implementation, True)[:2], processed=True)


@pytest.mark.parametrize("row", [3, 4, 8, 10])
def test_draws_follow_the_distribution(implementation, rng, row):
    draws, case = 2000, Case(rng, [MIXED[row]] * 2000, 601)
    case.logits[:], chances = case.logits[0], case.chances(0)
    case.counts = np.tile(case.counts[case.options[0]["counts_row"]], (draws, 1))
    if "counts_row" in MIXED[row]:
        case.options["counts_row"] = range(draws)
    assert_frequencies(case.run(implementation)[0][:, 0], chances)


def test_with_no_further_option_it_draws_what_sample_does(implementation, rng):
    names = "temperature", "top_k", "top_p"
    case = Case(rng, [{name: row[name] for name in names if name in row} for row in MIXED], 6001)
    seeds = jax.random.wrap_key_data(case.options["seed"].copy().view(np.uint32).reshape(-1, 2))
    keys = jax.vmap(jax.random.fold_in, (0, None))(seeds, 10)
    options = {name: case.options[name] for name in names}
    expected, _ = ops.sample(case.logits, keys, **options, implementation=implementation)
    assert case.run(implementation)[0][:, 0].tolist() == expected.tolist()


def test_given_tokens_are_scored(implementation, rng):
    case = Case(rng, [{"top_count": count} for count in (0, 1, 20, 3)], 6001)
    given, case.logits[3, 77] = np.int32([0, 6000, case.logits[2].argmax(), 77]), -np.inf
    tokens, logprobs = case.run(implementation, given_ids=given, masks=None, biases=None, counts=None)
    assert tokens[:, 0].tolist() == given.tolist()
    assert_reports(case, tokens, logprobs, processed=False)


def test_bad_logits_give_nan_even_under_a_mask_and_no_choice_gives_minus_inf(implementation, rng):
    case = Case(rng, [{"mask_row": 2, "temperature": 1, "counts_row": 0}] * 3 + [{}] * 8, 6001)
    case.logits[0, 1], case.logits[1, 1], case.logits[2, case.allowed[2]] = np.nan, np.inf, -np.inf
    case.logits[3] = -np.inf
    _, logprobs, counts = case.run(implementation)
    np.testing.assert_array_equal(logprobs[:4, 0], [np.nan, np.nan, -np.inf, np.nan])
    assert np.isfinite(logprobs[4:, 0]).all()
    assert_same_bits(counts, case.counts)


@pytest.mark.arbitrary_indices
@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
def test_any_options_spoil_only_their_own_row(implementation, rng, processed):
    case = Case(rng, MIXED[:3] + [MIXED[8]] * 60, 601)
    expected = case.run(implementation, processed)
    wild = np.int32([-(2**31), -1, 0, 3, 4, 63, 64, 601, 2**31 - 1, 0x7F800000, 0x7F7FFFFF, 1])
    words = as_words(case.options)[3:]
    words[:] = np.where(rng.random(words.shape) < 0.3, rng.choice(wild, words.shape), words)
    as_words(case.biases)[::7] = rng.choice(wild, (9 * 64, 3))
    tokens, logprobs, _ = case.run(implementation, processed)
    assert_same_bits(logprobs[:3], expected[1][:3])
    assert ((tokens >= 0) & (tokens < 601)).all()
