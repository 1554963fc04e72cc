"""Each option against its definition in NumPy, on the logits of a plain model."""

from collections import Counter
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from infiniops_jax.llama import LLM, GenerationError, KVLayer, SamplingParams
from support.checkpoints import END, reference_logprobs, write_checkpoint
from support.results import TOLERANCE, assert_greedy, chunks, count_steps, plain_logprobs, random_prompts

CLOSE = TOLERANCE["float32"]
MIXED = [
    {},
    {"presence_penalty": 1.5},
    {"frequency_penalty": 2.0, "presence_penalty": -1.0},
    {"logit_bias": {7: 4.0, 9: 3.5}, "frequency_penalty": 1.0},
    {"logit_bias": {END: 50.0}, "min_new_tokens": 5},
    {"temperature": 0.6, "top_k": 12},
    {"temperature": 1.3, "top_p": 0.3, "presence_penalty": 1.0},
    {"temperature": 0.8, "min_p": 0.03},
    {"temperature": 0.9, "min_p": 0.05, "top_k": 30, "top_p": 0.5, "logit_bias": {3: -np.inf, 4: 2.0}},
]


def drawn_from(logits, answer, options):
    """The log-probabilities of the next token. None of these options depends on the logits' offset."""
    logits = np.array(logits)
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    if len(answer) < options.get("min_new_tokens", 0):
        logits[END] = -np.inf
    for token, count in Counter(answer).items():
        logits[token] -= options.get("presence_penalty", 0) + count * options.get("frequency_penalty", 0)
    logits /= options.get("temperature", 1)
    logits[np.exp(logits - logits.max()) < options.get("min_p", 0)] = -np.inf
    order = np.argsort(-logits)
    logits[order[options.get("top_k", len(order)) :]] = -np.inf
    if "top_p" in options:
        sorted_probabilities = special.softmax(logits)[order]
        logits[order[np.cumsum(sorted_probabilities) - sorted_probabilities >= options["top_p"]]] = -np.inf
    return special.log_softmax(logits)


def assert_best(found, logprobs, count):
    best = [token for token in np.argsort(-logprobs)[:count].tolist() if logprobs[token] > -np.inf]
    np.testing.assert_allclose(list(found.values()), logprobs[best], atol=CLOSE)
    np.testing.assert_allclose(list(found.values()), logprobs[list(found)], atol=CLOSE)


@pytest.mark.parametrize("pool", [{}, {"kv_cache_tokens": 160}], ids=["roomy", "preempting"])
def test_requests_with_different_options_share_steps(folder, llm_with, rng, pool):
    llm = llm_with(logprobs_mode="processed_logprobs", **pool)
    prompts = random_prompts(rng, *rng.integers(1, 36, len(MIXED)))
    params = [
        SamplingParams(max_new_tokens=40, seed=index, top_logprobs=2 * index, **options)
        for index, options in enumerate(MIXED)
    ]
    results = llm.generate(prompts, sampling_params=params)
    assert bool(llm.stats().preemptions) == bool(pool)
    assert (len(results[4].token_ids), results[4].finish_reason) == (6, "stop")
    for prompt, options, own, result in zip(prompts, MIXED, params, results, strict=True):
        for place, raw in enumerate(plain_logprobs(folder, prompt, result)[0]):
            expected, token = drawn_from(raw, result.token_ids[:place], options), result.token_ids[place]
            assert result.logprobs[place] == pytest.approx(expected[token], abs=CLOSE)
            assert "temperature" in options or expected[token] > expected.max() - CLOSE
            if own.top_logprobs:
                assert_best(result.top_logprobs[place], expected, own.top_logprobs)


class Bigram:
    """The logits are a row of its weights, so they are exact on every device."""

    vocab_size, context_length, kv_layers = 700, 256, (KVLayer(1, 32),)

    def forward(self, weights, tokens, positions, kv):
        _, kv = kv.attend(0, *[jnp.zeros((len(tokens), 1, 32), jnp.float16)] * 3)
        return weights[tokens], kv

    def logits(self, weights, hidden):
        return hidden


def test_every_provider_keeps_each_requests_options_as_rows_come_and_go(implementation, rng):
    weights = 2 * rng.standard_normal((700, 700), np.float32)
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "logprobs_mode": "processed_logprobs"}
    llm = LLM.from_model(Bigram(), weights, eos_token_ids=[END], implementation=implementation, **options)
    every_token = {"logit_bias": dict(enumerate(rng.uniform(-1, 1, 700))), "frequency_penalty": 0.5}
    prompts = random_prompts(rng, *rng.integers(1, 50, len(mixed := MIXED + [every_token] * 2)))
    params = [
        SamplingParams(max_new_tokens=6 + index, seed=index, top_logprobs=4, prompt_logprobs=True, **own)
        for index, own in enumerate(mixed)
    ]
    for prompt, own, result in zip(
        prompts, mixed, llm.generate(prompts, sampling_params=params), strict=True
    ):
        scores = special.log_softmax(weights, -1)[prompt[:-1], prompt[1:]]
        np.testing.assert_allclose(result.prompt_logprobs[1:], scores, atol=CLOSE)
        for place, (before, token) in enumerate(pairwise([prompt[-1], *result.token_ids])):
            expected = drawn_from(weights[before], result.token_ids[:place], own)
            assert result.logprobs[place] == pytest.approx(expected[token], abs=CLOSE)
            assert_best(result.top_logprobs[place], expected, 4)


def test_asking_for_logprobs_changes_no_draw(implementation, rng):
    llm = LLM.from_model(Bigram(), rng.standard_normal((700, 700), np.float32), implementation=implementation)
    options = {"max_new_tokens": 12, "temperature": 1, "top_p": 0.9, "seed": 5}
    plain, detailed = (llm.generate([[1]], top_logprobs=count, **options)[0] for count in (0, 2))
    assert plain.token_ids == detailed.token_ids


def test_more_biases_than_the_sampler_starts_with_room_for(llm, monkeypatch):
    monkeypatch.setattr("infiniops_jax.engine.logit_biases.LogitBiases.LEAST", 1024)
    params = [
        SamplingParams(max_new_tokens=3, logit_bias={token: -99 * (token != own) for token in range(258)})
        for own in range(40, 48)
    ]
    results = llm.generate([[1]] * 8, sampling_params=params)
    assert [result.token_ids for result in results] == [[own] * 3 for own in range(40, 48)]


@pytest.mark.parametrize("x64", [False, True])
def test_the_options_give_the_same_on_two_devices(llm, llm_with, rng, x64):
    prompts = random_prompts(rng, 40, 3)
    options = MIXED[-1] | {"max_new_tokens": 5, "seed": 0, "prompt_logprobs": True, "frequency_penalty": 1}
    with jax.enable_x64(x64), jax.numpy_rank_promotion("raise"):
        results = llm_with(tensor_parallel_size=2).generate(prompts, **options)
    for result, expected in zip(results, llm.generate(prompts, **options), strict=True):
        assert result.token_ids == expected.token_ids
        np.testing.assert_allclose(result.prompt_logprobs[1:], expected.prompt_logprobs[1:], atol=CLOSE)


def test_by_default_the_logprobs_are_the_models_own(folder, llm):
    (result,) = llm.generate([[5, 6]], max_new_tokens=6, top_logprobs=20, seed=0, **MIXED[-1])
    raw, chosen = plain_logprobs(folder, [5, 6], result)
    np.testing.assert_allclose(result.logprobs, chosen, atol=CLOSE)
    for found, logprobs in zip(result.top_logprobs, raw, strict=True):
        assert_best(found, logprobs, 20)


@pytest.mark.parametrize("options", [MIXED[7], MIXED[8]])
def test_draws_follow_the_distribution(folder, llm, options):
    draws = llm.generate([[5, 6]], max_new_tokens=1, n=2000, seed=0, **options)
    counts = np.bincount([result.token_ids[0] for result in draws], minlength=258)
    expected = 2000 * np.exp(drawn_from(reference_logprobs(folder, [5, 6])[-1], [], options))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_the_repetition_penalty_scales_the_logits_of_the_prompt_and_the_answer(folder, processing, rng):
    (prompt,) = random_prompts(rng, 40)
    options = {"max_new_tokens": 10, "ignore_eos": True, "repetition_penalty": 1.8, "frequency_penalty": 0.3}
    (result,) = processing.generate([prompt], **options)
    for place, token in enumerate(result.token_ids):
        answer = result.token_ids[:place]
        logits, seen = np.array(reference_logprobs(folder, prompt + answer, logits=True)[-1]), prompt + answer
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.8, logits[seen] * 1.8)
        expected = drawn_from(logits, answer, options)
        assert (token, result.logprobs[place]) == (
            expected.argmax(),
            pytest.approx(expected.max(), abs=CLOSE),
        )


def test_a_stop_token_counts_even_with_ignore_eos_and_has_no_text(llm):
    (result,) = llm.generate([[1]], logit_bias={40: 50}, stop_token_ids=[40], ignore_eos=True)
    assert (result.token_ids, result.text, result.finish_reason) == ([40], "", "stop")


def test_no_stop_string_counts_within_min_new_tokens(llm):
    (letter,) = llm.tokenizer.encode("x", add_special_tokens=False)
    (result,) = llm.generate([[1]], logit_bias={letter: 50}, stop="x", min_new_tokens=3)
    assert (result.text, len(result.token_ids), result.finish_reason) == ("xxx", 4, "stop")


def test_options_that_leave_no_token_fail_their_own_request(llm):
    params = [
        SamplingParams(max_new_tokens=3, logit_bias=dict.fromkeys(range(n), -np.inf)) for n in (258, 257)
    ]
    with pytest.raises(GenerationError, match="Every choice for new token 1 is ruled out") as failure:
        llm.generate([[1], [1]], sampling_params=params)
    assert [result.token_ids for result in failure.value.results] == [[], [257] * 3]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_n_answers_prefill_their_prompt_once(llm_with, rng, monkeypatch, prefix_caching):
    llm, prompts = llm_with(prefix_caching=prefix_caching), random_prompts(rng, 161)
    options, steps = {"max_new_tokens": 4, "temperature": 2, "seed": 3}, count_steps(llm, monkeypatch)
    results = llm.generate(prompts, n=6, **options)
    assert sum(min(end, 160) - start for _, start, end in chunks(steps) if start < 160) == 160
    assert len({tuple(result.token_ids) for result in results}) == 6
    assert results[0].token_ids == llm.generate(prompts, **options)[0].token_ids
    assert llm.stats().kv_cache_pages_in_use == 0


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_prompts_are_scored_in_chunks_and_on_a_cached_prefix(folder, llm, rng, new_tokens):
    prompts = random_prompts(rng, 1, 2, 33, 100)
    options = {"max_new_tokens": new_tokens, "ignore_eos": True, "prompt_logprobs": True, "top_logprobs": 3}
    for _ in range(2):
        results = llm.generate(prompts, n=2, **options)
        for prompt, result in zip([each for each in prompts for _ in range(2)], results, strict=True):
            expected = reference_logprobs(folder, prompt)[:-1]
            assert len(result.token_ids) == new_tokens
            assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is None
            chosen = expected[np.arange(len(expected)), prompt[1:]]
            np.testing.assert_allclose(result.prompt_logprobs[1:], chosen, atol=CLOSE)
            for found, logprobs in zip(result.prompt_top_logprobs[1:], expected, strict=True):
                assert_best(found, logprobs, 3)


def test_every_provider_scores_and_samples_from_a_large_vocabulary(implementation, tmp_path, rng):
    folder, (prompt,) = write_checkpoint(tmp_path, "float16", vocab_size=3000), random_prompts(rng, 20)
    options = {"max_new_tokens": 4, "prompt_logprobs": True, "top_logprobs": 5, "presence_penalty": 1e-6}
    (result,) = LLM(folder, implementation=implementation).generate([prompt], **options)
    assert_greedy(folder, prompt, result)
    found = [list(best.values()) for best in result.prompt_top_logprobs[1:] + result.top_logprobs]
    expected = -np.sort(-reference_logprobs(folder, prompt + result.token_ids)[:-1])[:, :5]
    np.testing.assert_allclose(found, expected, atol=TOLERANCE["float16"])


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"max_tokens": 3}, TypeError, "called `max_new_tokens` here"),
        ({"top_logprobs": 21}, ValueError, "at most 20, got 21"),
        ({"prompt_logprobs": 5}, ValueError, "True or False, got 5"),
        ({"logit_bias": {258: 1}}, ValueError, "from 0 to 257, got 258"),
        ({"min_new_tokens": 3, "max_new_tokens": 2}, ValueError, "which is 2, got 3"),
        ({"repetition_penalty": 0}, ValueError, "above 0, got 0"),
    ],
)
def test_a_bad_option_is_refused(llm, options, error, text):
    with pytest.raises(error, match=text):
        llm.generate([[1]], **options)
