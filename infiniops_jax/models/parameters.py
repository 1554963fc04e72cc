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
from infiniops_jax.checkpoint.shards import EACH_EXPERT, Parameter, TensorSlice
from infiniops_jax.models.config import Config

_EXPERT_MULTIPLE = 8  # The kernels need it of each device's channels of an expert that is not quantised.


class Reordered(NamedTuple):
    """A quantised weight whose column `i` is for the input `order[i]`, as GPTQ's `desc_act` needs.

    In a stack of experts, each has its own row of `order`.
    """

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


class ExpertLayer(NamedTuple):
    """The weights of a layer that has experts in the place of its MLP, in the order of their use."""

    attention_norm: jax.Array
    qkv: Linear | SplitQKV
    q_norm: jax.Array | None
    k_norm: jax.Array | None
    attention_out: Linear
    mlp_norm: jax.Array
    router: Weight  # [experts, hidden].
    w1: Weight  # [experts, 2 * width, hidden], gate first.
    w2: Weight  # [experts, hidden, width].


class Weights(NamedTuple):
    """A decoder's parameters. Each family has its own type of layer."""

    embedding: jax.Array
    layers: list[Any]
    final_norm: jax.Array
    head: Weight | None  # None if it is tied to the embedding.


class ExpertNames(NamedTuple):
    """One way in which checkpoints name the tensors of a layer's router and experts."""

    router: str
    gate_up: tuple[str, ...]  # Two, or one that has the gate first.
    down: str

    @classmethod
    def separate(
        cls, router: str, block: str, modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    ) -> Self:
        """With modules for each expert."""
        gate, up, down = (f"{block}.experts.{EACH_EXPERT}.{module}.weight" for module in modules)
        return cls(router, (gate, up), down)

    @classmethod
    def stacked(cls, router: str, block: str) -> Self:
        """As transformers has them in memory."""
        return cls(router, (f"{block}.experts.gate_up_proj",), f"{block}.experts.down_proj")


@dataclass(frozen=True)
class TensorNames:
    """A maker of `Parameter`s from the names of a checkpoint's modules, for `size` devices.

    Its methods give what stands for an array in a layer of `Weights`.
    """

    config: Config
    size: int
    prefix: str
    quantized: bool = False
    expert_names: ExpertNames | None = None  # If the layer has experts.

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

    def experts(self) -> tuple[Any, Any, Any]:
        """The router, `w1` and `w2`. Sharded or padded, `w1` is `[experts, 2, width, hidden]`."""
        names, experts, hidden = self.expert_names, self.config.experts, self.config.hidden
        assert names
        assert experts
        width, multiple = experts.width, COLUMN_MULTIPLE if self.quantized else _EXPERT_MULTIPLE

        def of_each(name: str, *shape: int) -> TensorSlice:
            return TensorSlice.whole(self.prefix + name, *shape, experts=experts.count)

        gate_up = [of_each(name, 2 * width // len(names.gate_up), hidden) for name in names.gate_up]
        gate_up = gate_up if len(gate_up) == 2 else _cut(gate_up[0], [width] * 2)
        router = Parameter.concatenated(self._whole(names.router, "weight", experts.count, hidden))
        w2 = Parameter.concatenated(of_each(names.down, hidden, width))
        if self.size == 1 and width % multiple == 0:
            return router, Parameter.concatenated(*gate_up), w2
        w1 = Parameter.stacked(*gate_up)
        return router, w1.sharded(2, self.size, multiple), w2.sharded(2, self.size, multiple)

    def _whole(self, module: str, kind: str, *shape: int) -> TensorSlice:
        return TensorSlice.whole(f"{self.prefix}{module}.{kind}", *shape)

    def _outputs(self, modules: tuple[str, ...], widths: list[int], biased: bool) -> list[list[TensorSlice]]:
        """The slices of the weight, then of any bias, for projections from the hidden state."""

        def slices(kind: str, *inputs: int) -> list[TensorSlice]:
            if len(modules) > 1:
                return [self._whole(m, kind, n, *inputs) for m, n in zip(modules, widths, strict=True)]
            return _cut(self._whole(modules[0], kind, sum(widths), *inputs), widths)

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


def _cut(fused: TensorSlice, widths: list[int]) -> list[TensorSlice]:
    ends = zip(widths, accumulate(widths), strict=True)
    return [fused._replace(rows=range(end - width, end)) for width, end in ends]


def _linear(parameters: list[Any]) -> Linear:
    return Linear(parameters[0], parameters[1] if len(parameters) > 1 else None)
