import numpy as np
import pytest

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
    assert LLM(checkpoint, dtype=argument).weights.embedding.dtype == expected


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"model_type": "gpt2"}, "`model_type` must be one of gemma3, .*, qwen3_moe, got 'gpt2'"),
        ({"dtype": "float64"}, "got 'float64'. Pass `dtype`"),
        ({"intermediate_size": 8}, r"gate_proj.weight must be \[8, 96\], got \[152, 96\]"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(checkpoint, changes, text):
    edit_config(checkpoint, **changes)
    with pytest.raises(ValueError, match=text):
        LLM(checkpoint)


def test_weights_that_cannot_fit_name_their_sizes(checkpoint):
    edit_config(checkpoint, vocab_size=10**11)
    with pytest.raises(MemoryError, match=r"need 19200.00 GB .* `vocab_size` of 100000000000"):
        LLM(checkpoint, load_format="dummy")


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
        (
            {"kv_cache_dtype": "int8"},
            ValueError,
            "`kv_cache_dtype` must be one of auto, fp8, .* got 'int8'",
        ),
    ],
)
def test_bad_options_are_named(checkpoint, options, error, text):
    with pytest.raises(error, match=text):
        LLM(checkpoint, **options)


def test_a_missing_provider_is_named(checkpoint, monkeypatch):
    monkeypatch.setattr(providers.FLASH_ATTN, "missing", "this test took it away")
    with pytest.raises(RuntimeError, match="flash_attn provider cannot run here: this test took it away"):
        LLM(checkpoint, implementation="flash_attn")
