"""The forms that a prompt takes, and `llm.tokenizer`."""

import itertools
from collections import UserDict

import numpy as np
import pytest

from infiniops_jax.llama import LLM, prompts
from support.checkpoints import BEGIN, edit_json, write_checkpoint
from support.made_tokenizers import backend, ids_of, load, user

FEW = {"max_new_tokens": 3}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "float16", eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    return LLM(folder, prefix_caching=False)


def test_the_dict_forms_of_vllm(llm):
    ids, text = {"prompt_token_ids": [1, 2]}, {"prompt": "Hi"}
    assert llm.generate(ids, **FEW) == llm.generate([[1, 2]], **FEW)
    assert llm.generate(text, **FEW) == llm.generate("Hi", **FEW)
    assert llm.generate([text, ids], **FEW) == llm.generate(["Hi", [1, 2]], **FEW)
    assert "".join(llm.stream(ids, **FEW)) == llm.generate(ids, **FEW)[0].text


@pytest.mark.parametrize(
    ("prompt", "error"),
    [
        ({}, r"one key, 'prompt' or 'prompt_token_ids', got the keys \[\]"),
        ({"text": "Hi"}, r"got the keys \['text'\]"),
        (UserDict(input_ids=[1]), r"got the keys \['input_ids'\]"),
        ({"prompt": "Hi", "max_tokens": 1}, r"got the keys \['prompt', 'max_tokens'\]"),
        ({"prompt": "Hi", "prompt_token_ids": [1]}, "one key"),
        (user("Hi"), r"got the keys \['role', 'content'\]"),
        ({"prompt": [1, 2]}, r"'prompt' must be text, got \[1, 2\]"),
        ({"prompt_token_ids": "12"}, "'prompt_token_ids' must be a list of token ids, got '12'"),
    ],
)
def test_other_mappings_are_refused(llm, prompt, error):
    for given in (prompt, [prompt]):
        with pytest.raises(ValueError, match=f"Prompt 0: .*{error}"):
            llm.generate(given, **FEW)


def test_the_tokenizer_gives_what_the_model_runs(llm):
    tokenizer, chat = llm.tokenizer, [user("Hi</s>")]
    assert tokenizer.encode("a</s>") == [BEGIN, 64, 256]
    assert tokenizer.decode(np.array([BEGIN, 64, 256])) == "a"
    ids = tokenizer.apply_chat_template(chat, speaker="bot")
    assert tokenizer.decode(ids) == "user: Hi</s>\nbot:"
    assert llm.chat(chat, chat_template_kwargs={"speaker": "bot"}, **FEW) == llm.generate([ids], **FEW)
    ids = tokenizer.apply_chat_template(chat, continue_final_message=True)
    assert tokenizer.decode(ids) == "user: Hi</s>"
    assert llm.chat(chat, continue_final_message=True, **FEW) == llm.generate([ids], **FEW)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=False)
    assert tokenizer.decode(ids) == "user: Hi</s>\n"


@pytest.mark.parametrize(
    ("method", "argument", "options", "error"),
    [
        ("encode", ["a"], {}, r"`text` must be a string, got \['a'\]"),
        ("decode", [[1]], {}, r"`ids` must be a list of token ids, got \[\[1\]\]"),
        ("decode", [-100], {}, r"`ids` must be a list of token ids, got \[-100\]"),
        ("apply_chat_template", "Hi", {}, "`messages` must be a list of messages with a 'role', got 'Hi'"),
        ("apply_chat_template", [user("Hi")], {"tokenize": False}, "list of ids, got tokenize=False"),
    ],
)
def test_the_tokenizer_names_bad_input(llm, method, argument, options, error):
    with pytest.raises(ValueError, match=error):
        getattr(llm.tokenizer, method)(argument, **options)


def test_the_model_ends_at_the_tokenizers_end_token(llm):
    results = llm.generate([[1, 2]] * 8, temperature=100, seed=0, max_new_tokens=200)
    assert not any(256 in result.token_ids[:-1] for result in results)
    assert any(result.token_ids[-1] == 256 and result.finish_reason == "stop" for result in results)


def test_only_a_new_message_loses_its_first_space(tmp_path, monkeypatch):
    made = backend("prepend")
    load(write_checkpoint(tmp_path, "float16", vocab_size=made.get_vocab_size()), made)
    llm, chat = LLM(tmp_path), [user("Hi"), {"role": "assistant", "content": "red"}]
    tokens = itertools.cycle(ids_of(made, " fox", " ran"))
    monkeypatch.setattr(llm._runner, "launch", lambda *_: None)
    monkeypatch.setattr(llm._runner, "read", lambda: ([next(tokens)], [0.0]))
    assert llm.generate("red", max_new_tokens=2)[0].text == " fox ran"
    assert "".join(llm.stream("red", max_new_tokens=2)) == " fox ran"
    assert llm.chat(chat, continue_final_message=True, max_new_tokens=2)[0].text == " fox ran"
    assert llm.chat(chat[:1], max_new_tokens=2)[0].text == "fox ran"


@pytest.mark.parametrize("unit", [" fox", "<|im_start|>", "<" + "long " * 9 + ">"])
def test_a_long_text_that_just_fits_is_not_refused(tmp_path, unit):
    tokenizer = load(tmp_path, backend("byte level", added=["<" + "long " * 9 + ">"]))
    count = 200_000 // len(unit)
    assert len(prompts.token_ids(unit * count, tokenizer, 999, count + 2)) == count + 1
    with pytest.raises(ValueError, match=f"leave no room: they make more than {count // 2} tokens"):
        prompts.token_ids(unit * count, tokenizer, 999, count // 2)
