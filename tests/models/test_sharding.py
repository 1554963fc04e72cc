"""What each device holds of a checkpoint."""

import os

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from safetensors.numpy import load_file

from infiniops_jax.checkpoint import transfer
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.engine.devices import AXIS, Devices
from infiniops_jax.models.config import read_config
from infiniops_jax.models.sharding import check_size, local_config
from infiniops_jax.models.weights import build_angles
from support.checkpoints import edit_config, load_on, write_checkpoint

HEADS, HEAD_SIZE = 12, 8
BIASED = {"num_attention_heads": HEADS, "attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1}


def by_rank(array):
    shards = sorted(array.addressable_shards, key=lambda shard: shard.device.id)
    return [np.asarray(shard.data) for shard in shards]


def assert_shares(weights, tensors, size, kv_heads):
    """`tensors` are those of the first layer, by the end of their names."""

    def cut(name, axis=0):
        padding = [(0, -n % size if index == axis else 0) for index, n in enumerate(tensors[name].shape)]
        return np.split(np.pad(tensors[name], padding), size, axis)

    def cut_kv(name):
        parts = np.split(tensors[name], min(size, kv_heads))
        return [part for part in parts for _ in range(size // len(parts))]

    def check(array, spec, *expected):
        assert size == 1 or array.sharding.spec == PartitionSpec(*spec)
        for held, *parts in zip(by_rank(array), *expected, strict=True):
            np.testing.assert_array_equal(held, np.concatenate(parts), strict=True)

    layer = weights.layers[0]
    for index, kind in enumerate(("weight", "bias")):
        check(layer.qkv[index], [AXIS], cut(f"q.{kind}"), cut_kv(f"k.{kind}"), cut_kv(f"v.{kind}"))
        check(layer.gate_up[index], [AXIS], cut(f"gate.{kind}"), cut(f"up.{kind}"))
    for linear, name in ((layer.attention_out, "o"), (layer.down, "down")):
        check(linear.weight, [None, AXIS], cut(f"{name}.weight", axis=1))
        check(linear.bias, [], [tensors[f"{name}.bias"]] * size)
    check(layer.mlp_norm, [], [tensors["post_attention_layernorm.weight"]] * size)
    check(weights.embedding, [], [tensors["embed_tokens.weight"]] * size)
    assert weights.head is weights.embedding


def short_names(folder, dtype):
    return {
        ".".join(name.replace("_proj", "").split(".")[-2:]): tensor.astype(dtype)
        for name, tensor in load_file(folder / "model.safetensors").items()
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("size", "kv_heads", "mlp"),
    [(1, 2, 50), (2, 4, 50), (3, 6, 50), (3, 1, 51), (4, 2, 50), (4, 4, 5), (6, 2, 50), (6, 3, 7)],
)
def test_each_device_holds_its_share(tmp_path, monkeypatch, size, kv_heads, mlp, dtype):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 2000)  # So that blocks end inside and between tensors.
    write_checkpoint(tmp_path, **BIASED, num_key_value_heads=kv_heads, intermediate_size=mlp)
    weights = load_on(tmp_path, size, dtype)
    assert_shares(weights, short_names(tmp_path, dtype), size, kv_heads)
    local, layer = local_config(read_config(ModelFiles(tmp_path)), size), weights.layers[0]
    assert len(layer.qkv.weight) == size * (local.heads + 2 * local.kv_heads) * HEAD_SIZE
    assert layer.down.weight.shape[1] == size * local.mlp


def test_each_device_holds_the_whole_rope_table(checkpoint, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 2000)
    table = build_angles(read_config(ModelFiles(checkpoint)), 100, Devices(jax.devices("cpu")[:3]))
    angles = np.arange(100)[:, None] / 500 ** (np.arange(8) / 8)
    assert table.sharding.spec == PartitionSpec()
    np.testing.assert_allclose(by_rank(table), [np.hstack([np.cos(angles), np.sin(angles)])] * 3, atol=1e-5)


def test_the_way_to_an_accelerator_gives_the_same_shares(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 5000)
    on_host = transfer._build_on_host
    monkeypatch.setattr(
        transfer,
        "_build_on_host",
        lambda shape, *rest: (transfer._build_on_devices if shape[0] > rest[-1] else on_host)(shape, *rest),
    )
    write_checkpoint(tmp_path, **BIASED, intermediate_size=101)
    assert_shares(load_on(tmp_path, 2, "bfloat16"), short_names(tmp_path, "bfloat16"), 2, kv_heads=2)


def test_a_tensor_of_many_blocks_reaches_the_device(tmp_path, monkeypatch, implementation):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 5000)
    write_checkpoint(tmp_path, **BIASED)
    weights = load_on(tmp_path, Devices([jax.device_put(0).device]), "bfloat16")
    assert_shares(weights, short_names(tmp_path, "bfloat16"), 1, kv_heads=2)


def test_a_process_reads_only_the_shares_of_its_own_devices(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, **BIASED, num_key_value_heads=4)
    devices, counts, read = Devices(jax.devices("cpu")[:4]), [], os.preadv
    devices.local = {2: devices.local[2]}
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(read(*args)) or counts[-1])
    # JAX would miss the other three, which do belong to this process.
    monkeypatch.setattr(jax, "make_array_from_single_device_arrays", lambda _, __, arrays: arrays[0])
    weights = load_on(tmp_path, devices)._replace(head=None)
    assert sum(counts) == sum(array.nbytes for array in jax.tree.leaves(weights))
    np.testing.assert_array_equal(
        weights.layers[0].down.weight, short_names(tmp_path, "float32")["down.weight"][:, 76:114]
    )


def test_dummy_weights_are_the_same_model_on_any_number_of_devices(tmp_path):
    write_checkpoint(tmp_path, **BIASED, intermediate_size=50)
    whole = jax.device_get(load_on(tmp_path, 1, "float32", dummy=True))
    layer = whole.layers[0]
    tensors = {"embed_tokens.weight": whole.embedding, "post_attention_layernorm.weight": layer.mlp_norm}
    for index, kind in enumerate(("weight", "bias")):
        parts = *np.split(layer.qkv[index], [96, 112]), *np.split(layer.gate_up[index], 2)
        parts += layer.attention_out[index], layer.down[index]
        names = "q", "k", "v", "gate", "up", "o", "down"
        tensors |= {f"{name}.{kind}": part for name, part in zip(names, parts, strict=True)}
    assert_shares(load_on(tmp_path, 4, "float32", dummy=True), tensors, 4, kv_heads=2)
    # As for independent draws of variance 1 / 96, whose largest is near 1 + (258 / 96) ** 0.5.
    singular_values = np.linalg.svd(whole.embedding, compute_uv=False)
    assert 0.5 < singular_values.min() < singular_values.max() < 2.8


@pytest.mark.parametrize("size", [3, 5, 24])
def test_a_size_that_does_not_fit_the_heads_is_refused(checkpoint, size):
    edit_config(checkpoint, num_attention_heads=12)
    text = f"`tensor_parallel_size` .* 12 query heads.* 2 KV heads: one of 1, 2, 4, 6, 12, got {size}"
    with pytest.raises(ValueError, match=text):
        check_size(read_config(ModelFiles(checkpoint)), size)


def test_weights_that_do_not_fit_one_device_may_fit_two(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, max_position_embeddings=16)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(Devices, "free_bytes", lambda _: size * 0.7)
    with pytest.raises(MemoryError, match="The weights need"):
        load_on(tmp_path, 1)
    load_on(tmp_path, 2)
