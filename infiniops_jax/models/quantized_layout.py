"""Puts quantised modules in the place of the plain ones, in the parameters of a decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from infiniops_jax.checkpoint.quantization.matrix import Matrix
from infiniops_jax.checkpoint.quantization.packing import COLUMN_MULTIPLE, ROW_MULTIPLE, QuantizedParameter
from infiniops_jax.checkpoint.shards import Parameter, slices_in
from infiniops_jax.models.config import Config
from infiniops_jax.models.parameters import ExpertLayer, Linear, Reordered, split


@dataclass(frozen=True, eq=False)
class InputOrder:
    """What stands for the `order` of a `Reordered`."""

    values: np.ndarray
    axis: int | None  # As a `Parameter`'s.


@dataclass(frozen=True)
class QuantizedLayout:
    """The quantised modules of a model for `size` devices, by the names of their plain weights."""

    config: Config
    matrices: Mapping[str, Matrix]
    size: int

    def applied_to(self, parameters: Any) -> Any:
        """`parameters` must have been made with `quantized=True`."""
        layers = [self._layer(layer) for layer in parameters.layers]
        return parameters._replace(layers=layers, head=parameters.head and self._weight(parameters.head))

    def _layer(self, layer: Any) -> Any:
        names = (each.name for each in slices_in(layer.qkv))
        if self.config.head_size % ROW_MULTIPLE and (name := next(filter(self.matrices.get, names), None)):
            raise ValueError(
                f"For {name} to be quantised, `head_dim` must be a multiple of {ROW_MULTIPLE}, "
                f"got {self.config.head_size}."
            )
        layer = layer._replace(qkv=self._fused(layer.qkv), attention_out=self._fused(layer.attention_out))
        return self._with_experts(layer) if isinstance(layer, ExpertLayer) else self._with_mlp(layer)

    def _with_mlp(self, layer: Any) -> Any:
        # The MLP's channels can be in any order, so gate and up give them in the one that down needs.
        (down,) = self._matrices(layer.down.weight)
        can_fold = layer.gate_up.bias is None and all(self._matrices(layer.gate_up.weight))
        channels = down.order if down and can_fold else None
        return layer._replace(
            gate_up=self._fused(layer.gate_up, channels),
            down=layer.down._replace(weight=self._weight(layer.down.weight, is_sorted=channels is not None)),
        )

    def _with_experts(self, layer: Any) -> Any:
        (gate, up), (down,) = self._matrices(layer.w1), self._matrices(layer.w2)
        gate_name, up_name, down_name = (each.name for each in slices_in([layer.w1, layer.w2]))
        if not _are_fusable(gate, up):
            raise ValueError(
                f"{gate_name} and {up_name} must be quantised alike, with each expert's inputs in one order, "
                "because they are multiplied as one matrix."
            )
        channels = down.order if down else None  # As in a dense MLP.
        if channels is not None and not gate:
            raise ValueError(
                f"{down_name} reorders its inputs (`desc_act`), which is supported only if {gate_name} is "
                "quantised too."
            )
        w1, w2 = self._weight(layer.w1, channels), self._weight(layer.w2, is_sorted=True)
        return layer._replace(router=self._weight(layer.router), w1=w1, w2=w2)

    def _fused(self, linear: Any, row_order: np.ndarray | None = None) -> Any:
        """One matrix if its modules can share it, and else one for each."""
        if isinstance(linear, Linear):
            layout: Any = linear.weight
            if _are_fusable(*self._matrices(layout)):
                return linear._replace(weight=self._weight(layout, row_order))
            linear = split(linear)
        return type(linear)(*(self._fused(each, row_order) for each in linear))

    def _weight(self, layout: Parameter, row_order: np.ndarray | None = None, is_sorted: bool = False) -> Any:
        """`is_sorted` says that the inputs come in the order of their groups."""
        if not (matrices := tuple(filter(None, self._matrices(layout)))):
            return layout
        for each, matrix in zip(layout.slices, matrices, strict=True):
            if each.rows.start % matrix.row_multiple:
                raise ValueError(
                    f"The packed tensor for {each.name} cannot be cut at its output {each.rows.start}, which "
                    f"is not a multiple of {matrix.row_multiple}."
                )
        order, is_sharded = None if is_sorted else matrices[0].order, self.size > 1 and layout.shards_columns
        if is_sharded and layout.shape[-1] % (self.size * COLUMN_MULTIPLE):
            # A device's own inputs are no whole groups, so it takes an even share of all of them.
            order = np.arange(layout.shape[-1], dtype=np.int32) if order is None else order
            layout = layout.sharded(1, self.size, COLUMN_MULTIPLE)
        weight: Any = QuantizedParameter(layout, matrices, self.size, row_order)
        if order is None:
            return weight
        padding = [(0, 0)] * (order.ndim - 1) + [(0, layout.shape[-1] - order.shape[-1])]
        padded: Any = InputOrder(np.pad(order, padding), 0 if is_sharded else None)
        return Reordered(weight, padded)

    def _matrices(self, parameter: Parameter) -> list[Matrix | None]:
        return [self.matrices.get(each.name) for each in parameter.slices]


def _are_fusable(first: Matrix | None, *others: Matrix | None) -> bool:
    return all(first.fuses_with(other) if first and other else first is other for other in others)
