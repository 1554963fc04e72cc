"""The two measures of parity with transformers, which docs/development.md defines."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from infiniops_jax.llama import LLM

NEW_TOKENS = 64
# Summing in another order moves these models' log-probabilities by up to 3e-5.
FLOAT32_TOLERANCE = 2e-4


def load(model, dtype, device="cpu"):
    options = {"dtype": getattr(torch, dtype)}
    if Path(model).is_dir() and "scale_emb" in (
        config := json.loads(Path(model, "config.json").read_bytes())
    ):
        options["config"] = minicpm_as_granite(config)
    return transformers.AutoModelForCausalLM.from_pretrained(model, **options).to(device)


def minicpm_as_granite(config):
    """transformers has no MiniCPM, but its Granite computes the same with these multipliers."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    return transformers.GraniteConfig(
        **{key: value for key, value in config.items() if key not in ("model_type", "architectures")},
        embedding_multiplier=float(config["scale_emb"]),
        residual_multiplier=config["scale_depth"] / layers**0.5,
        attention_multiplier=(hidden // config["num_attention_heads"]) ** -0.5,
        logits_scaling=hidden / config["dim_model_base"],
    )


def device_of(implementation):
    return "cpu" if implementation == "cpu" else "cuda"


def random_prompts(rng, *lengths):
    return [rng.integers(1000, size=length).tolist() for length in lengths]


def generate(model, dtype, implementation, prompts, new_tokens=NEW_TOKENS, **options):
    llm = LLM(model, dtype=dtype, implementation=implementation, prefix_caching=False, **options)
    results = llm.generate(prompts, max_new_tokens=new_tokens, temperature=0, ignore_eos=True)
    assert all(len(result.token_ids) == new_tokens for result in results)
    return results


def assert_same_tokens(reference, prompts, results):
    """For as many tokens as each result has."""
    reference.generation_config.eos_token_id = None
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt])
        theirs = reference.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=len(result.token_ids), **options
        )
        assert result.token_ids == theirs.sequences[0, len(prompt) :].tolist()
        error = abs(torch.cat(theirs.logits).log_softmax(-1).amax(-1).numpy() - result.logprobs).max()
        print(f"{len(prompt)} prompt tokens: log-probabilities differ by up to {error:.1e}")
        assert error <= FLOAT32_TOLERANCE


def score(reference, prompts, results):
    """The reference's log-probabilities of the results' tokens, end to end."""
    scores = []
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor(prompt + result.token_ids, device=reference.device)
        with torch.no_grad():
            logits = reference(tokens[None, :-1], logits_to_keep=len(result.token_ids)).logits[0]
        scores.append(logits.float().log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0].tolist())
    return np.concatenate(scores)


def assert_16_bit_bound(model, dtype, implementation, prompts, results=None):
    """Of the given results, of any lengths, or else of a plain run's."""
    if results is None:
        results = generate(model, dtype, implementation, prompts)
    exact, theirs = (load(model, name, device_of(implementation)) for name in ("float32", dtype))
    assert_as_close(exact, theirs, prompts, results)


def assert_as_close(reference, rival, prompts, results, average=np.mean):
    """The results are about as close to the reference as the rival's scores of them are."""
    exact, theirs = score(reference, prompts, results), score(rival, prompts, results)
    assert exact.size >= 500
    our_error = average(abs(np.concatenate([result.logprobs for result in results]) - exact))
    their_error = average(abs(theirs - exact))
    print(
        f"{average.__name__} error {our_error:.2e}, which is {our_error / their_error:.2f} of transformers'"
    )
    assert our_error <= 1.25 * their_error
