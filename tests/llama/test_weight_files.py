"""The forms that a checkpoint's tensors come in, and the damage that they meet with."""

import json
import os

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax.llama import LLM, transfer
from support.checkpoints import edit_config, edit_json, load_on, save_as_on_windows
from support.hub import NAME, run_without_hub, write_cache

SINGLE, INDEX, SHARD = "model.safetensors", "model.safetensors.index.json", "part-1.safetensors"
EMBEDDING, HEAD, LAST = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.down_proj.weight"


def edit_tensors(path, changes):
    tensors = load_file(path) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def shard(folder):
    tensors = load_file(folder / SINGLE)
    shard_of = {name: SHARD if "layers.1" in name else "part-0.safetensors" for name in tensors}
    for filename in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == filename}, folder / filename)
    edit_json(folder / INDEX, weight_map=shard_of)
    (folder / SINGLE).unlink()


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
        assert weights.head is weights.embedding
        np.testing.assert_array_equal(weights.head, table)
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


@pytest.mark.parametrize("hub", ["offline", "unreachable", "down"])
def test_the_cache_serves_without_the_hub(checkpoint, tmp_path, hub):
    expected = load_file(checkpoint / SINGLE)["model.norm.weight"].tolist()
    shard(checkpoint)
    script = f"""
from infiniops_jax.llama import LLM
print(LLM({NAME!r})._runner.weights.final_norm.tolist())
if {hub != "down"}:  # A hub that is down gets its retries.
    try:
        LLM("someone/other")
    except FileNotFoundError as error:
        print(error)
"""
    lines = run_without_hub(script, write_cache(tmp_path / "cache", checkpoint), hub).splitlines()
    assert json.loads(lines[0]) == expected
    assert hub == "down" or "config.json of 'someone/other' is not in the cache" in lines[1]
