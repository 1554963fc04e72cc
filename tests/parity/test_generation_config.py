"""The defaults from `generation_config.json`, against those that transformers' `generate` uses."""

import json

import pytest
import torch
from measures import FLOAT32_TOLERANCE, load
from models import random_model, tiny_config

from infiniops_jax.llama import LLM

VALUES = {"temperature": 0.6, "top_k": 12, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.5}


@pytest.mark.parametrize(
    ("generation", "own"),
    [
        ({"do_sample": True, **VALUES}, {}),
        ({"do_sample": True, **VALUES}, {"temperature": 1.3}),
        ({"do_sample": True, "top_k": 15, "top_p": 1.5, "min_p": None}, {}),
        ({"do_sample": True, "top_p": 0.0}, {}),
        (VALUES, {}),
    ],
)
def test_the_first_token_has_transformers_distribution(tmp_path, generation, own):
    random_model(tiny_config()).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    prompt = torch.arange(0, 1000, 10)[None]  # So that the penalty reaches some of the best tokens.
    theirs = load(tmp_path, "float32").generate(
        prompt, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **own
    )
    best = theirs.scores[0][0].log_softmax(-1).topk(20)
    expected = dict(zip(best.indices[best.values.isfinite()].tolist(), best.values.tolist(), strict=False))

    llm = LLM(tmp_path, implementation="cpu", logprobs_mode="processed_logprobs")
    (result,) = llm.generate(prompt.tolist(), max_new_tokens=1, top_logprobs=20, **own)
    assert result.top_logprobs[0] == pytest.approx(expected, abs=FLOAT32_TOLERANCE)
