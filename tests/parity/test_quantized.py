"""Checkpoints that other packages quantised, against transformers on their dequantised weights."""

import numpy as np
import pytest
from fp8_rounding import round_activations, round_cache
from made_families import FAMILIES, ORIGINAL
from measures import (
    NEW_TOKENS,
    assert_16_bit_bound,
    assert_as_close,
    assert_same_tokens,
    device_of,
    generate,
    load,
    random_prompts,
)
from quantized_models import FORMATS, make_twins
from safetensors.numpy import load_file

from infiniops_jax.llama import LLM
from support.checkpoints import edit_config

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]
on_a_gpu_too = pytest.mark.providers("cpu", "cuda")

NEW = 16
LENGTHS = ORIGINAL + 1, 40, 48, 55, 64, 70, 128, 200
# The format, the family, and the number of devices.
QUICK = [
    ("awq", "qwen2", 2),
    ("gptq-symmetric", "mistral", 1),
    ("gptq-desc-act", "llama", 4),
    ("gptq-v2-desc-act", "phi3", 1),
    ("w4a16", "minicpm", 1),
    ("w4a16-asymmetric", "phi4", 2),
    ("w4a16-ignores", "gemma3", 1),
    ("fp8-tensor", "olmo2", 1),
    ("fp8-channel", "granite", 1),
    ("fp8-block", "llama", 1),
    ("qwen3-fp8", "qwen3", 2),
]
# Each format on each number of devices, with the families in turn.
SPREAD = [
    (name, FAMILIES[(3 * index + turn) % len(FAMILIES)], size)
    for index, name in enumerate(FORMATS)
    for turn, size in enumerate([1, 2, 4])
]


def assert_twins_agree(twins, rng, **options):
    prompts = random_prompts(rng, ORIGINAL + 1, 90)
    results = generate(twins.quantized, "float32", "cpu", prompts, NEW, **options)
    assert len(set(results[0].token_ids + results[1].token_ids)) > 2
    assert_same_tokens(load(twins.dequantized, "float32"), prompts, results)


@pytest.mark.parametrize(
    ("name", "family", "size"),
    QUICK + [pytest.param(*case, marks=pytest.mark.large) for case in SPREAD if case not in QUICK],
)
def test_a_format_gives_the_same_tokens(tmp_path, rng, name, family, size):
    assert_twins_agree(make_twins(name, family, tmp_path), rng, tensor_parallel_size=size)


@pytest.mark.parametrize(
    ("name", "stored_for_zero"), [("gptq", 0), ("gptq-wrapped-zeros", 15), ("gptq-borrowed-zeros", 15)]
)
def test_version_1_of_gptq_stores_zero_points_less_one(tmp_path, rng, name, stored_for_zero):
    first, second = (make_twins(each, "llama", tmp_path / each) for each in (name, "gptq-v2"))
    stored, zeros = (stored_zeros(twins.quantized) for twins in (first, second))
    assert {0, 8, 15} <= set(zeros)
    assert set(stored[zeros == 0]) == {stored_for_zero}
    assert set((zeros - stored)[zeros > 0]) == ({1, 2} if "borrowed" in name else {1})
    assert_twins_agree(first, rng)


def stored_zeros(folder):
    words = load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.qzeros"]
    return (words[..., None] >> np.arange(0, 32, 4) & 15).ravel()


@pytest.mark.large
def test_the_comparison_sees_the_wrong_version_of_gptq(tmp_path, rng):
    twins = make_twins("gptq-v2", "llama", tmp_path)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
    edit_config(twins.quantized, quantization_config=config)
    prompts = random_prompts(rng, 40)
    results = generate(twins.quantized, "float32", "cpu", prompts, NEW)
    with pytest.raises(AssertionError):
        assert_same_tokens(load(twins.dequantized, "float32"), prompts, results)


@pytest.mark.parametrize(
    ("name", "family", "size"),
    [
        ("kv-scales", "qwen3", 1),
        pytest.param("kv-scales", "gemma3", 2, marks=pytest.mark.large),
        pytest.param("kv-scales-by-head", "phi3", 1, marks=pytest.mark.large),
        pytest.param("kv-scales-by-head", "olmo2", 2, marks=pytest.mark.large),
        ("kv-scales-by-head", "llama", 4),
    ],
)
def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, rng, name, family, size):
    twins, prompts = make_twins(name, family, tmp_path), random_prompts(rng, *[4] * 12)
    options = {"kv_cache_dtype": "fp8", "tensor_parallel_size": size, "max_model_len": ORIGINAL}
    results = generate(twins.quantized, "float32", "cpu", prompts, 4, **options)
    reference, differing = round_cache(load(twins.dequantized, "float32"), twins.quantized), 0
    for prompt, result in zip(prompts, results, strict=True):
        try:
            assert_same_tokens(reference, [prompt], [result])
        except AssertionError:
            differing += 1
    # Now and then, float32's own error takes a key or a value to the other side of a rounding
    # boundary. So the requests are short and many. A wrong scale changes every one.
    assert differing <= len(prompts) // 3


@on_a_gpu_too
@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "family", "dtype"),
    [
        ("awq", "qwen2", "float16"),
        ("awq", "gemma3", "bfloat16"),
        ("gptq-symmetric", "mistral", "float16"),
        ("gptq-desc-act", "llama", "bfloat16"),
        ("gptq-v2-desc-act", "phi3", "float16"),
        ("gptq-whole-rows", "olmo2", "bfloat16"),
        ("w4a16", "minicpm", "bfloat16"),
        ("w4a16-asymmetric", "phi4", "float16"),
        ("w4a16-ignores", "granite", "bfloat16"),
        ("fp8-weights-only", "qwen3", "bfloat16"),
    ],
)
def test_a_format_keeps_the_16_bit_bound(implementation, tmp_path, rng, name, family, dtype):
    twins, prompts = make_twins(name, family, tmp_path), random_prompts(rng, *LENGTHS)
    results = generate(twins.quantized, dtype, implementation, prompts)
    assert_16_bit_bound(twins.dequantized, dtype, implementation, prompts, results)


@on_a_gpu_too
@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "family", "dtype"),
    [
        ("fp8-tensor", "llama", "float16"),
        ("fp8-channel", "gemma3", "bfloat16"),
        ("fp8-block", "qwen2", "float16"),
        ("qwen3-fp8", "qwen3", "bfloat16"),
    ],
)
def test_fp8_activations_cost_no_more_than_rounding_them_in_torch(
    implementation, tmp_path, rng, name, family, dtype
):
    twins = make_twins(name, family, tmp_path)
    exact, theirs = (load(twins.dequantized, each, device_of(implementation)) for each in ("float32", dtype))

    def assert_bound(*lengths, **limits):
        llm = LLM(twins.quantized, dtype=dtype, implementation=implementation, prefix_caching=False, **limits)
        prompts = random_prompts(rng, *lengths)
        results = llm.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True)
        assert_as_close(exact, theirs, prompts, results)

    # No step has over 32 rows, even with its padding, so nothing may be rounded.
    assert_bound(*[2, 3, 5, 40] * 2, max_num_seqs=8, max_num_batched_tokens=32)
    round_activations(theirs, twins.quantized, last_rows_left=NEW_TOKENS - 1)
    assert_bound(65, 70, 80, 97, 128, 129, 200, 300)  # The prompts may be, and the decoded tokens may not.


@on_a_gpu_too
@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "family", "dtype"),
    [("kv-scales", "qwen3", "bfloat16"), ("kv-scales-by-head", "llama", "float16")],
)
def test_an_fp8_cache_keeps_the_16_bit_bound(implementation, tmp_path, rng, name, family, dtype):
    twins, prompts = make_twins(name, family, tmp_path), random_prompts(rng, *LENGTHS)
    results = generate(twins.quantized, dtype, implementation, prompts, kv_cache_dtype="fp8")
    exact, theirs = (
        round_cache(load(twins.dequantized, each, device_of(implementation)), twins.quantized)
        for each in ("float32", dtype)
    )
    assert_as_close(exact, theirs, prompts, results)
