import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax import providers
from infiniops_jax.llama import LLM
from support.checkpoints import edit_config

PROMPT = [[5, 6, 7]]


def test_dummy_weights_need_only_the_config(checkpoint):
    for path in checkpoint.iterdir():
        if path.name != "config.json":
            path.unlink()
    llm = LLM(checkpoint, load_format="dummy")
    (result,) = llm.generate(PROMPT, max_new_tokens=8, ignore_eos=True)
    assert result.text is None
    assert np.isfinite(result.logprobs).all()
    with pytest.raises(ValueError, match=r"Prompt 0: .* no tokenizer"):
        llm.generate("text")


def test_shards_and_a_config_saved_on_windows_give_the_same_result(checkpoint):
    expected = LLM(checkpoint).generate(PROMPT, max_new_tokens=4)
    tensors = load_file(checkpoint / "model.safetensors")
    (checkpoint / "model.safetensors").rename(checkpoint / "stale.safetensors")
    shard_of = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, checkpoint / shard)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    config = json.dumps(json.loads((checkpoint / "config.json").read_text()), indent=1)
    (checkpoint / "config.json").write_text(config, "utf-8-sig", newline="\r\n")
    assert LLM(checkpoint).generate(PROMPT, max_new_tokens=4) == expected


@pytest.mark.parametrize(
    ("in_config", "argument", "expected"),
    [
        ({}, "auto", "float16"),
        ({"torch_dtype": "float32", "dtype": "bfloat16"}, "auto", "bfloat16"),
        ({}, "float32", "float32"),
    ],
)
def test_the_choice_of_dtype(checkpoint, in_config, argument, expected):
    edit_config(checkpoint, **in_config)
    assert LLM(checkpoint, dtype=argument)._runner.weights.head.dtype == expected


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"model_type": "gpt2"}, "`model_type` must be 'llama' or 'qwen3', got 'gpt2'"),
        ({"hidden_size": None}, "`hidden_size` must be a positive integer, got None"),
        ({"hidden_act": "gelu"}, "`hidden_act` must be 'silu', got 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"type": "dynamic"}}, "RoPE kind .* got 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "`low_freq_factor` must be .* got None"),
        ({"intermediate_size": 8}, r"gate_proj.weight must be \[8, 96\], got \[152, 96\]"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(checkpoint, changes, text):
    edit_config(checkpoint, **changes)
    with pytest.raises(ValueError, match=text):
        LLM(checkpoint)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_is_cut_off_is_named(checkpoint, name):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=name):
        LLM(checkpoint)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"dtype": "int8"}, ValueError, "`dtype` must be one of .* got 'int8'"),
        ({"load_format": "pt"}, ValueError, "`load_format`"),
        ({"implementation": "tpu"}, ValueError, "`implementation`"),
        ({"kv_cache_tokens": 10**12}, MemoryError, "A KV cache of 1000000000000 tokens needs"),
        ({"kv_cache_dtype": "int8"}, ValueError, "`kv_cache_dtype` must be one of auto, fp8, .* got 'int8'"),
    ],
)
def test_bad_options_are_named(checkpoint, options, error, text):
    with pytest.raises(error, match=text):
        LLM(checkpoint, **options)


def test_a_missing_provider_is_named(checkpoint, monkeypatch):
    monkeypatch.setattr(providers.FLASH_ATTN, "missing", "this test took it away")
    with pytest.raises(RuntimeError, match="flash_attn provider cannot run here: this test took it away"):
        LLM(checkpoint, implementation="flash_attn")
