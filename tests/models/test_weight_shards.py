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
from infiniops_jax.models.families import read_model
from infiniops_jax.models.sharding import check_size
from support.checkpoints import edit_config, load_on, write_checkpoint

BIASED = {"num_attention_heads": 12, "attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1}


def by_rank(array):
    shards = sorted(array.addressable_shards, key=lambda shard: shard.device.id)
    return [np.asarray(shard.data) for shard in shards]


def assert_shards(weights, tensors, size, kv_heads):
    """`tensors` are those of the first layer, by the end of their names."""

    def split(name, axis=0):
        padding = [(0, -n % size if index == axis else 0) for index, n in enumerate(tensors[name].shape)]
        return np.split(np.pad(tensors[name], padding), size, axis)

    def check(array, spec, expected):
        assert size == 1 or array.sharding.spec == PartitionSpec(*spec)
        for held, part in zip(by_rank(array), expected, strict=True):
            np.testing.assert_array_equal(held, part, strict=True)

    layer = weights.layers[0]
    for index, kind in enumerate(("weight", "bias")):
        gate_up = list(zip(split(f"gate.{kind}"), split(f"up.{kind}"), strict=True))
        if size == 1:
            check(layer.qkv[index], [], [np.concatenate([tensors[f"{name}.{kind}"] for name in "qkv"])])
            check(layer.gate_up[index], [], map(np.concatenate, gate_up))
            continue
        check(layer.gate_up[index], [None, AXIS], map(np.stack, gate_up))
        for name, linear in zip("qkv", layer.qkv, strict=True):
            if name == "q" or size <= kv_heads:
                check(linear[index], [AXIS], split(f"{name}.{kind}"))
            else:
                check(linear[index], [], [tensors[f"{name}.{kind}"]] * size)
    for linear, name in ((layer.attention_out, "o"), (layer.down, "down")):
        check(linear.weight, [None, AXIS], split(f"{name}.weight", axis=1))
        check(linear.bias, [], [tensors[f"{name}.bias"]] * size)
    check(layer.mlp_norm, [], [tensors["post_attention_layernorm.weight"]] * size)
    check(weights.embedding, [], [tensors["embed_tokens.weight"]] * size)
    assert weights.head is None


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
def test_each_device_holds_its_shard(tmp_path, monkeypatch, size, kv_heads, mlp, dtype):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 2000)  # So that blocks end inside and between tensors.
    write_checkpoint(tmp_path, **BIASED, num_key_value_heads=kv_heads, intermediate_size=mlp)
    weights = load_on(tmp_path, size, dtype)
    assert_shards(weights, short_names(tmp_path, dtype), size, kv_heads)
    for array in jax.tree.leaves(weights):
        np.testing.assert_array_equal(transfer.fetch(array), array, strict=True)


def test_the_way_to_an_accelerator_gives_the_same_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 5000)
    on_host = transfer._build_on_host

    def as_on_a_gpu(shape, dtype, *rest):
        axis, step = transfer._blocks(shape, dtype)
        return (transfer._build_on_devices if shape[axis] > step else on_host)(shape, dtype, *rest)

    monkeypatch.setattr(transfer, "_build_on_host", as_on_a_gpu)
    write_checkpoint(tmp_path, **BIASED, intermediate_size=101)
    assert_shards(load_on(tmp_path, 2, "bfloat16"), short_names(tmp_path, "bfloat16"), 2, kv_heads=2)


def test_a_tensor_of_many_blocks_reaches_the_device(tmp_path, monkeypatch, implementation):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 5000)
    write_checkpoint(tmp_path, **BIASED)
    weights = load_on(tmp_path, Devices([jax.device_put(0).device]), "bfloat16")
    assert_shards(weights, short_names(tmp_path, "bfloat16"), 1, kv_heads=2)


def test_a_process_reads_only_the_shards_of_its_own_devices(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, **BIASED, num_key_value_heads=4)
    devices, counts, read = Devices(jax.devices("cpu")[:4]), [], os.preadv
    devices.local = {2: devices.local[2]}
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(read(*args)) or counts[-1])
    # JAX would miss the other three, which do belong to this process.
    monkeypatch.setattr(jax, "make_array_from_single_device_arrays", lambda _, __, arrays: arrays[0])
    weights = load_on(tmp_path, devices)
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
    assert_shards(load_on(tmp_path, 4, "float32", dummy=True), tensors, 4, kv_heads=2)
    # As for independent draws of variance 1 / 96, whose largest is near 1 + (258 / 96) ** 0.5.
    singular_values = np.linalg.svd(whole.embedding, compute_uv=False)
    assert 0.5 < singular_values.min() < singular_values.max() < 2.8


@pytest.mark.parametrize("size", [3, 5, 24])
def test_a_size_that_does_not_fit_the_heads_is_refused(checkpoint, size):
    edit_config(checkpoint, num_attention_heads=12)
    text = f"`tensor_parallel_size` .* 12 query heads.* 2 KV heads: one of 1, 2, 4, 6, 12, got {size}"
    with pytest.raises(ValueError, match=text):
        check_size(read_model(ModelFiles(checkpoint)).config, size)


def test_weights_that_do_not_fit_one_device_may_fit_two(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, max_position_embeddings=16)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(Devices, "free_bytes", lambda _: size * 0.7)
    with pytest.raises(MemoryError, match="The weights need"):
        load_on(tmp_path, 1)
    load_on(tmp_path, 2)
