"""Named tensors from safetensors files, or drawn at random."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint import transfer
from infiniops_jax.checkpoint.files import SHARD_INDEX, SINGLE_FILE, ModelFiles
from infiniops_jax.checkpoint.shards import Parameter, TensorSlice
from infiniops_jax.checkpoint.tensor_file import FORMATS, StoredTensor, list_tensors


class Safetensors:
    """A checkpoint's tensors: those of `model.safetensors`, or else of the shards that its index lists."""

    def __init__(self, files: ModelFiles) -> None:
        self.name, filename = files.name, _weights_file(files)
        if filename.endswith(".json"):
            self._file_of = _read_index(files, filename)
            shards = sorted(set(self._file_of.values()))
            self._files = {shard: list_tensors(files.require(shard)) for shard in shards}
        else:
            self._files = {filename: list_tensors(files.require(filename))}
            self._file_of = dict.fromkeys(self._files[filename], filename)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def unused_by(self, slices: Sequence[TensorSlice]) -> set[str]:
        """The names of the other tensors. It refuses the checkpoint unless `load` can read all of these."""
        for each in slices:
            self._find(each)
        return {name for tensors in self._files.values() for name in tensors} - {each.name for each in slices}

    def dtype_of(self, tensor: TensorSlice) -> str:
        return FORMATS[self._find(tensor).format]

    def are_equal(self, one: TensorSlice, other: TensorSlice) -> bool:
        """Of two whole matrices of one shape."""
        step = max(transfer.BLOCK_BYTES // (8 * one.width), 1)
        for first in one.rows[::step]:
            blocks = np.empty((2, min(step, len(one.rows) - first), one.width), np.float32)
            for tensor, block in zip((one, other), blocks, strict=True):
                self._find(tensor).read_into(block, first, 0)
            if not np.array_equal(*blocks):
                return False
        return True

    def load(self, parameter: Parameter, dtype: np.dtype, devices: Sequence[Any]) -> list[jax.Array]:
        return transfer.build(parameter.shape, dtype, partial(self._fill, parameter), devices)

    def _fill(self, parameter: Parameter, block: np.ndarray, first: int) -> None:
        columns = parameter.matrix_shape[1]
        first *= block[0].size // columns  # Each row of a stack of vectors is many of the matrix's.
        block = block.reshape(-1, columns)
        for start, each in parameter.first_rows():
            rest = block[max(start - first, 0) :]
            rows = each.rows[max(first - start, 0) :][: len(rest)]
            if rows and each.columns:
                out = rest[: len(rows), : len(each.columns)]
                self._find(each).read_into(out, rows.start, each.columns.start)

    def _find(self, wanted: TensorSlice) -> StoredTensor:
        name = wanted.name
        if name not in self:
            raise ValueError(f"The checkpoint {self.name!r} has no tensor {name}.")
        shard = self._file_of[name]
        if not (tensor := self._files[shard].get(name)):
            raise ValueError(f"The index of {self.name!r} puts {name} in {shard}, which does not have it.")
        if tensor.format not in FORMATS:
            raise ValueError(
                f"The tensor {name} must be float32, float16 or bfloat16, got {tensor.format}. "
                "Quantised checkpoints are not supported."
            )
        if tensor.shape != wanted.shape:
            raise ValueError(
                f"By config.json, the tensor {name} must be {list(wanted.shape)}, got {list(tensor.shape)}."
            )
        return tensor


def _weights_file(files: ModelFiles) -> str:
    with files.settings("config.json") as config:
        if named := config.text("transformers_weights"):
            if not is_inside(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
                config.refuse("transformers_weights", "a safetensors file or index inside the model's folder")
            return named
    for filename in (SINGLE_FILE, SHARD_INDEX):
        if files.find(filename):
            return filename
    raise FileNotFoundError(
        f"Found neither {SINGLE_FILE} nor {SHARD_INDEX} for {files.name!r}. "
        "A pytorch_model.bin is not read, because loading a pickle can run code: convert it to safetensors."
    )


def _read_index(files: ModelFiles, filename: str) -> dict[str, str]:
    with files.settings(filename, required=True) as index:
        if not (shard_of := index.section("weight_map")):
            index.refuse("weight_map", "an object that gives each tensor's file")
        for name, shard in shard_of.items():
            if not isinstance(shard, str) or not is_inside(shard):
                shard_of.refuse(name, "in a file inside the model's folder")
        return shard_of


def is_inside(filename: str) -> bool:
    """By the name alone, because the files in the hub's cache are links that lead out of their folder."""
    path = PurePath(filename)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


class RandomTensors:
    """A stand-in for a checkpoint. It draws any tensor on the device, scaled to keep activations near 1.

    An element is a hash of its row's key and its column's, so the model is the same however it is sharded.
    """

    name = "dummy"

    def __contains__(self, name: str) -> bool:
        return False  # So that tied weights stay tied.

    def unused_by(self, slices: Sequence[TensorSlice]) -> set[str]:
        return set()

    def dtype_of(self, tensor: TensorSlice) -> str:
        return "bfloat16"

    def are_equal(self, one: TensorSlice, other: TensorSlice) -> bool:
        return one == other

    def load(self, parameter: Parameter, dtype: np.dtype, devices: Sequence[Any]) -> list[jax.Array]:
        first = parameter.slices[0]
        rows, columns = (np.zeros(length, np.uint32) for length in parameter.matrix_shape)  # 0 is padding.
        for start, each in parameter.first_rows():
            rows[start : start + len(each.rows)] = _keys(each.name, each.shape[0], each.rows)
        columns[: len(first.columns)] = _keys("columns", first.width, first.columns)
        bound = (3 / first.width) ** 0.5 if len(first.shape) == 2 else 1.0
        return [
            _draw(*jax.device_put((rows, columns, bound), device), parameter.shape, dtype)
            for device in devices
        ]


def _keys(name: str, length: int, wanted: range) -> np.ndarray:
    keys = np.random.default_rng(zlib.crc32(name.encode())).integers(1, 1 << 32, length, np.uint32)
    return keys[wanted.start : wanted.stop]


@partial(jax.jit, static_argnums=(3, 4))
def _draw(
    rows: jax.Array, columns: jax.Array, bound: jax.Array, shape: tuple[int, ...], dtype: np.dtype
) -> jax.Array:
    """Element by element, so that XLA makes it one loop with no temporary."""
    bits = rows[:, None] ^ columns
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # From MurmurHash3's finaliser.
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    values = bits.astype(jnp.int32).astype(jnp.float32) * (bound / 2.0**31)
    return jnp.where((rows[:, None] > 0) & (columns > 0), values, 0).astype(dtype).reshape(shape)
