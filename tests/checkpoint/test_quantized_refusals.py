"""Schemes that are not supported, and quantised tensors that are damaged."""

import numpy as np
import pytest

from infiniops_jax.checkpoint.quantization import packing, patterns
from infiniops_jax.llama import LLM
from support import quantized_checkpoints as write
from support.checkpoints import CONFIG, edit_config
from support.quantized_checkpoints import DOWN, LAYER, Q, compressed, edit_tensors, write_quantized

INT4 = {"num_bits": 4, "type": "int", "group_size": 128}
INT8, FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
EMBEDDING = {"group_0": {"targets": ["re:.*embed"], "weights": INT4}}


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ("awq", "`quantization_config` must be an object"),
        ({"quant_method": "bitsandbytes"}, "`quant_method` must be 'awq' or .* got 'bitsandbytes'"),
        (write.awq(version="gemv")[0], "`version` must be 'gemm', got 'gemv'"),
        (write.awq(bits=8)[0], "`bits` must be 4, .* got 8"),
        (write.awq(16)[0], "`group_size` must be a multiple of 32, .* got 16"),
        (write.gptq(version="marlin")[0], "`checkpoint_format` .* got 'marlin'"),
        (write.gptq(format="gptq_v2")[0], "`format` must be the same as `checkpoint_format`"),
        (write.gptq(dynamic={".*down": {"bits": 8}})[0], r"for '.\*down' in `dynamic`, `bits` must be 4"),
        (write.gptq(dynamic={"-:(": {}})[0], r"the pattern '\(' of `dynamic` fails with .*missing \)"),
        (write.gptq(meta={"rotation": "hadamard"})[0], "`rotation` must be absent"),
        (write.block_fp8(weight_block_size=[128, 16])[0], r"`weight_block_size` .* got \[128, 16\]"),
        (write.block_fp8(weight_scale_semantics="inverse")[0], "`weight_scale_semantics` must be absent"),
        (write.block_fp8(scale_fmt="ue8m0")[0], "`scale_fmt` .* got 'ue8m0'"),
        (compressed("int-quantized", INT8, INT8), "in the group 'group_0', `weights` .* got int8"),
        (compressed("nvfp4-pack-quantized", FP8 | {"num_bits": 4}), "`weights` .* got float4"),
        (compressed("pack-quantized", INT4, FP8), "`input_activations` must be absent .* got float8"),
        (compressed("float-quantized", FP8, INT8), "`input_activations` .* got int8"),
        (compressed("marlin-24", INT4), "`format` must be 'pack-quantized', got 'marlin-24'"),
        (compressed("pack-quantized", INT4, kv_cache_scheme=INT8), "`kv_cache_scheme` must be"),
        (
            compressed("pack-quantized", INT4, sparsity_config={"format": "sparse-bitmask"}),
            "`sparsity_config`",
        ),
        (compressed("pack-quantized", INT4, transform_config={"config_groups": 1}), "`transform_config`"),
        (compressed("pack-quantized", INT4, config_groups=EMBEDDING), "quantises model.embed_tokens"),
    ],
)
def test_another_scheme_is_refused_before_the_weights_are_looked_for(tmp_path, config, text):
    edit_config(tmp_path, **CONFIG, quantization_config=config)
    with pytest.raises(ValueError, match=f"config.json of .*{text}"):
        LLM(tmp_path)


SLOW = "(.*.*)*x"


@pytest.mark.parametrize(
    ("form", "key"),
    [
        (write.w4a16(ignore=["re:.*head", f"re:{SLOW}"]), "ignore"),
        (write.gptq(dynamic={f"-:{SLOW}": {}}), "dynamic"),
        (write.block_fp8(ignored_layers=[SLOW]), "ignored_layers"),
    ],
)
def test_a_pattern_cannot_hang_the_loader(tmp_path, monkeypatch, form, key):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.2)
    edit_config(tmp_path, **CONFIG, quantization_config=form[0])
    with pytest.raises(ValueError, match=rf"\*x' of `{key}` does not finish within 0.2 seconds"):
        LLM(tmp_path)


def test_the_option_is_refused_for_a_checkpoint_in_another_format(tmp_path):
    edit_config(tmp_path, **CONFIG, quantization_config=write.awq()[0])
    with pytest.raises(ValueError, match=r"`quantization='fp8'` .* already has int4 weights"):
        LLM(tmp_path, quantization="fp8")
    with pytest.raises(ValueError, match=r"one of fp8, int4, got 'awq'. .* needs no option"):
        LLM(tmp_path, quantization="awq")


def with_last(value):
    def change(tensor):
        tensor.reshape(-1)[-1] = value
        return tensor

    return change


AWQ, GPTQ, W4A16, BLOCK = write.awq(), write.gptq(desc_act=True), write.w4a16(), write.block_fp8()
CACHE = write.w4a16(kv_cache_scheme=FP8)
K_SCALE = f"{LAYER}self_attn.k_scale"


@pytest.mark.parametrize(
    ("form", "name", "change", "text"),
    [
        (AWQ, f"{DOWN}.qzeros", None, "has no tensor {}"),
        (AWQ, f"{DOWN}.qweight", np.transpose, r"{} must be \[320, 16\], got \[16, 320\]"),
        (AWQ, f"{DOWN}.qweight", lambda old: old.view(np.float32), "{} must be int32, got F32"),
        (AWQ, f"{DOWN}.scales", lambda old: old[::2], r"{} must be \[10, 128\], got \[5, 128\]"),
        (AWQ, f"{Q}.scales", with_last(np.inf), "{} is damaged: it holds a NaN or an infinity"),
        (
            AWQ,
            f"{DOWN}.weight",
            np.ones((128, 320), np.float16),
            "quantised to int4, but the tensor {} is float16",
        ),
        (AWQ, f"{DOWN}.g_idx", np.zeros(320, np.int32), "would not use {}"),
        (AWQ, f"{DOWN}.bias", np.ones(128, np.float16), "{} must be absent or all zeros"),
        (GPTQ, f"{DOWN}.g_idx", None, "has no tensor {}"),
        (GPTQ, f"{DOWN}.g_idx", with_last(10), "{} is damaged: it must put 32 inputs in each"),
        (GPTQ, f"{DOWN}.g_idx", np.zeros_like, "{} is damaged"),
        (
            GPTQ,
            "lm_head.qweight",
            np.zeros((16, 264), np.int32),
            "lm_head is not quantised, but {} is stored",
        ),
        (write.gptq(), f"{DOWN}.g_idx", np.flip, "{} reorders the inputs, and the config has no `desc_act`"),
        (write.gptq(sym=True), f"{Q}.qzeros", lambda old: old + 0x11111111, "{} must be 8 .* all are 9"),
        (W4A16, f"{DOWN}.weight_shape", np.flip, r"{} must hold \[128, 320\], got \[320, 128\]"),
        (W4A16, f"{DOWN}.weight_zero_point", np.ones((16, 10), np.int32), "{} must be absent .* symmetric"),
        (write.w4a16(symmetric=False), f"{DOWN}.weight_zero_point", None, "has no tensor {}"),
        (BLOCK, f"{DOWN}.weight_scale_inv", None, "has no tensor {}"),
        (BLOCK, f"{Q}.weight_scale_inv", with_last(np.nan), "{} is damaged"),
        (BLOCK, f"{Q}.weight", with_last(np.nan), "{} is damaged: it holds a NaN"),
        (BLOCK, f"{Q}.weight", with_last(-np.nan), "{} is damaged: it holds a NaN"),
        (BLOCK, f"{Q}.weight", lambda old: old.view(np.int8), "{} must be float8_e4m3fn, got I8"),
        (CACHE, K_SCALE, None, "has no tensor {}"),
        (W4A16, K_SCALE, np.float32([0]), "{} must be positive and finite"),
        (W4A16, K_SCALE, np.float32([1, 2, 3]), r"{} must be \[\], got \[3\]"),
    ],
)
def test_a_damaged_or_inconsistent_tensor_is_named(tmp_path, monkeypatch, form, name, change, text):
    folder, _ = write_quantized(tmp_path, form)
    edit_tensors(folder, {name: change})
    monkeypatch.delattr(packing, "_write")  # Each of these is found before anything is packed.
    with pytest.raises(ValueError, match=text.format(name)):
        LLM(folder)
