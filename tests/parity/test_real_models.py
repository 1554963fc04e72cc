"""Published checkpoints, from the command line."""

import json

import pytest
import torch
import transformers
from measures import load

pytestmark = [pytest.mark.large, pytest.mark.providers("cpu")]

QUESTION = "Why is the sky blue? Answer in two sentences."


@pytest.mark.parametrize("name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"])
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
