"""The tensors in which each format stores a quantised module, checked and read.

A word is an int32 of eight 4-bit values, the first in its lowest bits. With N outputs, K inputs and G groups:

    AWQ     qweight [K, N/8]          qzeros [G, N/8]              scales [G, N]
    GPTQ    qweight [K/8, N]          qzeros [G, N/8]              scales [G, N]        g_idx [K]
    packed  weight_packed [N, K/8]    weight_zero_point [N/8, G]   weight_scale [N, G]  weight_g_idx [K]
    fp8     weight [N, K]                                          weight_scale or weight_scale_inv
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint.quantization.matrix import Matrix, Parts, ReadRows, as_index, ceil_div
from infiniops_jax.checkpoint.quantization.scheme import Readings, Scheme
from infiniops_jax.checkpoint.tensor_file import FORMATS, StoredTensor
from infiniops_jax.checkpoint.tensors import Safetensors
from infiniops_jax.ops._packing import DEFAULT_ZERO

_NATURAL = np.arange(0, 32, 4, dtype=np.uint32)  # The shift of each of a word's values.
_AWQ = _NATURAL[[0, 4, 1, 5, 2, 6, 3, 7]]  # Its words hold the columns 0, 2, 4, 6, 1, 3, 5, 7.
_WORDS, _INDICES, _FP8 = ("I32",), ("I32", "I64"), ("F8_E4M3",)


def stored_matrix(
    tensors: Safetensors, module: str, shape: tuple[int, ...], readings: Readings, has_bias: bool
) -> Matrix | None:
    """`None` if the module has a plain weight. It reads only the small tensors that decide the layout."""
    is_plain = tensors.format_of(f"{module}.weight") in FORMATS
    scheme = None if is_plain and None in readings else next(filter(None, readings), None)
    if scheme is None:
        for name in (f"{module}.qweight", f"{module}.weight_packed"):
            if name in tensors:
                raise ValueError(
                    f"By the quantisation config, {module} is not quantised, but {name} is stored."
                )
        return None
    if is_plain:
        raise ValueError(
            f"By the quantisation config, {module} is quantised to {scheme.format}, but the tensor "
            f"{module}.weight is {FORMATS[tensors.format_of(f'{module}.weight') or '']}."
        )
    return StoredModule(tensors, module, shape, scheme).matrix(has_bias)


class StoredModule:
    """Finds one module's tensors, and remembers which it has accounted for."""

    def __init__(self, tensors: Safetensors, name: str, shape: tuple[int, ...], scheme: Scheme) -> None:
        self._tensors, self._name, self._scheme = tensors, name, scheme
        self._rows, self._columns = shape
        self._groups = ceil_div(self._columns, scheme.group_size)
        self._used: set[str] = set()

    def matrix(self, has_bias: bool) -> Matrix:
        if not has_bias:  # AutoGPTQ gives every module one.
            self._allow_zeros("bias", "config.json gives the module no bias")
        readers = {"awq": self._awq, "packed": self._packed, "fp8": self._fp8}
        return readers.get(self._scheme.layout, self._gptq)()

    def _awq(self) -> Matrix:
        if self._rows % 8:
            raise ValueError(f"AWQ cannot store {self._name}.qweight for {self._rows} outputs.")
        words = self._find("qweight", _WORDS, (self._columns, self._rows // 8))
        zeros = self._find("qzeros", _WORDS, (self._groups, self._rows // 8))
        scales = self._find("scales", FORMATS, (self._groups, self._rows))

        def open_values() -> ReadRows:
            array = words.read()
            return lambda rows: array[:, rows[0] // 8 :][:, : len(rows) // 8]

        def read_zeros() -> np.ndarray:
            return _unpack(zeros.read(), _AWQ).T

        return self._matrix(open_values, _decode_awq, scales, np.transpose, read_zeros, row_multiple=8)

    def _gptq(self) -> Matrix:
        layout = self._scheme.layout
        words = self._find("qweight", _WORDS, (ceil_div(self._columns, 8), self._rows))
        zeros = self._find("qzeros", _WORDS, (self._groups, ceil_div(self._rows, 8)))
        scales = self._find("scales", FORMATS, (self._groups, self._rows))

        def open_values() -> ReadRows:
            array = words.read()
            return lambda rows: array[:, as_index(rows)]

        def read_zeros() -> np.ndarray:
            stored = zeros.read().view(np.uint32)
            if layout == "gptq_borrowing":
                stored += np.uint32(0x11111111)
            points = _unpack(stored, _NATURAL)[:, : self._rows].T
            points = (points + 1) % 16 if layout == "gptq" else points
            if self._scheme.is_symmetric and points.min() == points.max() != DEFAULT_ZERO:
                raise ValueError(
                    f"The zero points in {zeros.name} must be 8 for symmetric weights, and all are "
                    f"{points.min()}. The config's `checkpoint_format` may name the wrong version of GPTQ."
                )
            return points

        order = self._order("g_idx", "desc_act")
        return self._matrix(open_values, _decode_gptq, scales, np.transpose, read_zeros, order=order)

    def _packed(self) -> Matrix:
        words = self._find("weight_packed", _WORDS, (self._rows, ceil_div(self._columns, 8)))
        scales = self._find("weight_scale", FORMATS, (self._rows, self._groups))
        expected = self._recorded_shape()
        recorded = self._find("weight_shape", _INDICES, (len(expected),))
        if (shape := recorded.read().tolist()) != expected:
            raise ValueError(f"By config.json, the tensor {recorded.name} must hold {expected}, got {shape}.")

        def open_values() -> ReadRows:
            array = words.read()
            return lambda rows: array[as_index(rows)]

        order = self._order("weight_g_idx", "actorder")
        return self._matrix(
            open_values, _decode_packed, scales, np.asarray, self._packed_zeros(), order=order
        )

    def _recorded_shape(self) -> list[int]:
        return [self._rows, self._columns]

    def _packed_zeros(self) -> Callable[[], np.ndarray] | None:
        if self._scheme.is_symmetric:
            self._allow_zeros("weight_zero_point", "the config says that the weights are symmetric")
            return None
        zeros = self._find("weight_zero_point", _WORDS, (ceil_div(self._rows, 8), self._groups))
        return lambda: _unpack(zeros.read().T, _NATURAL)[:, : self._rows].T

    def _fp8(self) -> Matrix:
        values = self._find("weight", _FP8, (self._rows, self._columns))
        grid = ceil_div(self._rows, self._scheme.block_rows), self._groups
        shapes = [grid, *([grid[:1]] if self._groups == 1 else []), *([()] if grid == (1, 1) else [])]
        kind = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"  # Both multiply.
        if not self._has(kind) and self._scheme.block_rows not in (1, None):
            raise ValueError(f"The checkpoint has no tensor {self._name_of('weight_scale_inv')} or {kind}.")
        scales = self._find(kind, FORMATS, *shapes)
        for kind in ("weight_zero_point", "input_zero_point"):
            self._allow_zeros(kind, "fp8 is symmetric")
        # Activations get a scale for each token as they come.
        self._used |= {self._name_of("input_scale"), self._name_of("activation_scale")}

        def open_values() -> ReadRows:
            array = values.read()
            # The two NaNs are the largest bytes, signed and unsigned.
            if array.view(np.int8).max() == 0x7F or array.view(np.uint8).max() == 0xFF:
                raise ValueError(f"The tensor {values.name} is damaged: it holds a NaN.")
            return lambda rows: array[as_index(rows)]

        return self._matrix(open_values, _decode_fp8, scales, lambda array: array.reshape(grid), None)

    def _matrix(
        self,
        open_values: Callable[[], ReadRows],
        decode: Callable[[Any, int], Parts],
        scales: StoredTensor,
        as_grid: Callable[[np.ndarray], np.ndarray],
        read_zeros: Callable[[], np.ndarray] | None,
        **more: Any,
    ) -> Matrix:
        """`as_grid` gives the scales as `[row blocks, groups]`, and `read_zeros` gives `[rows, groups]`."""
        scheme = self._scheme
        if read_zeros and (read_zeros() == DEFAULT_ZERO).all():  # The kernels are faster without them.
            read_zeros = None
        block_rows = scheme.block_rows or self._rows

        def open_module() -> ReadRows:
            grid, zeros = as_grid(scales.read()), read_zeros() if read_zeros else None
            if not np.isfinite(grid.astype(np.float32)).all():
                raise ValueError(f"The tensor {scales.name} is damaged: it holds a NaN or an infinity.")
            values = open_values()
            return lambda rows: (
                values(rows),
                grid[rows // block_rows],
                None if zeros is None else zeros[rows],
            )

        return Matrix(
            format=scheme.format,
            group_size=scheme.group_size if self._groups > 1 else None,
            scale_dtype=jnp.dtype(FORMATS[scales.format]),
            has_zeros=read_zeros is not None,
            activations=scheme.activations,
            tensors=frozenset(self._used),
            open=open_module,
            decode=decode,
            **more,
        )

    def _order(self, kind: str, setting: str) -> np.ndarray | None:
        is_reordered = self._scheme.is_reordered and self._groups > 1
        if not (is_reordered or self._has(kind)):
            return None
        tensor = self._find(kind, _INDICES, (self._columns,))
        size = self._scheme.group_size or self._columns
        groups, in_order = tensor.read(), np.arange(self._columns) // size
        # compressed-tensors fills one that it does not use with -1.
        if np.array_equal(groups, in_order) or (not is_reordered and (groups == -1).all()):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            raise ValueError(
                f"The tensor {tensor.name} is damaged: it must put {size} inputs in each of the groups "
                f"from 0 to {self._groups - 1}."
            )
        if not is_reordered:
            raise ValueError(
                f"The tensor {tensor.name} reorders the inputs, and the config has no `{setting}`."
            )
        return order

    def _allow_zeros(self, kind: str, reason: str) -> None:
        """A tensor that some writers store although it changes nothing."""
        if self._has(kind):
            self._used.add(name := self._name_of(kind))
            if not self._tensors.is_zero(name):
                raise ValueError(f"The tensor {name} must be absent or all zeros, because {reason}.")

    def _name_of(self, kind: str) -> str:
        return f"{self._name}.{kind}"

    def _has(self, kind: str) -> bool:
        return self._name_of(kind) in self._tensors

    def _find(
        self, kind: str, formats: Sequence[str] | dict[str, str], *shapes: tuple[int, ...]
    ) -> StoredTensor:
        self._used.add(name := self._name_of(kind))
        return self._tensors.find(name, list(formats), shapes)


def _unpack(words: Any, shifts: np.ndarray) -> Any:
    """The values of a matrix of words, along its rows. It serves NumPy and JAX."""
    values = (words.view(np.uint32)[:, :, None] >> shifts[None, None]) & 15
    return values.astype(np.uint8).reshape(len(words), -1)


def _decode_awq(block: Parts, columns: int) -> Parts:
    return _unpack(block[0], _AWQ).T, block[1], block[2]


def _decode_gptq(block: Parts, columns: int) -> Parts:
    return _decode_packed((block[0].T, block[1], block[2]), columns)


def _decode_packed(block: Parts, columns: int) -> Parts:
    """compressed-tensors adds 8 to its signed values and zero points, which makes them ours."""
    return jax.lax.slice_in_dim(_unpack(block[0], _NATURAL), 0, columns, axis=1), block[1], block[2]


def _decode_fp8(block: Parts, columns: int) -> Parts:
    return block
