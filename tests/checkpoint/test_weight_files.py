"""The forms that a checkpoint's tensors come in, and the damage that they meet with."""

import os

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax.checkpoint import transfer
from infiniops_jax.llama import LLM
from support.checkpoints import edit_config, edit_json, load_on, save_as_on_windows, shard, write_checkpoint

SINGLE, INDEX, SHARD = "model.safetensors", "model.safetensors.index.json", "part-1.safetensors"
EMBEDDING, HEAD, LAST = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.down_proj.weight"


def edit_tensors(path, changes):
    tensors = load_file(path) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def assert_loads_as(folder, expected, **options):
    jax.tree.map(np.testing.assert_array_equal, load_on(folder, **options), expected)


def test_shards_with_stale_files_saved_on_windows(checkpoint):
    expected, stale = load_on(checkpoint), {LAST: np.ones((96, 152), np.float16)}
    shard(checkpoint)
    edit_tensors(checkpoint / "part-0.safetensors", stale)
    save_file(stale, checkpoint / "part-2.safetensors")
    (checkpoint / "pytorch_model.bin").write_text("not read")
    save_as_on_windows(checkpoint)
    assert_loads_as(checkpoint, expected)


def test_a_single_file_wins_over_an_index_unless_the_config_names_another(checkpoint):
    expected = load_on(checkpoint)
    edit_json(checkpoint / INDEX, weight_map={LAST: "gone.safetensors"})
    assert_loads_as(checkpoint, expected)
    shard(checkpoint)
    (checkpoint / SINGLE).write_text("stale")
    edit_config(checkpoint, transformers_weights=INDEX)
    assert_loads_as(checkpoint, expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_mixed_dtypes(checkpoint, dtype):
    tensors, stored = load_file(checkpoint / SINGLE), ("float32", "float16", "bfloat16")
    mixed = {name: tensor.astype(stored[index % 3]) for index, (name, tensor) in enumerate(tensors.items())}
    save_file(
        {name: tensor.astype("float32").astype(dtype) for name, tensor in mixed.items()}, checkpoint / SINGLE
    )
    expected = load_on(checkpoint)
    save_file(mixed, checkpoint / SINGLE)
    assert_loads_as(checkpoint, expected, dtype=dtype)


def test_a_tied_head_is_kept_apart_only_if_it_differs(checkpoint, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 20000)
    table = load_file(checkpoint / SINGLE)[EMBEDDING]
    for changes in ({}, {HEAD: table.astype("float32")}, {HEAD: table, EMBEDDING: None}):
        edit_tensors(checkpoint / SINGLE, changes)
        weights = load_on(checkpoint)
        assert weights.head is None
        np.testing.assert_array_equal(weights.embedding, table)
    other = table.copy()
    other[-1, -1] += 1
    edit_tensors(checkpoint / SINGLE, {EMBEDDING: table, HEAD: other})
    weights = load_on(checkpoint)
    np.testing.assert_array_equal([weights.embedding, weights.head], [table, other])


def test_weights_do_not_change_with_their_file(checkpoint):
    weights, path = load_on(checkpoint), checkpoint / SINGLE
    expected = jax.tree.map(np.array, weights)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    jax.tree.map(np.testing.assert_array_equal, weights, expected)


def point_at(filename):
    return lambda path: edit_json(path.with_name(INDEX), weight_map={LAST: filename})


def store(tensor):
    return lambda path: edit_tensors(path, {LAST: tensor})


def leave_a_pickle(path):
    path.with_name(INDEX).rename(path.with_name("pytorch_model.bin"))


@pytest.mark.parametrize(
    ("damage", "error", "text"),
    [
        (os.remove, FileNotFoundError, f"has no {SHARD}"),
        (
            lambda path: os.truncate(path, path.stat().st_size - 1),
            ValueError,
            f"{SHARD} is damaged or cut off",
        ),
        (lambda path: os.truncate(path, 0), ValueError, f"{SHARD} is damaged or cut off"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            ValueError,
            "LFS pointer",
        ),
        (store(None), ValueError, f"puts {LAST} in {SHARD}, which does not have it"),
        (store(np.ones((152, 96), "float16")), ValueError, rf"{LAST} must be \[96, 152\], got \[152, 96\]"),
        (store(np.ones((96, 19), "int32")), ValueError, f"{LAST} must be float32.* got I32. Quantised"),
        (store(np.ones((96, 152), "float8_e4m3fn")), ValueError, f"{LAST} must be float32.* got F8_E4M3"),
        (point_at(f"../model/{SHARD}"), ValueError, f"{INDEX} .* inside the model's folder, got '../model"),
        (lambda path: point_at(str(path))(path), ValueError, "inside the model's folder, got '/"),
        (lambda path: path.with_name(INDEX).write_text("{}"), ValueError, "`weight_map` must be an object"),
        (leave_a_pickle, FileNotFoundError, "pytorch_model.bin is not read"),
    ],
)
def test_damage_is_named_before_any_tensor_is_read(checkpoint, monkeypatch, damage, error, text):
    shard(checkpoint)
    damage(checkpoint / SHARD)
    monkeypatch.delattr(os, "preadv")
    with pytest.raises(error, match=text):
        LLM(checkpoint)


def test_a_file_that_is_cut_off_during_the_read_is_named(checkpoint, monkeypatch):
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: os.truncate(checkpoint / SINGLE, 9000) or read(*args))
    with pytest.raises(ValueError, match=f"{SINGLE} was cut off while"):
        load_on(checkpoint)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.mlp.down_proj.bias",
        "model.layers.0.self_attn.k_norm.weight",
        "model.layers.0.input_layernorm.bias",
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.score.weight",
        "model.embed_positions.weight",
        "model.norm.bias",
        "lm_head.bias",
        "base_model.model.model.layers.0.self_attn.v_proj.lora_B.weight",
        "base_model.model.lm_head.lora_B.weight",
        "layers.0.self_attn.q_proj.bias",
    ],
)
@pytest.mark.parametrize("filename", [SINGLE, SHARD], ids=["single", "not in the index"])
def test_an_unused_tensor_of_the_model_is_named_before_any_is_read(checkpoint, monkeypatch, name, filename):
    if filename == SHARD:
        shard(checkpoint)
    edit_tensors(checkpoint / filename, {name: np.ones(96, "float16")})
    monkeypatch.delattr(os, "preadv")
    with pytest.raises(ValueError, match=f"would not use {name}"):
        LLM(checkpoint)


@pytest.mark.parametrize(
    ("saved", "claimed", "text"),
    [
        (
            {"attention_bias": True},
            {"attention_bias": False},
            r"layers.0.self_attn.q_proj.bias.* and \d more",
        ),
        ({"mlp_bias": True}, {"mlp_bias": False}, "layers.0.mlp.down_proj.bias"),
        (
            {"model_type": "qwen3", "head_dim": 16},
            {"model_type": "llama"},
            "layers.0.self_attn.k_norm.weight",
        ),
        ({}, {"num_hidden_layers": 1}, "layers.1.input_layernorm.weight"),
    ],
)
def test_a_config_that_describes_less_than_is_stored_is_refused(tmp_path, saved, claimed, text):
    shard(write_checkpoint(tmp_path, "float16", **saved))
    edit_config(tmp_path, **claimed)
    with pytest.raises(ValueError, match=f"would not use .*{text}"):
        LLM(tmp_path)


def test_harmless_extras_still_load(checkpoint):
    expected = load_on(checkpoint)
    extras = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.1.self_attn.rotary_emb.cos_cached",
        "model.rotary_emb.original_inv_freq",
        "model.layers.0.mlp._extra_state",
        "rope.freqs",
        "v_head.summary.weight",
        "model.value_head.bias",
        "score.weight",
        "optimizer.step",
        "optimizer.state.model.layers.0.mlp.up_proj.weight.exp_avg",
        "model.norm.weight.exp_avg_sq",
        "model.global_step",
    ]
    edit_tensors(checkpoint / SINGLE, dict.fromkeys(extras, np.ones(3, "int64")))
    assert_loads_as(checkpoint, expected)
