import logging

import jax
import pytest
from tokenizers import Tokenizer

from infiniops_jax.llama import LLM
from support.checkpoints import BEGIN, QWEN3, edit_config, write_checkpoint
from support.results import TOLERANCE, assert_greedy, random_prompts

SLIDING = QWEN3 | {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}


@pytest.mark.parametrize("changes", [{"mlp_bias": True}, QWEN3, SLIDING], ids=["llama", "qwen3", "sliding"])
def test_a_batch_of_mixed_lengths_matches_a_plain_model(implementation, tmp_path, rng, changes):
    # The longest prompt takes several chunks, and ends in one that the next prompt begins in.
    dtype, longest = ("float16", 2100) if implementation == "cuda" else ("float32", 600)
    folder, prompts = write_checkpoint(tmp_path, dtype, **changes), random_prompts(rng, 1, longest, 17)
    results = LLM(folder, implementation=implementation).generate(prompts, max_new_tokens=20, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert (len(result.token_ids), result.finish_reason) == (20, "length")
        assert_greedy(folder, prompt, result, TOLERANCE[dtype])


@pytest.mark.attention
@pytest.mark.providers("flash_attn")
def test_flash_attn_does_the_attention_on_pages_of_256(implementation, tmp_path, rng, caplog):
    folder, prompts = write_checkpoint(tmp_path, "float16", head_dim=64), random_prompts(rng, 1, 2100, 250)
    llm = LLM(folder, implementation=implementation)
    with caplog.at_level(logging.DEBUG, "infiniops_jax"):
        results = llm.generate(prompts, max_new_tokens=20, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(folder, prompt, result)
    assert llm._runner.state.caches[0][0].shape[1] == 256
    choices = {message for message in caplog.messages if " runs on the " in message}
    assert {message for message in choices if "flash_attn" in message} == {
        f"flash_attn_{name} runs on the flash_attn provider" for name in ("varlen_func", "with_kvcache")
    }


def test_requests_take_turns_in_a_small_pool_and_stop_at_its_end(checkpoint, rng):
    prompts = random_prompts(rng, 5, 20, 60, 3)
    results = LLM(checkpoint, kv_cache_tokens=64).generate(prompts, max_new_tokens=10, ignore_eos=True)
    assert [len(result.token_ids) for result in results] == [10, 10, 4, 10]
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(checkpoint, prompt, result)


def test_a_request_stops_at_the_end_of_the_context_and_the_others_go_on(checkpoint, rng):
    edit_config(checkpoint, max_position_embeddings=32)
    prompts = random_prompts(rng, 31, 4, 28)
    results = LLM(checkpoint).generate(prompts, max_new_tokens=10, ignore_eos=True)
    assert [(len(r.token_ids), r.finish_reason) for r in results] == [
        (1, "length"),
        (10, "length"),
        (4, "length"),
    ]
    assert_greedy(checkpoint, prompts[1], results[1])


def test_by_default_an_answer_runs_to_an_end_token_or_the_end_of_the_context(checkpoint):
    edit_config(checkpoint, max_position_embeddings=200, eos_token_id=None)
    llm, chat = LLM(checkpoint), [{"role": "user", "content": "Hi"}]
    (result,) = llm.generate([[1, 2, 3]], temperature=9, seed=0)
    assert (len(result.token_ids), result.finish_reason) == (197, "length")
    (answer,) = llm.chat(chat)
    assert len(answer.token_ids) == 200 - len("<user: Hi\nassistant:")
    assert "".join(llm.stream(chat)) == answer.text

    length = next(n for n in range(100, 197) if result.token_ids[n - 1] not in result.token_ids[: n - 1])
    edit_config(checkpoint, eos_token_id=result.token_ids[length - 1])
    (stopped,) = LLM(checkpoint).generate([[1, 2, 3]], temperature=9, seed=0)
    assert (stopped.token_ids, stopped.finish_reason) == (result.token_ids[:length], "stop")


@pytest.mark.parametrize("max_new_tokens", [None, 4000])
def test_short_answers_to_long_requests_take_a_small_pool(checkpoint, rng, max_new_tokens):
    edit_config(checkpoint, eos_token_id=list(range(258)))
    llm = LLM(checkpoint)
    llm.generate([[1]], max_new_tokens=1)
    least_pages = len(llm._runner.state.caches[0][0])
    llm.generate(random_prompts(rng, *[3] * (least_pages // 8)), max_new_tokens=max_new_tokens)
    assert len(llm._runner.state.caches[0][0]) == least_pages


@pytest.mark.parametrize(("name", "dtype"), [("half", "float16"), ("float", "float32")])
def test_dtype_takes_vllms_names(tmp_path, name, dtype):
    weights = LLM(write_checkpoint(tmp_path, "bfloat16"), dtype=name).weights
    assert {leaf.dtype.name for leaf in jax.tree.leaves(weights)} == {dtype}


@pytest.mark.parametrize("model_dtype", ["float16", "float32"])
def test_the_caches_dtype_may_be_given_by_name(tmp_path, rng, model_dtype):
    folder, (prompt,) = write_checkpoint(tmp_path, model_dtype), random_prompts(rng, 20)
    llm = LLM(folder, kv_cache_dtype="float16")
    assert_greedy(folder, prompt, llm.generate([prompt], max_new_tokens=9)[0])
    assert llm._runner.state.caches[0][0].dtype == "float16"


def test_max_model_len_bounds_a_prompt_and_its_answer(checkpoint):
    llm = LLM(checkpoint, max_model_len=10)
    (result,) = llm.generate([[1, 2, 3]], ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason, llm.max_model_len) == (7, "length", 10)
    with pytest.raises(ValueError, match=r"Prompt 0: its 10 tokens leave no room .* context of 10"):
        llm.generate([[1] * 10])
    with pytest.raises(
        ValueError, match="`max_model_len` must be at most the model's context of 4096, got 4097"
    ):
        LLM(checkpoint, max_model_len=4097)


def test_an_end_token_stops_its_request_alone(checkpoint, rng):
    prompts = random_prompts(rng, 9, 12)
    first, second = (
        r.token_ids for r in LLM(checkpoint).generate(prompts, max_new_tokens=12, ignore_eos=True)
    )
    end = next(token for token in first[2:] if token not in second)
    (checkpoint / "generation_config.json").write_text(f'{{"eos_token_id": [{end}]}}')
    results = LLM(checkpoint).generate(prompts, max_new_tokens=12)
    assert [(r.token_ids, r.finish_reason) for r in results] == [
        (first[: first.index(end) + 1], "stop"),
        (second, "length"),
    ]


def test_text_gets_special_tokens_and_a_chat_gets_them_once(checkpoint):
    llm = LLM(checkpoint, prefix_caching=False)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))

    def from_ids(text):
        return llm.generate(
            [[BEGIN, *tokenizer.encode(text, add_special_tokens=False).ids]], max_new_tokens=5
        )

    hello = [{"role": "user", "content": "Hi"}]
    assert llm.generate("Hi", max_new_tokens=5) == from_ids("Hi")
    assert llm.chat(hello, max_new_tokens=5) == from_ids("user: Hi\nassistant:")
    assert llm.chat([hello], chat_template_kwargs={"speaker": "bot"}, max_new_tokens=5) == from_ids(
        "user: Hi\nbot:"
    )


def test_a_stream_adds_up_to_the_text_even_if_another_call_cuts_in(checkpoint):
    llm = LLM(checkpoint, prefix_caching=False)
    (whole,) = llm.generate("Grüße", max_new_tokens=40, ignore_eos=True)
    stream = llm.stream("Grüße", max_new_tokens=40, ignore_eos=True)
    first = next(stream)
    llm.generate("something else", max_new_tokens=64)
    assert first + "".join(stream) == whole.text
    assert len(list(llm.stream("Grüße", max_new_tokens=40, ignore_eos=True))) > 5


def test_the_model_works_after_a_stream_is_dropped(checkpoint):
    llm, chat = LLM(checkpoint, prefix_caching=False), [{"role": "user", "content": "Hi"}]
    before = llm.chat(chat, max_new_tokens=64)
    assert before[0].text.startswith(next(llm.stream(chat)))
    assert llm.chat(chat, max_new_tokens=64) == before


def test_nothing_asked_gives_nothing(checkpoint):
    llm = LLM(checkpoint)
    assert llm.generate([]) == []
    (result,) = llm.generate("Hi", max_new_tokens=0)
    assert (result.token_ids, result.text, result.finish_reason) == ([], "", "length")


@pytest.mark.parametrize(
    ("prompts", "options", "error", "text"),
    [
        (["ok", []], {}, ValueError, "Prompt 1: it is empty"),
        ([[1, 258]], {}, ValueError, "Prompt 0: token ids must be from 0 to 257, got 258"),
        ([[1] * 100], {}, ValueError, "Prompt 0: its 100 tokens leave no room .* KV cache of 100"),
        ([1, 2], {}, ValueError, "Prompt 0: it must be text or a list of token ids, got 1"),
        (["\ud800"], {}, ValueError, "Prompt 0: .*surrogate"),
        (
            "ok",
            {"max_new_tokens": -1},
            ValueError,
            "`max_new_tokens` must be an integer of 0 or more, got -1",
        ),
        ("ok", {"temperature": -1}, ValueError, "`temperature` must be a finite number .* got -1"),
        ("ok", {"temperature": "1"}, ValueError, "`temperature` must be a finite number .* got '1'"),
        ("ok", {"top_p": 0}, ValueError, "`top_p` must be above 0 and at most 1, got 0"),
        ("ok", {"temperature": 1, "seed": [1, 2]}, ValueError, r"`seed` .* the 1 prompts, got \[1, 2\]"),
        ("ok", {"stop": [".", ""]}, ValueError, "`stop` must be .* none empty"),
    ],
)
def test_bad_requests_are_named(checkpoint, prompts, options, error, text):
    with pytest.raises(error, match=text):
        LLM(checkpoint, kv_cache_tokens=100).generate(prompts, **options)


def test_a_chat_template_cannot_leave_its_sandbox(checkpoint):
    (checkpoint / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match=r"chat template refused it.*unsafe"):
        LLM(checkpoint).chat([{"role": "user", "content": "Hi"}])
