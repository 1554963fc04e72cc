"""Named tensors from safetensors files, or drawn at random."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint import transfer
from infiniops_jax.checkpoint.files import GPTQ_CONFIG, SHARD_INDEX, SINGLE_FILE, ModelFiles
from infiniops_jax.checkpoint.hub import NotCachedError
from infiniops_jax.checkpoint.shards import Parameter, TensorSlice
from infiniops_jax.checkpoint.tensor_file import DTYPES, FORMATS, StoredTensor, list_tensors

# A model's experts have millions of short rows, and a system call for a part of each would take minutes.
_LEAST_COLUMNS_TO_READ = 1024


class NoSafetensorsError(FileNotFoundError):
    """The checkpoint has its weights in another format, or has none."""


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

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def unused_by(self, slices: Sequence[TensorSlice]) -> set[str]:
        """The names of the other tensors. It refuses the checkpoint unless `load` can read all of these."""
        used = {self.find_floats(each, expert).name for each in slices for expert in range(each.experts or 1)}
        return {name for tensors in self._files.values() for name in tensors} - used

    def dtype_of(self, tensor: TensorSlice) -> str:
        return FORMATS[self.find_floats(tensor).format]

    def are_equal(self, one: TensorSlice, other: TensorSlice) -> bool:
        """Of two whole matrices of one shape."""
        step = max(transfer.BLOCK_BYTES // (8 * one.width), 1)
        for first in one.rows[::step]:
            blocks = np.empty((2, min(step, len(one.rows) - first), one.width), np.float32)
            for tensor, block in zip((one, other), blocks, strict=True):
                self.find_floats(tensor).read_into(block, first, 0)
            if not np.array_equal(*blocks):
                return False
        return True

    def load(self, parameter: Parameter, dtype: np.dtype, devices: Sequence[Any]) -> list[jax.Array]:
        return transfer.build(parameter.shape, dtype, partial(self._fill, parameter), devices)

    def _fill(self, parameter: Parameter, block: np.ndarray, first: int) -> None:
        height, columns = parameter.matrix_shape
        first *= block[0].size // columns  # An entry of the block may be many of the matrix's rows.
        block = block.reshape(-1, columns)
        experts = range(first // height, (first + len(block) - 1) // height + 1)
        for expert, (top, each) in product(experts, parameter.first_rows()):
            start = expert * height + top
            rest = block[max(start - first, 0) :]
            rows = each.rows[max(first - start, 0) :][: len(rest)]
            if rows and each.columns:
                out = rest[: len(rows), : len(each.columns)]
                stored = self.find_floats(each, expert)
                if each.experts and len(each.columns) < min(each.width, _LEAST_COLUMNS_TO_READ):
                    stored.read_into(whole := np.empty((len(rows), each.width), stored.dtype), rows.start, 0)
                    out[...] = whole[:, each.columns.start : each.columns.stop]
                else:
                    stored.read_into(out, rows.start, each.columns.start)

    def format_of(self, name: str) -> str | None:
        """As safetensors names it. `None` if there is no such tensor."""
        return self._stored(name).format if name in self else None

    def is_zero(self, name: str) -> bool:
        tensor = self._stored(name)
        return tensor.format in DTYPES and not tensor.read().astype(np.float32).any()

    def find(self, name: str, formats: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> StoredTensor:
        """The tensor, which must have one of these formats and one of these shapes."""
        tensor = self._stored(name)
        if tensor.format not in formats:
            *others, last = (DTYPES[each] for each in formats)
            need = f"{', '.join(others)} or {last}" if others else last
            raise ValueError(f"The tensor {name} must be {need}, got {tensor.format}.")
        if tensor.shape not in shapes:
            raise ValueError(
                f"By config.json, the tensor {name} must be {list(shapes[0])}, got {list(tensor.shape)}."
            )
        return tensor

    def find_floats(self, wanted: TensorSlice, expert: int = 0) -> StoredTensor:
        """The tensor that the slice is from, or that expert's matrix."""
        name = wanted.name_for(expert)
        if (format := self._stored(name).format) not in FORMATS:
            raise ValueError(
                f"The tensor {name} must be float32, float16 or bfloat16, got {format}. "
                "Quantised tensors need a `quantization_config` that covers them."
            )
        if wanted.is_in_stack:
            return self.find(name, list(FORMATS), [(wanted.experts, *wanted.shape)]).entry(expert)
        return self.find(name, list(FORMATS), [wanted.shape])

    def _stored(self, name: str) -> StoredTensor:
        if name not in self:
            raise ValueError(f"The checkpoint {self.name!r} has no tensor {name}.")
        shard = self._file_of[name]
        if not (tensor := self._files[shard].get(name)):
            raise ValueError(f"The index of {self.name!r} puts {name} in {shard}, which does not have it.")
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
    if filename_of_gptq := _autogptq_file(files):
        return filename_of_gptq
    raise NoSafetensorsError(
        f"Found neither {SINGLE_FILE} nor {SHARD_INDEX} for {files.name!r}. "
        "A pytorch_model.bin is not read, because loading a pickle can run code: convert it to safetensors."
    )


def _autogptq_file(files: ModelFiles) -> str | None:
    """AutoGPTQ names the file after its settings."""
    with suppress(NotCachedError), files.settings(GPTQ_CONFIG) as config:
        usual = f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
        filename = f"{config.text('model_file_base_name') or usual}.safetensors"
        if config and is_inside(filename) and files.find(filename):
            return filename
    return None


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
        first, (height, width) = parameter.slices[0], parameter.matrix_shape
        # A key of 0 is padding.
        rows, columns = np.zeros((parameter.experts or 1, height), np.uint32), np.zeros(width, np.uint32)
        for start, each in parameter.first_rows():
            rows[:, start : start + len(each.rows)] = _part(row_keys(each), each.rows)
        columns[: len(first.columns)] = _part(random_keys("columns", first.width), first.columns)
        bound = (3 / first.width) ** 0.5 if len(first.shape) == 2 else 1.0
        return [
            _draw(*jax.device_put((rows.ravel(), columns, bound), device), parameter.shape, dtype)
            for device in devices
        ]


def random_keys(name: str, length: int) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(name.encode())).integers(1, 1 << 32, length, np.uint32)


def row_keys(tensor: TensorSlice) -> np.ndarray:
    """For all of the tensor's rows: `[experts or 1, rows]`."""
    return random_keys(tensor.name, (tensor.experts or 1) * tensor.shape[0]).reshape(-1, tensor.shape[0])


def _part(keys: np.ndarray, wanted: range) -> np.ndarray:
    return keys[..., wanted.start : wanted.stop]


def uniform(rows: jax.Array, columns: jax.Array, bound: jax.Array | float) -> jax.Array:
    """A float32 within the bound for each pair of keys. XLA makes it one loop with no temporary."""
    bits = rows[:, None] ^ columns[None]
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # From MurmurHash3's finaliser.
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return bits.astype(jnp.int32).astype(jnp.float32) * (bound / 2.0**31)


@partial(jax.jit, static_argnums=(3, 4))
def _draw(
    rows: jax.Array, columns: jax.Array, bound: jax.Array, shape: tuple[int, ...], dtype: np.dtype
) -> jax.Array:
    values = uniform(rows, columns, bound)
    return jnp.where((rows[:, None] > 0) & (columns > 0), values, 0).astype(dtype).reshape(shape)
