"""`LLM`'s sampling options, against the logits processors that transformers' `generate` builds from them."""

import numpy as np
import pytest
import torch
from measures import FLOAT32_TOLERANCE
from models import random_model, tiny_config

from infiniops_jax.llama import LLM
from support.sampling import assert_frequencies

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]

# With so few tokens, an answer soon repeats some, and `top_logprobs` shows most of a distribution.
VOCABULARY, ENDS, NEW_TOKENS, TOP = 24, [2, 9], 12, 20
PROMPT = [3, 17, 5, 17, 11, 20, 6]
BIAS = {4: 1.5, 5: -1.0, 17: 2.0, 8: -np.inf}  # Two are in the prompt, so the penalty's order matters.
EAGER_TO_END = {"logit_bias": dict.fromkeys(ENDS, 6.0)}
PENALTIES = {
    "repetition_penalty": {"repetition_penalty": 1.8},
    "repetition_reward": {"repetition_penalty": 0.6},
    "logit_bias": {"logit_bias": BIAS},
    "min_new_tokens": {"min_new_tokens": 5, **EAGER_TO_END},
    "penalties": {"repetition_penalty": 1.8, "logit_bias": BIAS, "min_new_tokens": 8},
}
FILTERS = {
    "temperature": {"temperature": 0.6},
    "min_p": {"min_p": 0.2},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.7},
    "temperature_top_k_top_p": {"temperature": 1.7, "top_k": 8, "top_p": 0.8},
    # We apply `min_p` before `top_p`, as vLLM does, and transformers after. With `top_k` the two agree.
    "temperature_top_k_min_p": {"temperature": 1.4, "top_k": 8, "min_p": 0.25},
    "everything": {"temperature": 1.5, "top_k": 12, "top_p": 0.9, **PENALTIES["penalties"]},
}


@pytest.fixture(scope="module")
def reference():
    return random_model(tiny_config(vocab_size=VOCABULARY, eos_token_id=ENDS)).eval()


@pytest.fixture(scope="module")
def llm(reference, tmp_path_factory):
    reference.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    small = {"max_num_seqs": 32, "max_num_batched_tokens": 32, "max_model_len": 32, "kv_cache_tokens": 4096}
    return LLM(folder, dtype="float32", implementation="cpu", logprobs_mode="processed_logprobs", **small)


def generate(reference, options, along=None):
    """transformers' tokens, and each step's processed log-probabilities. `along` dictates the tokens."""
    options, prompt, steps = dict(options), torch.tensor([PROMPT]), []
    if bias := options.pop("logit_bias", None):
        options["sequence_bias"] = [[[token], value] for token, value in bias.items()]

    def draw(probabilities, num_samples):
        steps.append(None)
        return torch.tensor([[along[len(steps) - 1]]])

    with pytest.MonkeyPatch.context() as patch:
        if along:
            patch.setattr(torch, "multinomial", draw)
            options = {"top_k": 0, **options}  # Its default is 50.
        output = reference.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=len(along) if along else NEW_TOKENS,
            do_sample=bool(along),
            output_scores=True,
            return_dict_in_generate=True,
            **options,
        )
    return output.sequences[0, len(PROMPT) :].tolist(), torch.cat(output.scores).double().log_softmax(
        -1
    ).numpy()


def assert_same_distributions(result, expected):
    for top, row in zip(result.top_logprobs, expected, strict=True):
        kept = {token: logprob for token, logprob in top.items() if logprob > -np.inf}
        best = {int(token): row[token] for token in np.argsort(-row)[:TOP] if row[token] > -np.inf}
        assert kept == pytest.approx(best, abs=FLOAT32_TOLERANCE)
    chosen = expected[np.arange(len(expected)), result.token_ids]
    np.testing.assert_allclose(result.logprobs, chosen, atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("options", PENALTIES.values(), ids=PENALTIES)
def test_greedy_decoding_gives_the_same_tokens(llm, reference, options):
    (result,) = llm.generate([PROMPT], max_new_tokens=NEW_TOKENS, temperature=0, top_logprobs=TOP, **options)
    tokens, expected = generate(reference, options)
    assert result.token_ids == tokens
    assert_same_distributions(result, expected)
    for name in options:  # Each of them matters here.
        assert tokens != generate(reference, {key: options[key] for key in options.keys() - {name}})[0], name


@pytest.mark.parametrize("options", (PENALTIES | FILTERS).values(), ids=PENALTIES | FILTERS)
def test_each_sampled_token_comes_from_the_same_distribution(llm, reference, options):
    options = {"temperature": 1.0, **options}
    for result in llm.generate([PROMPT], max_new_tokens=NEW_TOKENS, n=3, seed=0, top_logprobs=TOP, **options):
        tokens, expected = generate(reference, options, along=result.token_ids)
        assert result.token_ids == tokens
        assert_same_distributions(result, expected)


@pytest.mark.parametrize("name", ["min_p", "temperature_top_k_top_p", "everything"])
def test_the_draws_have_that_distributions_frequencies(llm, reference, name):
    options = {"temperature": 1.0, **FILTERS[name], "min_new_tokens": 1}
    tokens = [
        each.token_ids[0] for each in llm.generate([PROMPT], max_new_tokens=1, n=2000, seed=0, **options)
    ]
    assert_frequencies(tokens, np.exp(generate(reference, options, along=tokens[:1])[1][0]))
