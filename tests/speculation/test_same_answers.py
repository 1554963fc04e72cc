"""Speculation changes no answer, whatever else is in use."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax.llama import LLM, GenerationError, SamplingParams
from support.checkpoints import QWEN3, write_checkpoint
from support.own_models import ALIKE, ScannedToy, Toy, stacked, toy_weights
from support.results import (
    assert_greedy,
    count_steps,
    counting_compiles,
    held_pages,
    mixed_job,
    random_prompts,
)
from support.speculation import METHODS, config_for, counts_of

pytestmark = [
    pytest.mark.usefixtures("pipelined_with_few_shapes"),
    pytest.mark.filterwarnings(
        "ignore:.*got float32:infiniops_jax.FallbackWarning"
    ),  # For attention on a GPU.
]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
LONG = {"max_new_tokens": 30, "ignore_eos": True}


@pytest.fixture
def target(tmp_path):
    return write_checkpoint(tmp_path / "target")


def assert_same(results, expected):
    assert [(r.token_ids, r.text, r.finish_reason) for r in results] == [
        (r.token_ids, r.text, r.finish_reason) for r in expected
    ]
    for result, plain in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.logprobs, plain.logprobs, atol=1e-4)


def assert_drafts_change_nothing(folder, config, prompts, **options):
    """Greedy and sampled, side by side in each step."""
    params = [
        SamplingParams(temperature=index % 2 * 0.8, seed=index, **LONG) for index in range(len(prompts))
    ]
    results = LLM(folder, speculative_config=config, **SMALL, **options).generate(
        prompts, sampling_params=params
    )
    assert_same(results, LLM(folder, **SMALL, **options).generate(prompts, sampling_params=params))
    assert sum(result.draft_tokens for result in results) > 0


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_the_plain_tokens_in_batches_with_preemption(
    implementation, method, target, rng, monkeypatch
):
    options = {"kv_cache_tokens": 192, **SMALL}
    plain, llm = LLM(target, **options), LLM(target, speculative_config=config_for(method, target), **options)
    prompts, steps = mixed_job(rng, 16, longest=60), count_steps(llm, monkeypatch)
    for sampling in ({}, {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 7}):
        del steps[:]
        before = llm.stats()
        results = llm.generate(prompts, max_new_tokens=40, **sampling)
        assert_same(results, plain.generate(prompts, max_new_tokens=40, **sampling))
        assert llm.stats().preemptions > before.preemptions
        assert llm.stats().prefix_cache_hits > before.prefix_cache_hits
        assert llm.stats().draft_tokens - before.draft_tokens == sum(r.draft_tokens for r in results) > 0
    assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
    assert held_pages(llm) == 0


@pytest.mark.attention
@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_16_bit_steps_with_drafts_match_a_plain_model(implementation, method, tmp_path, rng):
    """The target and the draft have heads of 64, as in the other tests that `flash_attn` runs."""
    checkpoint = write_checkpoint(tmp_path / "target", "float16", hidden_size=256, num_attention_heads=4)
    config = config_for(method, checkpoint, "float16", num_speculative_tokens=5)
    llm = LLM(checkpoint, implementation=implementation, speculative_config=config, **SMALL)
    prompts = random_prompts(rng, 3, 50, 17)
    for prompt, result in zip(prompts, llm.generate(prompts, **LONG), strict=True):
        assert_greedy(checkpoint, prompt, result)
        assert result.draft_tokens > 0


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    ("logprobs_mode", "is_own_draft"), [("raw_logprobs", False), ("processed_logprobs", True)]
)
def test_every_sampling_option_gives_the_plain_answer_in_one_batch(
    implementation, logprobs_mode, is_own_draft, target
):
    sampled = {"temperature": 0.8, "seed": 3}
    each = [
        {"repetition_penalty": 1.8},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5, **sampled},
        {"regex": "[a-f]{12}x"},
        {"min_p": 0.2, "top_logprobs": 3, **sampled},
        {"logit_bias": {5: 2.5, 9: -100}, "top_logprobs": 1, "prompt_logprobs": True},
        {"min_new_tokens": 11, "stop_token_ids": list(range(20)), **sampled},
        {"n": 3, "top_p": 0.8, **sampled},
        {},
    ]
    params = [SamplingParams(max_new_tokens=25, **options) for options in each]
    prompts = random_prompts(
        np.random.default_rng(0), 9, 38, 2, 21, 30, 5, 17, 12
    )  # The same on each device.
    options = {"logprobs_mode": logprobs_mode, **SMALL}
    config = {"model": target, "adaptive": False} if is_own_draft else config_for("draft_model", target)
    llm = LLM(target, speculative_config=config, **options)
    results = llm.generate(prompts, sampling_params=params)
    expected = LLM(target, **options).generate(prompts, sampling_params=params)

    assert_same(results, expected)
    for result, plain in zip(results, expected, strict=True):
        assert result.top_logprobs == (
            plain.top_logprobs and [pytest.approx(x, abs=1e-4) for x in plain.top_logprobs]
        )
        assert result.prompt_logprobs == (
            plain.prompt_logprobs and pytest.approx(plain.prompt_logprobs, abs=1e-4)
        )
    assert re.fullmatch("[a-f]{12}x", results[2].text)
    assert [result.draft_tokens > 0 for result in results] == [index != 2 for index in range(len(results))]
    if is_own_draft:
        assert all(result.accepted_tokens == result.draft_tokens for result in results)
    else:
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens


@pytest.mark.providers("cpu")
def test_stops_and_limits_hold_at_each_place_of_an_accepted_chain(implementation, target):
    options, sampled = {**SMALL}, {"temperature": 1.0, "seed": 1}
    plain = LLM(target, **options)
    llm = LLM(target, speculative_config={"model": target, "adaptive": False}, **options)
    (whole,) = plain.generate(["abc"], sampling_params=[SamplingParams(**LONG, **sampled)])
    letters = [text for token in whole.token_ids if (text := plain.tokenizer.decode([token])).isalnum()]
    each = [{"max_new_tokens": count} for count in range(1, 10)]
    each += [{"stop_token_ids": [token], **LONG} for token in whole.token_ids[:9]]
    each += [{"stop": [letter], **LONG} for letter in letters[:6]]
    params = [SamplingParams(**own, **sampled) for own in each]
    results = llm.generate(["abc"] * len(each), sampling_params=params)
    assert_same(results, plain.generate(["abc"] * len(each), sampling_params=params))
    assert all(r.draft_tokens == r.accepted_tokens < len(r.token_ids) for r in results)
    assert {len(result.token_ids) % 4 for result in results if result.finish_reason == "stop"} == {0, 1, 2, 3}
    assert (
        "".join(llm.stream("abc", sampling_params=params[-1]))
        == plain.generate("abc", sampling_params=params[-1])[0].text
    )


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    ("method", "changes", "options"),
    [
        ("eagle3", QWEN3 | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}, {}),
        ("draft_model", {}, {"kv_cache_dtype": "fp8"}),
        ("eagle", {"hidden_size": 192, "intermediate_size": 256}, {"quantization": "fp8"}),
        ("eagle3", {"hidden_size": 384, "intermediate_size": 256}, {"quantization": "int4"}),
    ],
    ids=["window", "fp8 cache", "fp8 weights", "int4 weights"],
)
def test_drafts_change_nothing_beside_other_features(implementation, method, changes, options, tmp_path, rng):
    target = write_checkpoint(tmp_path / "target", **changes)
    prompts, config = random_prompts(rng, 40, 5, 9), config_for(method, target)
    assert_drafts_change_nothing(target, config, prompts, **options)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    ("method", "draft_size"), [("ngram", None), ("draft_model", 2), ("eagle3", 2), ("eagle", 1)]
)
def test_tensor_parallelism_drafts_as_one_device_does(implementation, method, draft_size, target, rng):
    prompts, config = random_prompts(rng, 40, 5, 9, 2), config_for(method, target)
    options = {"speculative_config": config, **SMALL}
    whole = LLM(target, **options).generate(prompts, **LONG)
    config["draft_tensor_parallel_size"] = draft_size
    results = LLM(target, tensor_parallel_size=2, **options).generate(prompts, **LONG)
    assert_same(results, whole)
    assert counts_of(results) == counts_of(whole)
    assert sum(result.draft_tokens for result in results) > 0


@pytest.mark.providers("cpu")
def test_a_scanned_model_of_ones_own_is_drafted_for_up_to_its_last_position(implementation):
    class WithPositionTable(ScannedToy):
        def forward(self, weights, tokens, positions, kv):
            poison = jnp.zeros(self.context_length).take(positions)  # NaN past the context.
            embedding = weights["embedding"] + poison.sum()
            return super().forward(weights | {"embedding": embedding}, tokens, positions, kv)

    model, weights = WithPositionTable(ALIKE, context_length=48), stacked(toy_weights(ALIKE, "float32"))
    options, prompts = {**SMALL}, [[1, 2, 3] * 5, [4] * 46]
    config = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    llm = LLM.from_model(model, weights, speculative_config=config, **options)
    results = llm.generate(prompts)
    assert_same(results, LLM.from_model(model, weights, **options).generate(prompts))
    assert results[0].draft_tokens > 0
    assert llm.stats().prefix_cache_queries == 15 + 46  # None started again.


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("is_picked", [False, True], ids=["only drafted", "picked"])
def test_a_token_that_overflows_fails_a_request_only_if_plain_steps_would(implementation, is_picked):
    class Fragile(Toy):
        """Its answer is 1, 2, 3 and so on. From position 9 on, token `poison` overflows."""

        poison = 5 if is_picked else 50

        def forward(self, weights, tokens, positions, kv):
            x = jnp.where((tokens == self.poison) & (positions >= 9), jnp.nan, 0.0)[:, None]
            x, kv = self.layers(weights["layers"], x + weights["embedding"][tokens], kv)
            return x * 0 + tokens[:, None], kv

        def logits(self, weights, hidden):
            return -abs(jnp.arange(self.vocab_size) - hidden[:, :1] - 1)

    def answers(**config):
        llm = LLM.from_model(Fragile(ALIKE), toy_weights(ALIKE, "float32"), **config)
        try:
            return llm.generate([[1, 2, 3, 50, 60, 70, 0], [20]], max_new_tokens=12), llm
        except GenerationError as error:
            return error.results, llm

    results, llm = answers(speculative_config={"method": "ngram", "adaptive": False}, **SMALL)
    assert_same(results, answers(**SMALL)[0])
    assert [result.finish_reason for result in results] == ["error" if is_picked else "length", "length"]
    assert held_pages(llm) == 0


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
def test_the_steps_trace_with_x64_and_without_rank_promotion(implementation, method, target):
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        llm = LLM(target, speculative_config=config_for(method, target), **SMALL)
        (greedy,) = llm.generate([[1, 2, 3] * 3], **LONG)
        each = ({"top_logprobs": 1}, {"temperature": 1e-6})
        assert all(
            llm.generate([[1, 2, 3] * 3], **own, **LONG)[0].token_ids == greedy.token_ids for own in each
        )


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_after_warm_up_nothing_compiles_even_after_sleep_and_new_weights(
    implementation, method, checkpoint, rng
):
    config = config_for(method, checkpoint, "float16", adaptive=True, num_speculative_tokens=1)
    options = {"kv_cache_tokens": 512, "max_model_len": 128, **SMALL}
    llm = LLM(checkpoint, speculative_config=config, **options)
    llm.warm_up()
    prompts = random_prompts(rng, 70, 3, 20)
    with counting_compiles() as compiles:
        first = llm.generate(prompts, **LONG)
        llm.generate(prompts, temperature=1.0, **LONG)
        llm.generate(prompts, top_logprobs=2, prompt_logprobs=True, **LONG)
        llm.sleep()
        llm.update_weights(llm.weights)
        again = llm.generate(prompts, **LONG)
    assert compiles == []
    assert again == first
    assert first[0].draft_tokens > 0


@pytest.mark.providers("cpu")
def test_the_drafts_caches_grow_with_the_pool(implementation, target, rng):
    config = {"model": target, "adaptive": False}
    llm = LLM(target, speculative_config=config, max_num_seqs=2)
    (prompt,) = random_prompts(rng, 100)
    llm.generate([prompt], **LONG)
    pages = llm._runner.pool_pages
    results = llm.generate([prompt, *random_prompts(rng, 2100)], **LONG)
    assert llm._runner.pool_pages > pages
    assert all(result.draft_tokens == result.accepted_tokens > 0 for result in results)
