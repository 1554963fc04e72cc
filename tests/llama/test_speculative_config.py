"""The keys of `speculative_config`."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from infiniops_jax.llama.speculative_config import SpeculativeConfig

NGRAM, DRAFT = {"method": "ngram"}, {"model": "a/b"}
DEFAULTS = dict.fromkeys(["method", "model", "revision", "quantization", "draft_tensor_parallel_size"])
DEFAULTS |= {"num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4, "adaptive": True}
EVERY_KEY = {"method": "eagle3", "model": Path("b"), "revision": "v2", "quantization": "fp8"}
EVERY_KEY |= {"num_speculative_tokens": 31, "draft_tensor_parallel_size": 2, "adaptive": False}
VLLMS = {"enforce_eager": True, "max_model_len": 2048, "draft_sample_method": "probabilistic"}
VLLMS |= {"parallel_drafting": False, "rejection_sample_method": "standard", "draft_load_config": None}


def lookup(least, most):
    return NGRAM | {"prompt_lookup_min": least, "prompt_lookup_max": most}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (DRAFT, DRAFT),
        (EVERY_KEY, EVERY_KEY),
        (DRAFT | VLLMS | {"method": None, "num_speculative_tokens": None}, DRAFT),
        ({"model": "ngram"}, NGRAM),
        (NGRAM | {"model": "[ngram]"}, NGRAM),
        (lookup(1, np.int64(32)), lookup(1, 32)),
        (lookup(None, 7), lookup(7, 7)),
        (lookup(5, None), lookup(5, 5)),
    ],
)
def test_what_a_mapping_means(given, expected):
    before = dict(given)
    assert asdict(SpeculativeConfig.of(given)) == DEFAULTS | expected
    assert given == before


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({}, "`model` must be a draft's name on the hub or its folder, unless `method` is 'ngram', got None"),
        ({"method": "eagle", "model": "ngram"}, "`model` must be"),
        ({"model": ""}, "`model` must be"),
        ({"model": ["a/b"]}, "`model` must be"),
        ({"method": "medusa"}, "`method` must be one of ngram, draft_model, eagle, eagle3, got 'medusa'"),
        (NGRAM | DRAFT, "`model` must be absent with the method 'ngram'"),
        (NGRAM | {"num_speculative_tokens": 0}, "`num_speculative_tokens` must be .* from 1 to 31, got 0"),
        (NGRAM | {"num_speculative_tokens": 32}, "got 32"),
        (NGRAM | {"num_speculative_tokens": True}, "got True"),
        (NGRAM | {"num_speculative_tokens": "3"}, "got '3'"),
        (lookup(1, 33), "`prompt_lookup_max` must be an integer from 1 to 32, got 33"),
        (lookup(3, 2), "`prompt_lookup_min` must be at most `prompt_lookup_max`, which is 2, got 3"),
        (DRAFT | {"prompt_lookup_max": 4}, "`prompt_lookup_max` must be absent unless `method` is 'ngram'"),
        (
            DRAFT | {"draft_tensor_parallel_size": 0},
            "`draft_tensor_parallel_size` must be a positive integer",
        ),
        (DRAFT | {"tensor_parallel_size": 2}, "the key for a draft is `draft_tensor_parallel_size`"),
        (DRAFT | {"quantization": "awq"}, "`quantization` must be one of fp8, int4, or absent"),
        (DRAFT | {"revision": 7}, "`revision` must be"),
        (DRAFT | {"adaptive": "false"}, "`adaptive` must be true or false, got 'false'"),
        (DRAFT | {"parallel_drafting": True}, "`parallel_drafting` must be False, because"),
        (DRAFT | {"rejection_sample_method": "synthetic"}, "must be 'standard' or 'block', because"),
        (DRAFT | {"num_spec_tokens": 2}, "no key 'num_spec_tokens'. Did you mean 'num_speculative_tokens'"),
        (DRAFT | {7: 2}, "no key 7. Its keys are method, model, "),
    ],
)
def test_a_bad_key_is_named(given, text):
    with pytest.raises(ValueError, match=text):
        SpeculativeConfig.of(given)


def test_it_must_be_a_mapping():
    with pytest.raises(TypeError, match=r"must be a dict .* got 'ngram'"):
        SpeculativeConfig.of("ngram")
