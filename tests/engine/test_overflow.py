"""A request whose logits are not finite fails by name, and alone."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax.llama import LLM, GenerationError
from support.checkpoints import write_checkpoint
from support.results import assert_greedy, held_pages

PAGE = list(range(1, 17))


def edited_copy(folder, edit):
    """With a head of its own, so that a bad embedding spoils only the rows that hold its token."""
    write_checkpoint(folder, "float32", tie_word_embeddings=False, head_dim=64)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_nan_token(folder, token):
    return edited_copy(folder, lambda tensors: tensors["model.embed_tokens.weight"][token].fill(np.nan))


def failure(call, *arguments, **options):
    with pytest.raises(GenerationError) as raised:
        call(*arguments, **options)
    return raised.value


@pytest.fixture
def sound(tmp_path):
    return edited_copy(tmp_path / "sound", lambda tensors: None)


def test_an_overflow_in_float16_is_an_error(implementation, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= 5e4

    llm = LLM(edited_copy(tmp_path, enlarge), dtype="float16", implementation=implementation)
    for error in (
        failure(llm.generate, [PAGE]),
        failure(llm.generate, [PAGE], temperature=1, top_k=5),
        failure(llm.chat, [{"role": "user", "content": "Hi"}]),
        failure(list, llm.stream(PAGE)),
    ):
        (result,) = error.results
        assert (result.token_ids, result.text, result.logprobs, result.finish_reason) == ([], "", [], "error")
        assert isinstance(error, RuntimeError)
        assert str(error) == f"Prompt 0: {result.error}"
        assert "logits for new token 1 were not finite" in result.error
        assert "float16" in result.error
    assert pickle.loads(pickle.dumps(error)).results == error.results


def test_a_failed_request_keeps_its_tokens_and_the_others_run_to_their_ends(implementation, tmp_path, sound):
    settings = {"dtype": "float16", "implementation": implementation}
    options = {"max_new_tokens": 12, "ignore_eos": True}
    prompts = [[20, 21], PAGE, [30]]
    before = LLM(sound, **settings).generate(prompts, **options)
    made, others = before[1].token_ids, {*np.concatenate(prompts), *before[0].token_ids, *before[2].token_ids}
    count = next(n for n in range(3, 12) if made[n - 1] not in {*others, *made[: n - 1]})

    llm = LLM(with_nan_token(tmp_path / "bad", made[count - 1]), **settings)
    error = failure(llm.generate, prompts, **options)
    assert [result.finish_reason for result in error.results] == ["length", "error", "length"]
    assert [len(result.token_ids) for result in error.results] == [12, count, 12]
    assert [result.error is None for result in error.results] == [True, False, True]
    assert str(error).startswith(f"Prompt 1: The logits for new token {count + 1} ")
    for prompt, result in zip(prompts, error.results, strict=True):
        assert_greedy(sound, prompt, result)
    assert held_pages(llm) == 0


@pytest.mark.attention
def test_a_failed_request_spoils_no_other(implementation, tmp_path, sound):
    llm = LLM(with_nan_token(tmp_path / "bad", 0), dtype="float16", implementation=implementation)
    options = {"max_new_tokens": 3, "ignore_eos": True}
    page = PAGE * (16 if implementation == "flash_attn" else 1)
    failure(llm.generate, [[*page, 0]], **options)
    # The first shares the failed request's prefix. The second is short, and gets a page full of its NaNs.
    for prompt in ([*page, 9], [9]):
        assert_greedy(sound, prompt, *llm.generate([prompt], **options))

    prompts = [[*page[::-1], last] for last in (0, 8, 9)]
    failed, *results = failure(llm.generate, prompts, **options).results
    assert failed.finish_reason == "error"
    for prompt, result in zip(prompts[1:], results, strict=True):
        assert result.finish_reason == "length"
        assert_greedy(sound, prompt, result)
