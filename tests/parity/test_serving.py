"""Parity holds in a crowded pool, and on several devices."""

import numpy as np
import pytest
from measures import (
    NEW_TOKENS,
    assert_16_bit_bound,
    assert_same_tokens,
    device_of,
    load,
    random_prompts,
    score,
)
from models import SMOLLM, make_model, smollm_prompts

from infiniops_jax.llama import LLM
from support.results import count_steps, held_pages, mixed_job, preemptions

on_cpu = pytest.mark.providers("cpu")


@pytest.mark.large
@pytest.mark.providers("cpu", "cuda")
def test_500_requests_in_a_small_pool_keep_the_16_bit_bound(implementation, tmp_path, rng, monkeypatch):
    folder, prompts = make_model("qwen3", tmp_path), mixed_job(rng, 500, longest=400)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(0, 1000, 40))}}}')
    llm = LLM(folder, implementation=implementation, kv_cache_tokens=1536)
    steps = count_steps(llm, monkeypatch)
    results = llm.generate(prompts, max_new_tokens=100)

    assert sum(sorted(len(p) + len(r.token_ids) for p, r in zip(prompts, results, strict=True))[:50]) > 1536
    assert preemptions(steps) > 0
    assert held_pages(llm) == 0
    assert_16_bit_bound(folder, "bfloat16", implementation, prompts, results)
    # A mean would hide one request that read another's pages, which is off by several units.
    exact = score(load(folder, "float32", device_of(implementation)), prompts, results)
    assert abs(np.concatenate([result.logprobs for result in results]) - exact).max() < 0.5


def on_devices(model, dtype, size, prompts):
    llm = LLM(model, dtype=dtype, implementation="cpu", tensor_parallel_size=size)
    return llm.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True)


@on_cpu
@pytest.mark.large
def test_smollm_on_3_devices_gives_the_same_tokens(implementation):
    prompts = smollm_prompts()[:5]
    results = on_devices(SMOLLM, "float32", 3, prompts)
    assert [r.token_ids for r in results] == [r.token_ids for r in on_devices(SMOLLM, "float32", 1, prompts)]
    assert_same_tokens(load(SMOLLM, "float32"), prompts, results)


@on_cpu
@pytest.mark.large
def test_smollm_on_3_devices_keeps_the_16_bit_bound(implementation):
    prompts = smollm_prompts()
    assert_16_bit_bound(SMOLLM, "bfloat16", "cpu", prompts, on_devices(SMOLLM, "bfloat16", 3, prompts))


@on_cpu
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", ["qwen3", "llama3"])
def test_small_models_on_several_devices(implementation, tmp_path, rng, name, size):
    folder, prompts = make_model(name, tmp_path), random_prompts(rng, 1, 5, 16, 33, 70, 128, 300, 520)
    assert_same_tokens(load(folder, "float32"), prompts, on_devices(folder, "float32", size, prompts))
    assert_16_bit_bound(folder, "bfloat16", "cpu", prompts, on_devices(folder, "bfloat16", size, prompts))
