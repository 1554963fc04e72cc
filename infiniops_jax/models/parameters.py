"""The pytree of a decoder's weights, and how its arrays are laid out for a number of devices.

On one device, q, k and v are one matrix, and so are gate and up. Sharded, each array still has the
checkpoint's values in the checkpoint's order, so a model runs on it outside `shard_map` too.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import jax

from infiniops_jax import QuantizedWeight
from infiniops_jax.checkpoint.quantization.packing import COLUMN_MULTIPLE, ROW_MULTIPLE
from infiniops_jax.checkpoint.shards import Parameter, TensorSlice
from infiniops_jax.models.config import Config


class Reordered(NamedTuple):
    """A quantised weight whose column `i` is for the input `order[i]`, as GPTQ's `desc_act` needs."""

    weight: QuantizedWeight
    order: jax.Array


Weight = jax.Array | QuantizedWeight | Reordered


class Linear(NamedTuple):
    """A projection's weight, `[out, in]`, and its bias."""

    weight: Weight
    bias: jax.Array | None


class SplitQKV(NamedTuple):
    """The projections to q, k and v of a sharded model, or of one that quantises them in different ways."""

    q: Linear
    k: Linear
    v: Linear


class SplitGateUp(NamedTuple):
    """The MLP's first two projections, if they are quantised in different ways."""

    gate: Linear
    up: Linear


class Weights(NamedTuple):
    """A decoder's parameters. Each family has its own type of layer."""

    embedding: jax.Array
    layers: list[Any]
    final_norm: jax.Array
    head: Weight | None  # None if it is tied to the embedding.


@dataclass(frozen=True)
class TensorNames:
    """A maker of `Parameter`s from the names of a checkpoint's modules, for `size` devices.

    Its methods give what stands for an array in a layer of `Weights`.
    """

    config: Config
    size: int
    prefix: str
    quantized: bool = False

    @property
    def _mlp_multiple(self) -> int:
        """Of each device's channels. A quantised matrix can be joined and cut only at such edges."""
        if not self.quantized:
            return 1
        return ROW_MULTIPLE if self.size == 1 else COLUMN_MULTIPLE

    @property
    def _mlp_is_whole(self) -> bool:
        return self.size == 1 and self.config.mlp % self._mlp_multiple == 0

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=self.prefix + prefix)

    def norm(self, module: str, width: int | None = None) -> Any:
        return Parameter.concatenated(self._whole(module, "weight", width or self.config.hidden))

    def qkv(self, *modules: str) -> Linear | SplitQKV:
        """From three modules, or from one that has q, k and v in that order."""
        config = self.config
        widths = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
        kinds = self._outputs(modules, widths, config.qkv_bias)
        if self.size == 1:
            return _linear([Parameter.concatenated(*slices) for slices in kinds])

        def one(index: int, heads: int) -> Linear:
            whole = [Parameter.concatenated(slices[index]) for slices in kinds]
            # With fewer heads than devices, each device holds them all and uses one.
            return _linear([each.sharded(0, self.size) for each in whole] if heads >= self.size else whole)

        return SplitQKV(one(0, config.heads), one(1, config.kv_heads), one(2, config.kv_heads))

    def attention_output(self, module: str) -> Linear:
        return self._to_hidden(module, self.config.heads * self.config.head_size, self.config.output_bias)

    def gate_up(self, *modules: str) -> Linear:
        """From two modules, or from one that has the gate first.

        Sharded or padded, it is `[2, mlp, hidden]`.
        """
        kinds = self._outputs(modules, [self.config.mlp] * 2, self.config.mlp_bias)
        if self._mlp_is_whole:
            return _linear([Parameter.concatenated(*slices) for slices in kinds])
        stacks = [Parameter.stacked(*slices) for slices in kinds]
        return _linear([stack.sharded(1, self.size, self._mlp_multiple) for stack in stacks])

    def down(self, module: str) -> Linear:
        return self._to_hidden(module, self.config.mlp, self.config.mlp_bias, self._mlp_multiple)

    def _whole(self, module: str, kind: str, *shape: int) -> TensorSlice:
        return TensorSlice.whole(f"{self.prefix}{module}.{kind}", *shape)

    def _outputs(self, modules: tuple[str, ...], widths: list[int], biased: bool) -> list[list[TensorSlice]]:
        """The slices of the weight, then of any bias, for projections from the hidden state."""

        def slices(kind: str, *inputs: int) -> list[TensorSlice]:
            if len(modules) > 1:
                return [self._whole(m, kind, n, *inputs) for m, n in zip(modules, widths, strict=True)]
            fused = self._whole(modules[0], kind, sum(widths), *inputs)
            ends = zip(widths, accumulate(widths), strict=True)
            return [fused._replace(rows=range(end - width, end)) for width, end in ends]

        return [slices("weight", self.config.hidden), *([slices("bias")] if biased else [])]

    def _to_hidden(self, module: str, width: int, biased: bool, multiple: int = 1) -> Linear:
        weight = Parameter.concatenated(self._whole(module, "weight", self.config.hidden, width))
        bias = [Parameter.concatenated(self._whole(module, "bias", self.config.hidden))] if biased else []
        is_whole = self.size == 1 and width % multiple == 0
        return _linear([weight if is_whole else weight.sharded(1, self.size, multiple), *bias])


def split(fused: Any) -> SplitQKV | SplitGateUp:
    """A `Linear` of parameters for each module of a fused one."""
    kinds = [parameter.apart() for parameter in fused if parameter]
    linears = [_linear(list(each)) for each in zip(*kinds, strict=True)]
    return SplitQKV(*linears) if len(linears) == 3 else SplitGateUp(*linears)


def _linear(parameters: list[Any]) -> Linear:
    return Linear(parameters[0], parameters[1] if len(parameters) > 1 else None)
