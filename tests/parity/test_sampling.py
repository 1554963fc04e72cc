"""The frequencies of `sample`'s tokens, against the distribution of transformers' logits warpers."""

import jax
import numpy as np
import pytest
import torch
import transformers

import infiniops_jax as ops
from support.sampling import assert_frequencies

pytestmark = pytest.mark.providers("cpu", "cuda", "xla")

VOCABULARY, DRAWS = 1000, 20_000


def warped(logits, temperature, top_k, top_p):
    """In the order of `generate`, which also leaves out a warper that is off."""
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(temperature)])
    if top_k:
        warpers.append(transformers.TopKLogitsWarper(top_k))
    if top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(top_p))
    return warpers(None, torch.tensor(logits[None]).double()).softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.6, 0, 1.0), (1.0, 50, 1.0), (1.0, 0, 0.9), (0.7, 20, 0.8), (1.8, 200, 0.3)],
)
def test_frequencies_match_the_warpers(run, normal, temperature, top_k, top_p):
    logits = 2 * normal("float32", VOCABULARY)
    assert len(np.unique(logits)) == VOCABULARY  # transformers keeps every tie of the k-th token.
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    tokens, _ = run(ops.sample, np.tile(logits, (DRAWS, 1)), jax.random.key(0), **options)
    assert_frequencies(tokens, warped(logits, **options))
