"""A quantised expert from a writer that had all of a layer's experts in one tensor, which is a stack.

Its values are entries of the stack, or it cut them apart again for the hub's names. With S for the stack's
name in transformers, such as `mlp.experts.down_proj`, and W for the name of the stored weight:

    transformers                 fp8    W                 S_scale_inv
    llm-compressor, repacked     int4   W.weight_packed   W.weight_scale
    llm-compressor, for Granite  fp8    W                 W_scale
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from infiniops_jax.checkpoint.quantization.matrix import Matrix
from infiniops_jax.checkpoint.quantization.scheme import Readings, Scheme
from infiniops_jax.checkpoint.quantization.stored import StoredModule
from infiniops_jax.checkpoint.shards import TensorSlice
from infiniops_jax.checkpoint.tensor_file import FORMATS, StoredTensor
from infiniops_jax.checkpoint.tensors import Safetensors


class Stack(NamedTuple):
    """Where transformers has a projection of a layer's experts in memory."""

    name: str
    half: int | None = None  # 0 for gate and 1 for up, if the checkpoint has them apart.
    is_fused: bool = False  # It has gate and up together.

    def name_of(self, kind: str) -> str:
        return f"{self.name}_{kind.removeprefix('weight_')}"


def comes_from_a_stack(tensors: Safetensors, weight: TensorSlice, stack: Stack) -> bool:
    signs = stack.name_of("scale_inv"), f"{weight.name_for(0)}.weight_packed"
    return weight.is_in_stack or any(name in tensors for name in signs)


def stacked_matrices(
    tensors: Safetensors, weight: TensorSlice, stack: Stack, readings: Readings
) -> list[Matrix]:
    """One for each expert, or none if they are plain."""
    name, layout = weight.name_for(0), "fp8"
    for kind in ("qweight", "weight_packed"):
        if name.endswith(".weight") and (other := name.removesuffix("weight") + kind) in tensors:
            raise ValueError(f"{other} holds all of a layer's experts, in a form that is not supported.")
    if f"{name}.weight_packed" in tensors:
        name, layout = f"{name}.weight_packed", "packed"
    elif name not in tensors or tensors.format_of(name) in FORMATS:
        return []
    if not (scheme := next((each for each in readings if each and each.layout == layout), None)):
        raise ValueError(
            f"The tensor {name} is {tensors.format_of(name)}, which does not fit the quantisation config. "
            "Stacked experts may be in fp8, or in the int4 of compressed-tensors."
        )
    if stack.half is not None and weight.shape[0] % (scheme.block_rows or 1):
        raise ValueError(
            f"A block of {stack.name_of('scale_inv')} must not span gate and up, so an expert's width must "
            f"be a multiple of {scheme.block_rows}, got {weight.shape[0]}."
        )
    return [_Expert(tensors, weight, stack, index, scheme).matrix(False) for index in range(weight.experts)]


class _Expert(StoredModule):
    """One expert's entries of the tensors that it shares, and the tensors that it has to itself."""

    def __init__(
        self, tensors: Safetensors, weight: TensorSlice, stack: Stack, index: int, scheme: Scheme
    ) -> None:
        super().__init__(tensors, weight.name_for(index), weight.shape, scheme)
        self._weight, self._stack, self._index = weight, stack, index

    def _name_of(self, kind: str) -> str:
        if kind == "weight":
            return self._name
        if self._scheme.layout == "packed":
            return super()._name_of(kind)
        beside = f"{self._name.removesuffix('.weight')}.{kind}"
        is_shared = kind in ("weight_scale_inv", "activation_scale") and beside not in self._tensors
        return self._stack.name_of(kind) if is_shared else beside

    def _recorded_shape(self) -> list[int]:
        return [self._rows // 2, self._columns] * 2 if self._stack.is_fused else super()._recorded_shape()

    def _find(
        self, kind: str, formats: Sequence[str] | dict[str, str], *shapes: tuple[int, ...]
    ) -> StoredTensor:
        count, half = self._weight.experts, self._stack.half
        if not self._weight.is_in_stack and self._name_of(kind) != self._stack.name_of(kind):
            return super()._find(kind, formats, *shapes)
        # Without blocks, transformers has one scale for an expert's gate and up together.
        if half is None or self._scheme.block_rows is None:
            return super()._find(kind, formats, *((count, *shape) for shape in shapes)).entry(self._index)
        blocks, groups = shapes[0]
        both = super()._find(kind, formats, (count, 2 * blocks, groups))
        return replace(both, shape=(2 * count, blocks, groups)).entry(2 * self._index + half)
