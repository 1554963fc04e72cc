"""Argument checks, made once at trace time for every provider."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from infiniops_jax._primitive import is_ref, is_tracing, read, with_shape

FLOAT_DTYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.float16, jnp.bfloat16)))
_INT32 = np.iinfo(np.int32)


class Shaped(Protocol):
    """An array or a quantised weight."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...


class Indices(NamedTuple):
    """An index argument: its device array, and its values on the host where they are known."""

    array: jax.Array  # int32. Values beyond it are clamped, so they stay out of range.
    values: np.ndarray | None  # If they can be known without stalling a traced function.


@dataclass(frozen=True)
class Checks:
    """One operator's argument checks. An error names the operator, the argument, the need and what came."""

    operator: str

    def require(self, condition: object, message: str, error: type[Exception] = ValueError) -> None:
        if not condition:
            raise error(f"{self.operator}: {message}.")

    def array(self, name: str, value: Any) -> jax.Array:
        """A Ref is passed on unread, for the operator to use in place: `read` it to compute with it."""
        if is_ref(value):
            return with_shape(value)
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number)
        self.require(is_array, f"`{name}` must be an array, got {type(value).__name__}", TypeError)
        return jnp.asarray(value)

    def floats(self, name: str, value: Any, dtype: DTypeLike | None = None) -> jax.Array:
        """A float array, in `dtype` if that is given. Python scalars take that dtype."""
        array = self.array(name, value)
        if dtype is not None and is_weak(array):
            return array.astype(dtype)
        return self.of_dtype(name, array, FLOAT_DTYPES if dtype is None else [jnp.dtype(dtype)])

    def of_dtype(self, name: str, array: jax.Array, allowed: Sequence[np.dtype]) -> jax.Array:
        if array.dtype not in allowed:  # Printing a dtype is slow, so a good call does not make the message.
            need = " or ".join(map(str, dict.fromkeys(allowed)))
            self.require(False, f"`{name}` must be {need}, got {array.dtype}", TypeError)
        return array

    def indices(self, name: str, value: Any) -> Indices:
        on_host = isinstance(value, np.ndarray | np.generic | numbers.Number)
        array = np.asarray(value) if on_host else read(self.array(name, value))
        is_index = array.dtype in (np.int32, np.int64)
        self.require(is_index, f"`{name}` must be int32 or int64, got {array.dtype}", TypeError)
        readable = on_host or not (isinstance(array, jax.core.Tracer) or is_tracing())
        values = np.asarray(array).astype(np.int64) if readable else None
        if array.dtype == np.int64:
            array = array.clip(_INT32.min, _INT32.max).astype(np.int32)
        return Indices(jnp.asarray(array), values)

    def shape(self, name: str, array: Shaped, expected: Sequence[int | str]) -> None:
        """A string in `expected` names an axis of any size."""
        fits = array.ndim == len(expected) and all(
            isinstance(need, str) or need == size for need, size in zip(expected, array.shape, strict=True)
        )
        self.require(fits, f"`{name}` must be [{', '.join(map(str, expected))}], got {list(array.shape)}")

    def broadcasts(self, name: str, array: jax.Array, target: Sequence[int]) -> None:
        pairs = zip(reversed(array.shape), reversed(target), strict=False)
        fits = array.ndim <= len(target) and all(size in (1, need) for size, need in pairs)
        self.require(fits, f"`{name}` must broadcast to {list(target)}, got {list(array.shape)}")

    def in_range(self, name: str, values: np.ndarray | None, least: int, most: int) -> None:
        if values is not None and (bad := values[(values < least) | (values > most)]).size:
            self.require(False, f"`{name}` must be from {least} to {most}, got {bad[0]}")

    def layer(self, layer: Any, name: str, stacked: Shaped) -> jax.Array | None:
        """The `layer=` operand, for the argument `name`."""
        if layer is None:
            return None
        index = self.indices("layer", layer)
        self.shape("layer", index.array, [])
        self.require(stacked.ndim > 0, f"with `layer`, `{name}` must have a layer axis, got a scalar")
        self.in_range("layer", index.values, 0, stacked.shape[0] - 1)
        return index.array

    def result_dtype(self, preferred: DTypeLike | None, name: str, array: jax.Array) -> np.dtype:
        """What `preferred_element_type` asks for, in a product of the argument `name`."""
        dtype = jnp.dtype(array.dtype if preferred is None else preferred)
        self.require(
            dtype in (array.dtype, jnp.float32),
            f"`preferred_element_type` must be float32 or the dtype of `{name}`, got {dtype}",
            TypeError,
        )
        return dtype

    def static_float(self, name: str, value: Any) -> float:
        return float(self._static(name, value, "iuf", "a number"))

    def static_int(self, name: str, value: Any) -> int:
        return int(self._static(name, value, "iu", "an integer"))

    def static_flag(self, name: str, value: Any) -> bool:
        return bool(self._static(name, value, "biu", "a bool"))

    def _static(self, name: str, value: Any, kinds: str, need: str) -> np.ndarray:
        is_traced = isinstance(value, jax.core.Tracer)
        self.require(not is_traced, f"`{name}` must be static under `jit`, got a traced value", TypeError)
        scalar = np.asarray(value)
        self.require(
            scalar.ndim == 0 and scalar.dtype.kind in kinds,
            f"`{name}` must be {need}, got {value!r}",
            TypeError,
        )
        return scalar


def is_weak(array: jax.Array) -> bool:
    """Whether it came from a Python scalar, and so takes the dtype of the arrays that it meets."""
    return not is_ref(array) and jax.typeof(array).weak_type


def like(array: Any) -> list[jax.ShapeDtypeStruct]:
    """The shape rule of an operator whose one output is as `array` is."""
    return [jax.ShapeDtypeStruct(array.shape, array.dtype)]
