"""What is read from `config.json`, and what is refused."""

import numpy as np
import pytest

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.models.config import read_config
from support.checkpoints import CONFIG, edit_json

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOWED = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 7}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.fixture
def read(tmp_path):
    def read(**changes):
        (tmp_path / "config.json").unlink(missing_ok=True)
        edit_json(tmp_path / "config.json", **CONFIG | changes)
        return read_config(ModelFiles(tmp_path))

    return read


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (None, None)),
        ({"max_window_layers": 1}, (None, 7)),
        ({"max_window_layers": 0, "sliding_window": ...}, (4096, 4096)),
        ({"max_window_layers": 0, "sliding_window": 2**40}, (4096, 4096)),
        ({"max_window_layers": 0, "sliding_window": None}, (None, None)),
        ({"max_window_layers": 0, "use_sliding_window": False}, (None, None)),
        ({"max_window_layers": 0, "model_type": "llama"}, (None, None)),
        ({"max_window_layers": 1, "layer_types": [SLIDING, FULL]}, (7, None)),
    ],
)
def test_sliding_layers(read, changes, expected):
    assert read(**WINDOWED | changes).windows == expected


# With theta 500, the 8 pairs turn 163, 75, 34, 16, 7.3, 3.4, 1.5 and 0.7 times in 1024 positions.
@pytest.mark.parametrize(
    ("scaling", "kept", "magnitude"),
    [
        ({"type": "linear", "factor": 4}, [0] * 8, 1),
        (LLAMA3, [1, 1, 1, 1, 1, 0.7839, 0.1804, 0], 1),
        (YARN, [1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0], 1.1386),
        (YARN | {"factor": None, "attention_factor": 2}, [1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0], 2),
        (YARN | {"beta_fast": 20, "beta_slow": 10, "mscale": 2}, [1, 1, 1, 0.5, 0, 0, 0, 0], 1.1386),
        (
            YARN | {"truncate": False, "mscale": 2, "mscale_all_dim": 1},
            [1, 1, 1, 0.7973, 0.5731, 0.3490, 0.1248, 0],
            1.1218,
        ),
    ],
)
def test_scaled_rope_in_both_spellings(read, scaling, kept, magnitude):
    rope, rows, kept = read(rope_scaling=scaling).rope, np.empty((2, 16), np.float32), np.array(kept)
    assert rope == read(rope_theta=..., rope_parameters=scaling | {"rope_theta": 500}).rope
    np.testing.assert_allclose(rope.frequencies * 500 ** (np.arange(8) / 8), kept + (1 - kept) / 4, atol=1e-4)
    rope.fill(rows, 30)
    angles = np.outer([30, 31], rope.frequencies)
    np.testing.assert_allclose(rows, magnitude * np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-4)


@pytest.mark.parametrize("scaling", [YARN, LLAMA3])
def test_where_the_original_context_comes_from(read, scaling):
    key, expected = "original_max_position_embeddings", read(rope_scaling=scaling).rope
    assert read(rope_scaling=scaling | {key: 64}).rope != expected
    assert read(rope_scaling=scaling | {key: 64}, **{key: 1024}).rope == expected
    assert read(rope_scaling=scaling | {key: None}, max_position_embeddings=1024).rope == expected


@pytest.mark.parametrize(
    ("in_config", "in_generation", "expected"),
    [
        (5, ..., {5}),
        ([5, 0], None, {5, 0}),
        (5, [6, 7], {6, 7}),
        (5, 0, {0}),
        (None, ..., set()),
        (..., ..., {2}),
    ],
)
def test_end_tokens(read, tmp_path, in_config, in_generation, expected):
    edit_json(tmp_path / "generation_config.json", eos_token_id=in_generation)
    assert read(eos_token_id=in_config).end_tokens == expected


def test_a_bad_end_token_is_named_with_its_file(read, tmp_path):
    edit_json(tmp_path / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(ValueError, match=r"generation_config.json .*`eos_token_id` must be .* got '</s>'"):
        read()


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LLaMAForCausalLM"]},
        {"rms_norm_eps": "1e-5"},
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": None, "rope_scaling": None, "head_dim": None, "attention_bias": None},
        {"hidden_act": "swish", "rope_theta": 500, "partial_rotary_factor": 1.0, "quantization_config": None},
    ],
)
def test_other_ways_to_say_the_same(read, changes):
    assert read(**changes) == read()


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"model_type": "gpt2"}, "`model_type` must be 'llama' or 'qwen3', got 'gpt2'"),
        (
            {"architectures": ["LlamaForSequenceClassification"]},
            "`architectures` .*ForSequenceClassification",
        ),
        ({"architectures": ["Qwen3ForCausalLM"]}, "`architectures` must be .'LlamaForCausalLM'."),
        ({"hidden_act": "gelu"}, "`hidden_act` must be 'silu', got 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "`per_layer_config`"),
        ({"hidden_size": None}, "`hidden_size` must be a positive integer, got None"),
        ({"num_hidden_layers": True}, "`num_hidden_layers` must be a positive integer, got True"),
        ({"num_key_value_heads": 4}, "`num_attention_heads` must be a multiple of the 4 KV heads, got 6"),
        ({"head_dim": 15}, "`head_dim` must be even, got 15"),
        ({"tie_word_embeddings": "false"}, "`tie_word_embeddings` must be true or false, got 'false'"),
        ({"rms_norm_eps": float("nan")}, "`rms_norm_eps` must be a number of 0 or more, got nan"),
        ({"eos_token_id": [1, "2"]}, "`eos_token_id` must be an integer or a list of integers"),
        ({"torch_dtype": 16}, "`torch_dtype` must be a string, got 16"),
        ({"rope_theta": 0}, "`rope_theta` must be a positive number, got 0"),
        ({"rope_scaling": "linear"}, "`rope_scaling` must be an object, got 'linear'"),
        ({"rope_scaling": {"type": "dynamic"}}, "RoPE kind .* got 'dynamic'"),
        ({"rope_scaling": {"type": None, "factor": 2}}, "RoPE kind .* got None"),
        ({"rope_scaling": {"type": "linear"}}, "`factor` must be a positive number, got None"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "`low_freq_factor` must be .* got None"),
        (
            {"rope_scaling": YARN, "partial_rotary_factor": 0.5},
            "`partial_rotary_factor` must be 1 .* got 0.5",
        ),
        ({"rope_parameters": {FULL: YARN}}, "`rope_parameters` must be one set of values for all layers"),
        (WINDOWED | {"sliding_window": 0}, "`sliding_window` must be a positive integer, got 0"),
        (WINDOWED | {"layer_types": [FULL]}, "`layer_types` must have an entry for each of 2 layers, got 1"),
        (WINDOWED | {"layer_types": [FULL, "linear_attention"]}, "`layer_types` .* got 'linear_attention'"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(read, changes, text):
    with pytest.raises(ValueError, match=f"config.json of .*{text}"):
        read(**changes)


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("hidden_size", 131_072),
        ("intermediate_size", 1_048_576),
        ("num_hidden_layers", 2048),
        ("num_attention_heads", 1024),
        ("head_dim", 4096),
        ("max_position_embeddings", 67_108_864),
    ],
)
def test_each_size_may_reach_its_documented_limit(read, key, limit):
    read(**{"head_dim": 16, key: limit})
    with pytest.raises(ValueError, match=f"`{key}` must be at most {limit:,}, got {limit + 2}"):
        read(**{"head_dim": 16, key: limit + 2})
