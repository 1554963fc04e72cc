"""Seeds, filters and stop strings, through `LLM`."""

import numpy as np
import pytest

from infiniops_jax.llama import LLM
from support.checkpoints import reference_logprobs, write_checkpoint
from support.results import TOLERANCE, count_steps, mixed_job, plain_logprobs, preemptions, random_prompts

WARM = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "max_new_tokens": 24, "ignore_eos": True}


def tokens_of(results):
    return [result.token_ids for result in results]


@pytest.mark.providers("cpu")
def test_draws_depend_only_on_seed_and_position(implementation, tmp_path, rng, monkeypatch):
    folder, prompts = write_checkpoint(tmp_path, "float32"), mixed_job(rng, 12, longest=30)
    llm, seeds = LLM(folder, implementation=implementation, kv_cache_tokens=128), list(range(100, 112))
    steps = count_steps(llm, monkeypatch)
    together = tokens_of(llm.generate(prompts, seed=seeds, **WARM))
    assert preemptions(steps) > 0
    for prompt, seed, tokens in zip(prompts, seeds, together, strict=True):
        assert tokens_of(llm.generate([prompt], seed=[seed], **WARM)) == [tokens]
    resumed = llm.generate([prompts[0] + together[0][:5]], seed=seeds[:1], **WARM)
    assert resumed[0].token_ids[:19] == together[0][5:]


def test_one_seed_is_hashed_with_each_index_and_none_is_fresh(checkpoint):
    llm, prompts = LLM(checkpoint, prefix_caching=False), [[1, 2]] * 2
    first, second = tokens_of(llm.generate(prompts, seed=7, **WARM))
    assert first != second
    assert tokens_of(llm.generate(prompts, seed=np.int64(7), **WARM)) == [first, second]
    assert tokens_of(llm.generate(prompts, seed=8, **WARM))[0] not in (first, second)
    assert len(set(map(tuple, tokens_of(llm.generate(prompts, seed=[-(2**70)] * 2, **WARM))))) == 1
    assert tokens_of(llm.generate(prompts, **WARM)) != tokens_of(llm.generate(prompts, **WARM))


def test_tokens_come_from_the_filtered_distribution_with_raw_log_probabilities(
    implementation, checkpoint, rng
):
    llm, (prompt,), count = LLM(checkpoint, implementation=implementation), random_prompts(rng, 1), 1024
    results = llm.generate([prompt] * count, max_new_tokens=1, temperature=0.5, top_k=5, seed=0)
    logprobs = reference_logprobs(checkpoint, prompt)[-1]
    kept, drawn = np.argsort(logprobs)[-5:], [result.token_ids[0] for result in results]
    np.testing.assert_allclose([r.logprobs[0] for r in results], logprobs[drawn], atol=TOLERANCE["float16"])
    assert set(drawn) <= set(kept)
    weights = np.exp(logprobs[kept] / 0.5)
    expected = count * weights / weights.sum()
    chi_square = ((np.bincount(drawn, minlength=258)[kept] - expected) ** 2 / expected).sum()
    assert chi_square < 23.5  # One in 10,000, at 4 degrees of freedom.


@pytest.mark.parametrize("narrow", [{"top_k": 1, "temperature": 1e300}, {"top_p": 1e-300, "temperature": 2}])
def test_the_narrowest_filters_are_greedy(checkpoint, rng, narrow):
    llm, prompts = LLM(checkpoint, prefix_caching=False), random_prompts(rng, 9)
    (result,) = llm.generate(prompts, max_new_tokens=12, **narrow)
    assert [result.token_ids] == tokens_of(llm.generate(prompts, max_new_tokens=12))
    np.testing.assert_allclose(result.logprobs, plain_logprobs(checkpoint, *prompts, result)[1], atol=0.03)


def test_a_stop_string_ends_its_request_and_is_never_shown(checkpoint):
    llm, options = LLM(checkpoint, prefix_caching=False), WARM | {"max_new_tokens": 200, "seed": 3}
    (whole,) = llm.generate("Grüße", **options)
    text = whole.text
    start = next(i for i in range(20, len(text)) if text[i : i + 3].isascii())
    stops = [text[start : start + 3], text[5:7] + "never"]

    (result,) = llm.generate("Grüße", stop=stops, **options)
    assert (result.text, result.finish_reason) == (text[:start], "stop")
    assert result.token_ids == whole.token_ids[: len(result.token_ids)]
    assert llm.tokenizer.decode(result.token_ids) == text[: start + 3]
    assert "".join(llm.stream("Grüße", stop=stops, **options)) == text[:start]
    assert llm.generate("Grüße", stop=stops[1], **options) == [whole]
    assert "".join(llm.stream("Grüße", stop=text[-1:] + "never", **options)) == text
