"""Reads and writes safetensors files. They are never mapped: mapped pages would count as a second copy."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from infiniops_jax.checkpoint.json_text import parse_json

_MAX_HEADER_MIB = 16  # Room for 100,000 tensors.
FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
DTYPES = FORMATS | {"F8_E4M3": "float8_e4m3fn", "I8": "int8", "I32": "int32", "I64": "int64"}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in its file."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    format: str

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(DTYPES[self.format])

    def entry(self, index: int) -> Self:
        """What the tensor has at this index of its first axis."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=self.offset + index * size, shape=self.shape[1:])

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        if array.size:
            self.read_into(array.reshape(self.shape if len(self.shape) == 2 else (-1, 1)), 0, 0)
        return array

    def read_into(self, out: np.ndarray, row: int, column: int) -> None:
        """Fills the matrix `out` with the rectangle that starts there. A vector is one column."""
        dtype, width = self.dtype, self.shape[1] if len(self.shape) == 2 else 1
        direct = out.dtype == dtype and out.flags.c_contiguous
        stored = out if direct else np.empty(out.shape, dtype)
        runs = (stored.reshape(1, -1) if out.shape[1] == width else stored).view(np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for index, run in enumerate(runs):
                offset = self.offset + ((row + index) * width + column) * dtype.itemsize
                while run.size:
                    if not (count := os.preadv(file.fileno(), [run.data], offset)):
                        raise ValueError(f"{self.path} was cut off while {self.name} was being read.")
                    run, offset = run[count:], offset + count
        if not direct:
            out[...] = stored


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
    if _MAX_HEADER_MIB << 20 < length < path.stat().st_size:
        raise ValueError(
            f"The header of {path} may have at most {_MAX_HEADER_MIB} MiB, got {length:,} bytes."
        )
    try:
        with safe_open(path, framework="numpy"):  # It checks the header, but does not give out offsets.
            pass
        with path.open("rb") as file:
            header, start = parse_json(file.read(8 + length)[8:]), file.tell()
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is damaged or cut off: {error}.") from None
    return {
        name: StoredTensor(
            name, path, start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"]
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }


def write_tensors(
    file: BinaryIO, tensors: Mapping[str, jax.ShapeDtypeStruct], contents: Iterable[np.ndarray]
) -> None:
    """`contents` gives the tensors' values in order, in any parts. The library needs them all at once."""
    formats = {dtype: name for name, dtype in FORMATS.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": formats[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Aligns the data.
    file.write(len(text).to_bytes(8, "little") + text)
    for part in contents:
        file.write(np.ascontiguousarray(part).view(np.uint8).data)
        del part  # Before the next one is fetched.
