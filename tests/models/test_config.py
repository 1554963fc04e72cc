"""What is read from `config.json`, and what is refused."""

import jax
import numpy as np
import pytest

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.models.families import read_model
from support.checkpoints import CONFIG, edit_json

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOWED = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 7}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1, 1, 1, 2, 2, 2, 2],
    "long_factor": [1, 2, 3, 4, 5, 6, 7, 8],
    "original_max_position_embeddings": 64,
}
GEMMA = {"model_type": "gemma3_text", "head_dim": 16, "rope_theta": ...}


@pytest.fixture
def model(tmp_path):
    def read(max_model_len=None, **changes):
        (tmp_path / "config.json").unlink(missing_ok=True)
        edit_json(tmp_path / "config.json", **CONFIG | changes)
        return read_model(ModelFiles(tmp_path), max_model_len=max_model_len)

    return read


@pytest.fixture
def read(model):
    return lambda **changes: model(**changes).config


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
        ({"model_type": "qwen2", "max_window_layers": 1}, (None, 7)),
        ({"model_type": "qwen2", "max_window_layers": 0, "use_sliding_window": ...}, (None, None)),
        ({"model_type": "mistral"}, (7, 7)),
        ({"model_type": "mistral", "sliding_window": ..., "max_position_embeddings": 9000}, (4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None)),
        ({"model_type": "mistral", "layer_types": [FULL, SLIDING]}, (None, 7)),
        ({"model_type": "phi3"}, (7, 7)),
        ({"model_type": "phi3", "sliding_window": ...}, (None, None)),
        ({"model_type": "gemma3_text", "num_hidden_layers": 7}, (7, 7, 7, 7, 7, None, 7)),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 2}, (7, None)),
        ({"model_type": "gemma3_text", "layer_types": [FULL, SLIDING]}, (None, 7)),
    ],
)
def test_sliding_layers(read, changes, expected):
    assert read(**WINDOWED | changes).windows == expected


# With theta 500, the 8 pairs rotate 163, 75, 34, 16, 7.3, 3.4, 1.5 and 0.7 times in 1024 positions.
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
    rope, kept = read(rope_scaling=scaling).ropes[0], np.array(kept)
    assert rope == read(rope_theta=..., rope_parameters=scaling | {"rope_theta": 500}).ropes[0]
    np.testing.assert_allclose(rope.frequencies * 500 ** (np.arange(8) / 8), kept + (1 - kept) / 4, atol=1e-4)
    rows = rope.table(np.array([30, 31]))
    angles = np.outer([30, 31], rope.frequencies)
    np.testing.assert_allclose(rows, magnitude * np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-4)


@pytest.mark.parametrize("scaling", [YARN, LLAMA3])
def test_where_the_original_context_comes_from(read, scaling):
    key, expected = "original_max_position_embeddings", read(rope_scaling=scaling).ropes[0]
    assert read(rope_scaling=scaling | {key: 64}).ropes[0] != expected
    assert read(rope_scaling=scaling | {key: 64}, **{key: 1024}).ropes[0] == expected
    assert read(rope_scaling=scaling | {key: None}, max_position_embeddings=1024).ropes[0] == expected


def test_the_table_is_exact_to_float32_far_into_a_long_context(read, implementation):
    rope = read(head_dim=128, rope_theta=500000).ropes[0]
    positions = np.arange(130_000, 131_072, dtype=np.int32)
    # Training rounds the angles to float32. The cosine must add no error of its own.
    angles = np.outer(positions.astype("f4"), (500000 ** -(np.arange(64) / 64)).astype("f4")).astype("f8")
    expected = np.hstack([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(jax.jit(rope.table)(positions), expected, atol=2.0**-22, rtol=0)


@pytest.mark.parametrize(
    ("max_model_len", "factors", "context"),
    [(None, "long_factor", 4096), (65, "long_factor", 4096), (64, "short_factor", 64)],
)
@pytest.mark.parametrize(("model_type", "kind"), [("llama", "longrope"), ("phi3", "su"), ("phi3", "yarn")])
def test_longrope_chooses_by_the_context_in_use(model, model_type, kind, max_model_len, factors, context):
    scaling = LONGROPE | {"rope_type": None, "type": kind}
    made = model(
        max_model_len, model_type=model_type, rope_scaling=scaling, original_max_position_embeddings=64
    )
    rope = made.config.ropes[0]
    np.testing.assert_allclose(500 ** -(np.arange(8) / 8) / rope.frequencies, LONGROPE[factors])
    assert rope.magnitude == pytest.approx(2**0.5)  # 4096 is 64 times 64.
    assert made.context_length == context


@pytest.mark.parametrize(
    ("changes", "magnitude"), [({"factor": 8}, 1.5**0.5), ({"factor": 0.5}, 1), ({"attention_factor": 3}, 3)]
)
def test_longropes_magnitude_may_be_given(read, changes, magnitude):
    assert read(rope_scaling=LONGROPE | changes).ropes[0].magnitude == pytest.approx(magnitude)


def test_gemma_scales_only_its_full_layers_in_both_spellings(read):
    linear, gemma = {"rope_type": "linear", "factor": 8}, GEMMA | {"sliding_window_pattern": 2}
    local, full = read(**gemma, rope_scaling=linear).ropes
    np.testing.assert_allclose(local.frequencies, 1e4 ** -(np.arange(8) / 8))
    np.testing.assert_allclose(full.frequencies, 1e6 ** -(np.arange(8) / 8) / 8)
    by_type = {FULL: linear | {"rope_theta": 500}, SLIDING: {"rope_theta": 50}}
    older = {"rope_scaling": linear, "rope_theta": 500, "rope_local_base_freq": 50}
    assert (
        read(**gemma, rope_parameters=by_type) == read(**gemma | older) != read(**gemma, rope_scaling=linear)
    )


def test_a_multimodal_gemma_may_leave_out_the_default_sizes(model):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    outer = {"model_type": "gemma3", "eos_token_id": [1, 106], "torch_dtype": "bfloat16", "text_config": text}
    made = model(**dict.fromkeys(CONFIG, ...) | outer, architectures=["Gemma3ForConditionalGeneration"])
    config = made.config
    assert (config.vocabulary, config.heads, config.kv_heads, config.head_size) == (262208, 8, 4, 256)
    assert (config.hidden, config.softmax_scale, config.tied, config.epsilon) == (2560, 1 / 16, True, 1e-6)
    assert (made.metadata.end_tokens, made.metadata.dtype) == ({1, 106}, "bfloat16")


def test_minicpm_needs_no_model_type_and_ties_its_head_by_default(read):
    config = read(
        model_type=..., architectures=["MiniCPMForCausalLM"], tie_word_embeddings=..., dim_model_base=32
    )
    assert (config.tied, config.logit_divisor) == (True, 3)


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
def test_end_tokens(model, tmp_path, in_config, in_generation, expected):
    edit_json(tmp_path / "generation_config.json", eos_token_id=in_generation)
    assert model(eos_token_id=in_config).metadata.end_tokens == expected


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
        ({"model_type": "gpt2"}, "`model_type` must be one of gemma3, .*, qwen3_moe, got 'gpt2'"),
        (
            {"architectures": ["LlamaForSequenceClassification"]},
            "`architectures` .*ForSequenceClassification",
        ),
        ({"architectures": ["Qwen3ForCausalLM"]}, "`architectures` must be .'LlamaForCausalLM'."),
        ({"hidden_act": "gelu"}, "`hidden_act` must be 'silu', got 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "`quant_method`"),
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
        ({"model_type": ...}, "`model_type` must be one of .* got None"),
        ({"is_causal": False}, "`is_causal` must be true"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1]}}, "`long_factor` must be a list of 8 numbers"),
        ({"rope_scaling": LONGROPE | {"short_factor": [0] * 8}}, "`short_factor` must be a positive number"),
        ({"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "`long_mscale` must be absent"),
        ({"rope_scaling": LONGROPE, "original_max_position_embeddings": 1}, "must be 2 or more, got 1"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "`partial_rotary_factor` .* even .* got 0.2"),
        ({"model_type": "phi3", "partial_rotary_factor": 1.5}, "`partial_rotary_factor` .* got 1.5"),
        ({"model_type": "olmo2", "hidden_act": "relu"}, "`hidden_act` must be 'silu', got 'relu'"),
        ({"model_type": "minicpm", "sparse_config": {"topk": 64}}, "`sparse_config` must be absent"),
        ({"model_type": "minicpm", "num_experts": 8}, "`num_experts` must be 0"),
        ({"model_type": "granite", "logits_scaling": 0}, "`logits_scaling` must be a positive number"),
        (
            GEMMA | {"hidden_activation": "gelu"},
            "`hidden_activation` must be 'gelu_pytorch_tanh', got 'gelu'",
        ),
        (GEMMA | {"use_bidirectional_attention": True}, "`use_bidirectional_attention` must be false"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, "`attn_logit_softcapping` must be null"),
        (GEMMA | {"final_logit_softcapping": 30.0}, "`final_logit_softcapping` must be null"),
        (GEMMA | {"rope_parameters": YARN}, "`rope_parameters` must be an object with the keys"),
        (GEMMA | {"architectures": ["Gemma3TextModel"]}, "`architectures` must be .'Gemma3ForCausalLM'."),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {"bits": 4}}, "`quant_method`"),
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
