"""Published checkpoints, from the command line and in the examples."""

import json

import pytest
import torch
import transformers
from measures import load

from infiniops_jax.llama import LLM
from support import grpo_example

pytestmark = [pytest.mark.large, pytest.mark.providers("cpu")]

QUESTION = "Why is the sky blue? Answer in two sentences."


@pytest.mark.parametrize(
    "name",
    [
        "allenai/OLMo-2-0425-1B-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_a_real_model_answers_with_transformers_tokens(implementation, cli, name):
    options = "--dtype", "float32", "--implementation", implementation, "--max-new-tokens", 48, "--json"
    code, out, err = cli("generate", "--model", name, "--prompt", QUESTION, "--temperature", 0, *options)
    assert code == 0, err
    ours = json.loads(out)
    print(ours["text"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    )
    tokens = torch.tensor([prompt["input_ids"]])
    theirs = load(name, "float32").generate(tokens, max_new_tokens=48, do_sample=False)[0, tokens.shape[1] :]
    assert ours["token_ids"] == theirs.tolist()
    assert ours["text"] == tokenizer.decode(theirs, skip_special_tokens=True)


def test_a_real_draft_model_changes_no_token_and_is_mostly_right(implementation):
    target, draft = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
    config, chat = {"model": draft, "adaptive": False}, [{"role": "user", "content": QUESTION}]
    llms = [LLM(target, dtype="float32", speculative_config=each) for each in (config, None)]
    for temperature in (0, 0.7):
        drafted, plain = (
            llm.chat(chat, max_new_tokens=48, temperature=temperature, seed=0)[0] for llm in llms
        )
        assert drafted.token_ids == plain.token_ids
        assert drafted.accepted_tokens > drafted.draft_tokens / 3


def test_grpo_trains_smollm_on_the_logprobs_that_it_sampled(implementation):
    grpo_example.assert_sampler_and_trainer_agree("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_grpo_halves_smollms_distance_from_the_best_reward(implementation, capsys, monkeypatch):
    first, *_, last = grpo_example.printed_rewards(capsys, monkeypatch)
    assert last > first / 2
