"""Writes a checkpoint into a folder, in the place of any that is there."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from infiniops_jax.checkpoint.files import SHARD_INDEX, SINGLE_FILE, ModelFiles
from infiniops_jax.checkpoint.replace_files import replace_files
from infiniops_jax.checkpoint.tensor_file import list_tensors, write_tensors
from infiniops_jax.checkpoint.tensors import is_inside


def write_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, jax.ShapeDtypeStruct],
    contents: Iterable[np.ndarray],
    other_files: Mapping[str, bytes | None],
) -> None:
    """`contents` gives the values of `tensors`. Of `other_files`, those that are `None` are removed."""
    writers: dict[str, Callable[[BinaryIO], object]] = {
        SINGLE_FILE: partial(write_tensors, tensors=tensors, contents=contents)
    }
    files = {**other_files, "config.json": json_bytes(config)}
    writers |= {name: partial(_write, data) for name, data in files.items() if data is not None}
    stale = [name for name, data in files.items() if data is None]
    replace_files(folder, writers, [*stale, *_weight_files(folder)])


def stored_names(folder: Path) -> list[str]:
    """Of the tensors that `write_checkpoint` would replace."""
    names: list[str] = []
    for filename in {SINGLE_FILE, *_weight_files(folder)}:
        with suppress(FileNotFoundError, ValueError):  # An index, or a file that is absent or damaged.
            names += list_tensors(folder / filename)
    return sorted(set(names))


def json_bytes(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _write(data: bytes, file: BinaryIO) -> None:
    file.write(data)


def _weight_files(folder: Path) -> list[str]:
    """Those of an earlier checkpoint. Some loaders read every safetensors file in a folder."""
    if not folder.is_dir():
        return []
    names: list[Any] = [SHARD_INDEX, *(path.name for path in folder.glob("model-*-of-*.safetensors"))]
    files = ModelFiles(folder)
    with suppress(ValueError), files.settings("config.json") as config:  # A damaged file lists nothing.
        names.append(config.get("transformers_weights"))
    for index in [name for name in names if _is_named(name, ".safetensors.index.json")]:
        with suppress(ValueError), files.settings(index) as settings:
            names += settings.section("weight_map").values()
    return [name for name in names if _is_named(name, (".safetensors", ".safetensors.index.json"))]


def _is_named(name: Any, endings: str | tuple[str, ...]) -> bool:
    return isinstance(name, str) and is_inside(name) and name.endswith(endings)
