"""A wrong draft still gives the right text. So these tests look at the drafts, and at how many hold."""

from array import array

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax.engine.speculation.ngram import NgramDrafter
from infiniops_jax.llama import LLM
from support.checkpoints import edit_config, write_checkpoint
from support.drafts import MINICPM, draft_logits, target_states, write_head
from support.own_models import ALIKE, Toy, toy_weights
from support.results import TOLERANCE, count_steps, mixed_job, random_prompts
from support.speculation import config_for, counts_of, expected_counts, watch_drafts

pytestmark = [
    pytest.mark.usefixtures("pipelined_with_few_shapes"),
    pytest.mark.filterwarnings(
        "ignore:.*got float32:infiniops_jax.FallbackWarning"
    ),  # For attention on a GPU.
]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
LONG = {"max_new_tokens": 26, "ignore_eos": True}


@pytest.mark.providers("cpu", "cuda")
def test_a_model_as_its_own_draft_accepts_every_token(implementation, tmp_path, rng):
    target = write_checkpoint(tmp_path)
    config = {"method": "draft_model", "model": target, "num_speculative_tokens": 4, "adaptive": False}
    llm = LLM(target, speculative_config=config, kv_cache_tokens=160, **SMALL)
    sampled = {"temperature": 1.3, "top_k": 50, "top_p": 0.9}
    adjusted = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "min_p": 0.2, "logit_bias": {3: 4.0}}
    for sampling in ({}, sampled, sampled | adjusted):
        assert counts_of(llm.generate([[1, 2, 3]], **LONG, **sampling)) == [(20, 20)]
        results = llm.generate(mixed_job(rng, 12, longest=70), n=2, seed=5, **LONG, **sampling)
        assert all(result.draft_tokens == result.accepted_tokens > 8 for result in results)
    assert llm.stats().preemptions > 0


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("eagle3", {}),
        ("eagle3_vllm", {"num_hidden_layers": 2}),
        ("eagle", {}),
        ("minicpm", {}),
        ("draft_model", {}),
    ],
)
def test_each_draft_is_the_definitions_through_chunks_cached_prefixes_and_preemption(
    implementation, form, changes, tmp_path, rng, monkeypatch
):
    # The GPU's kernels need 16 bits. But EAGLE has no last norm, so a random head magnifies their rounding.
    dtype = "float16" if implementation == "cuda" and form != "eagle" else "float32"
    target = write_checkpoint(tmp_path / "target", dtype, **(MINICPM if form == "minicpm" else {}))
    config = config_for(form, target, dtype)
    if changes:
        write_head(config["model"], target, form, dtype, **changes)
    llm = LLM(target, speculative_config=config, kv_cache_tokens=144, **SMALL)
    seen, (stem,) = watch_drafts(llm, monkeypatch), random_prompts(rng, 48)
    # They part just before a page's end, at it and just after it.
    prompts = [[*stem[:shared], *random_prompts(rng, 4)[0]] for shared in (48, 31, 32, 33, 0)]
    results = llm.generate([*prompts, [7]], top_logprobs=1, **LONG)
    llm.generate([[*prompts[1], *results[1].token_ids, 3]], top_logprobs=1, **LONG)  # A chat's next turn.
    assert llm.stats().preemptions > 0
    assert llm.stats().prefix_cache_hits > 0

    assert len(seen) > 40
    table = load_file(config["model"] / "model.safetensors").get("model.embed_tokens.weight")
    for request, length, drafts in seen:
        tokens = request.tokens[:length].tolist()
        if form == "draft_model":
            logits = target_states(config["model"], [*tokens, *drafts])[0][length - 1 : -1] @ table.T
        else:
            logits = draft_logits(
                config["model"], target, tokens, 3, choose=lambda step, _, d=drafts: d[step]
            )
        np.testing.assert_allclose(logits[range(3), drafts], logits.max(1), atol=TOLERANCE[dtype])


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("form", ["eagle", "eagle3"])
def test_the_counts_of_an_eagle_head_are_the_definitions(implementation, form, tmp_path, rng):
    target = write_checkpoint(tmp_path / "target", vocab_size=8, eos_token_id=0, tie_word_embeddings=False)
    (target / "tokenizer.json").unlink()  # With so few tokens, a random head is often right.
    config, prompts = config_for(form, target), rng.integers(8, size=(4, 7)).tolist()
    results = LLM(target, speculative_config=config, **SMALL).generate(prompts, **LONG)

    def expected(prompt, result):
        states = target_states(target, [*prompt, *result.token_ids])
        return expected_counts(
            prompt,
            result.token_ids,
            lambda tokens: draft_logits(config["model"], target, tokens, 3, states).argmax(1).tolist(),
        )

    assert counts_of(results) == list(map(expected, prompts, results))
    assert sum(result.accepted_tokens for result in results) > 4


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("padded", ["target", "draft"])
def test_one_of_two_vocabularies_may_have_more_padding(implementation, padded, tmp_path):
    target, draft = (write_checkpoint(tmp_path / name) for name in ("target", "draft"))
    tensors = load_file(path := tmp_path / padded / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"model.embed_tokens.weight": np.vstack([table, table[:6] / 2])}, path)
    edit_config(path.parent, vocab_size=len(table) + 6)
    llm = LLM(target, speculative_config={"model": draft, "adaptive": False}, **SMALL)
    prompt = [1, llm.model.vocab_size - 1, 2]
    for sampling in ({}, {"temperature": 0.5, "seed": 0, "min_p": 0.1}):
        (result,) = llm.generate([prompt], **LONG, **sampling)
        assert result.token_ids == LLM(target, **SMALL).generate([prompt], **LONG, **sampling)[0].token_ids
        assert result.accepted_tokens > 0


@pytest.mark.providers("cpu")
def test_a_head_with_a_smaller_vocabulary_draws_with_the_targets_random_numbers(implementation, tmp_path):
    """So hot, both draw evenly. A draft then holds if the head has the target's token: 3 times in 4."""
    target = write_checkpoint(tmp_path / "target")
    config = config_for("eagle3", target, num_speculative_tokens=1)
    llm = LLM(target, speculative_config=config, **SMALL)
    results = llm.generate([[1]], n=4, temperature=1e4, seed=0, max_new_tokens=200, ignore_eos=True)
    drafted, accepted = np.sum(counts_of(results), 0)
    assert accepted / drafted == pytest.approx(0.75, abs=0.06)


def looked_up(tokens, shortest, longest, count):
    for size in range(longest, shortest - 1, -1):
        for start in reversed(range(len(tokens) - size)):
            if tokens[start : start + size] == tokens[-size:]:
                return (tokens[start + size :] * count)[:count]
    return []


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(("shortest", "longest"), [(1, 4), (3, 3)])
def test_ngram_drafts_follow_the_latest_of_the_longest_matches(
    implementation, shortest, longest, tmp_path, rng, monkeypatch
):
    target = write_checkpoint(tmp_path, "float16")
    config = config_for("ngram", target, prompt_lookup_min=shortest, prompt_lookup_max=longest)
    llm = LLM(target, speculative_config=config, kv_cache_tokens=144, **SMALL)
    seen, stem = watch_drafts(llm, monkeypatch), rng.integers(4, size=40).tolist()
    prompts = [[*stem[:shared], 1] for shared in (40, 35, 20, 0, 3)]
    llm.generate(prompts, logit_bias=dict.fromkeys(range(4), 50), temperature=2.0, seed=0, **LONG)

    expected = [
        looked_up(request.tokens[:length].tolist(), shortest, longest, 3) for request, length, _ in seen
    ]
    assert [[draft for draft in drafts if draft >= 0] for _, _, drafts in seen] == expected
    assert {len(drafts) for drafts in expected} == {0, 3}


def test_the_host_knows_whether_an_ngram_draft_would_have_held(rng):
    drafter, tokens = NgramDrafter(2, 4), array("i", rng.integers(1000, 1003, size=200))
    held = [drafter.would_have_held(tokens[:end]) for end in range(2, 200)]
    assert held == [
        looked_up(tokens[: end - 1].tolist(), 2, 4, 1) == [tokens[end - 1]] for end in range(2, 200)
    ]
    assert 20 < sum(held) < 180


@pytest.mark.providers("cpu")
def test_ngram_drafts_pause_without_probes_and_start_again_when_an_answer_repeats(
    implementation, monkeypatch
):
    class Counting(Toy):
        """It counts to 59, again and again."""

        def forward(self, weights, tokens, positions, kv):
            return tokens[:, None] * 1.0, self.layers(weights["layers"], weights["embedding"][tokens], kv)[1]

        def logits(self, weights, hidden):
            return -abs(np.arange(self.vocab_size) - (hidden + 1) % 60)

    config = {"method": "ngram"}
    llm = LLM.from_model(Counting(ALIKE), toy_weights(ALIKE, "float32"), speculative_config=config, **SMALL)
    steps = count_steps(llm, monkeypatch)
    (result,) = llm.generate([[0]], max_new_tokens=180)
    assert result.token_ids == [token % 60 for token in range(1, 181)]
    assert not any(step.kind.drafts for step in steps[30:60])
    assert result.draft_tokens == result.accepted_tokens > 75
