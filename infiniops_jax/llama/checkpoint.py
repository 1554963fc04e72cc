"""Named tensors from safetensors files, or drawn at random."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from infiniops_jax.llama.files import ModelFiles, read_json

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

# Tensors by name and shape, to be joined along their first axis.
Parts = dict[str, tuple[int, ...]]


def joined_shape(parts: Parts) -> tuple[int, ...]:
    shapes = list(parts.values())
    return sum(shape[0] for shape in shapes), *shapes[0][1:]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut off: {error}.") from None


class Safetensors:
    """`model.safetensors`, or else the shards that its index lists."""

    def __init__(self, files: ModelFiles) -> None:
        self._model = files.name
        if single := files.find("model.safetensors"):
            with _open(single) as file:
                self._paths = dict.fromkeys(file.keys(), single)
        elif index := files.find("model.safetensors.index.json"):
            shard_of = read_json(index).get("weight_map", {})
            shards = {shard: files.require(shard) for shard in sorted(set(shard_of.values()))}
            self._paths = {name: shards[shard] for name, shard in shard_of.items()}
        else:
            raise FileNotFoundError(f"Found neither model.safetensors nor its index for {files.name!r}.")

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def dtype_of(self, name: str) -> str:
        with self._open_for(name) as (_, dtype):
            return dtype

    def load(self, parts: Parts, dtype: np.dtype, device: Any) -> jax.Array:
        tensors = [self._read(name, shape) for name, shape in parts.items()]
        joined = tensors[0] if len(tensors) == 1 else np.concatenate(tensors)
        return jax.device_put(joined.astype(dtype, copy=False), device).block_until_ready()

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        with self._open_for(name) as (file, _):
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(
                f"By config.json, the tensor {name} must be {list(shape)}, got {list(tensor.shape)}."
            )
        return tensor

    @contextmanager
    def _open_for(self, name: str) -> Iterator[tuple[Any, str]]:
        """The file that holds a tensor, and the tensor's dtype."""
        if name not in self:
            raise ValueError(f"The checkpoint {self._model!r} has no tensor {name}.")
        with _open(self._paths[name]) as file:
            stored = file.get_slice(name).get_dtype()
            if stored not in _DTYPES:
                raise ValueError(f"The tensor {name} must be float32, float16 or bfloat16, got {stored}.")
            yield file, _DTYPES[stored]


class RandomTensors:
    """Any tensor that is asked for, drawn on the device and scaled to keep activations near 1."""

    def __init__(self) -> None:
        self._seeds = itertools.count()

    def __contains__(self, name: str) -> bool:
        return False  # So that tied weights stay tied.

    def dtype_of(self, name: str) -> str:
        return "bfloat16"

    def load(self, parts: Parts, dtype: np.dtype, device: Any) -> jax.Array:
        return _draw(jax.device_put(next(self._seeds), device), joined_shape(parts), dtype)


@partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    values = jax.random.uniform(jax.random.key(seed, impl="rbg"), shape, jnp.float32, -1, 1)
    return (values * (3 / shape[1]) ** 0.5 if len(shape) == 2 else values).astype(dtype)
