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
from infiniops_jax.checkpoint.shards import Piece, Share
from infiniops_jax.checkpoint.tensor_file import FORMATS, StoredTensor, list_tensors
from infiniops_jax.checkpoint.unused_tensors import refuse_unused


class Safetensors:
    """`model.safetensors`, or else the shards that its index lists."""

    def __init__(self, files: ModelFiles) -> None:
        self._model, filename = files.name, _weights_file(files)
        if filename.endswith(".json"):
            self._file_of = _read_index(files, filename)
            shards = sorted(set(self._file_of.values()))
            self._files = {shard: list_tensors(files.require(shard)) for shard in shards}
        else:
            self._files = {filename: list_tensors(files.require(filename))}
            self._file_of = dict.fromkeys(self._files[filename], filename)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def check(self, pieces: Sequence[Piece]) -> None:
        """Refuses the checkpoint unless `load` can read all of these, and they are its whole model."""
        for piece in pieces:
            self._find(piece)
        stored = {name for tensors in self._files.values() for name in tensors}
        refuse_unused(self._model, stored - {piece.name for piece in pieces})

    def dtype_of(self, piece: Piece) -> str:
        return FORMATS[self._find(piece).format]

    def are_equal(self, one: Piece, other: Piece) -> bool:
        """Of two whole matrices of one shape."""
        step = max(transfer.BLOCK_BYTES // (8 * one.width), 1)
        for first in one.rows[::step]:
            blocks = np.empty((2, min(step, len(one.rows) - first), one.width), np.float32)
            for piece, block in zip((one, other), blocks, strict=True):
                self._find(piece).read_into(block, first, 0)
            if not np.array_equal(*blocks):
                return False
        return True

    def load(self, share: Share, dtype: np.dtype, devices: Sequence[Any]) -> list[jax.Array]:
        return transfer.build(share.shape, dtype, partial(self._fill, share), devices)

    def _fill(self, share: Share, block: np.ndarray, skipped: int) -> None:
        block = block.reshape(len(block), -1)
        for piece in share.pieces:
            rows = piece.rows[skipped:][: len(block)]
            stored = block[: len(rows)][
                : max(piece.shape[0] - rows.start, 0), : max(piece.width - piece.columns.start, 0)
            ]
            if stored.size:
                self._find(piece).read_into(stored, rows.start, piece.columns.start)
            block, skipped = block[len(rows) :], max(skipped - len(piece.rows), 0)

    def _find(self, piece: Piece) -> StoredTensor:
        name = piece.name
        if name not in self:
            raise ValueError(f"The checkpoint {self._model!r} has no tensor {name}.")
        shard = self._file_of[name]
        if not (tensor := self._files[shard].get(name)):
            raise ValueError(f"The index of {self._model!r} puts {name} in {shard}, which does not have it.")
        if tensor.format not in FORMATS:
            raise ValueError(
                f"The tensor {name} must be float32, float16 or bfloat16, got {tensor.format}. "
                "Quantised checkpoints are not supported."
            )
        if tensor.shape != piece.shape:
            raise ValueError(
                f"By config.json, the tensor {name} must be {list(piece.shape)}, got {list(tensor.shape)}."
            )
        return tensor


def _weights_file(files: ModelFiles) -> str:
    with files.settings("config.json") as config:
        if named := config.text("transformers_weights"):
            if not _is_inside(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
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
            if not isinstance(shard, str) or not _is_inside(shard):
                shard_of.refuse(name, "in a file inside the model's folder")
        return shard_of


def _is_inside(filename: str) -> bool:
    """By the name alone, because the files in the hub's cache are links that lead out of their folder."""
    path = PurePath(filename)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


class RandomTensors:
    """Any tensor that is asked for, drawn on the device and scaled to keep activations near 1.

    An element is a hash of its row's key and its column's, so the model is the same however it is cut.
    """

    def __contains__(self, name: str) -> bool:
        return False  # So that tied weights stay tied.

    def check(self, pieces: Sequence[Piece]) -> None:
        """Any pieces can be drawn."""

    def dtype_of(self, piece: Piece) -> str:
        return "bfloat16"

    def are_equal(self, one: Piece, other: Piece) -> bool:
        return one == other

    def load(self, share: Share, dtype: np.dtype, devices: Sequence[Any]) -> list[jax.Array]:
        first = share.pieces[0]
        rows = np.concatenate([_keys(piece.name, piece.shape[0], piece.rows) for piece in share.pieces])
        columns = _keys(f"{first.name} columns", first.width, first.columns)
        bound = (3 / first.width) ** 0.5 if len(first.shape) == 2 else 1.0
        return [
            _draw(*jax.device_put((rows, columns, bound), device), share.shape, dtype) for device in devices
        ]


def _keys(name: str, length: int, span: range) -> np.ndarray:
    """0 marks padding."""
    keys = np.random.default_rng(zlib.crc32(name.encode())).integers(1, 1 << 32, length, np.uint32)
    return np.pad(keys, (0, max(span.stop - length, 0)))[span.start : span.stop]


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
