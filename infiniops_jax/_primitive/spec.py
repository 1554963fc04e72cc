"""What an operator computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
from jax.extend.core import Primitive

from infiniops_jax._primitive.axes import Axes


@dataclass(frozen=True)
class Reverse:
    """Reverse mode by a backward operator, for every provider but `xla`.

    Args:
        keeping: The options that make a call also give, as its last results, what `backward` needs.
        obstacle: Takes the call and the names of the operands that move. Says why it cannot be done, if so.
        backward: Takes the call with those options, its results and their cotangents, of which one
            that is zero is `None`. Gives the gradients by the operands' names.
    """

    keeping: Mapping[str, Any]
    obstacle: Callable[[Any, Sequence[str]], str | None]
    backward: Callable[[Any, Sequence[jax.Array], Sequence[jax.Array | None]], Mapping[str, jax.Array]]


@dataclass(eq=False)
class OperatorSpec:
    """The description of an operator, whose results are its outputs and then the operands that it writes.

    Args:
        name: The public function's name, and that of its struct in `csrc/ops/`.
        definition: The operator in plain `jax.numpy`. It takes every operand and option by name,
            and returns all the results.
        outputs: The shape rule. It takes the same arguments, and describes the outputs alone.
        axes: Takes the same arguments, and says how the call can be sharded.
        has_no_kernel: Takes the same arguments, and says why no native provider can run the call, if so.
        runs_as: An operator whose kernels it uses, having none. The definition then takes `implementation`
            too, and is one call of that operator between reshapes. Every provider runs it so.
        resident: Caches and weights. They stay on the devices that have them, and `vmap` may not
            write a batch into one that is not mapped.
        ignores: For a written operand, the operands that its new value does not depend on.
        differentiated: What to differentiate in place of the definition.
        reverse: Takes the place of the definition's derivatives, but under `implementation="xla"`.
        no_derivative: Why only `implementation="xla"` has derivatives, if so. It may name the `{operand}`.
    """

    name: str
    definition: Callable[..., Sequence[jax.Array]]
    outputs: Callable[..., Sequence[jax.ShapeDtypeStruct]] = lambda **_: ()
    _: KW_ONLY
    axes: Callable[..., Axes] = lambda **_: Axes({})
    has_no_kernel: Callable[..., str | None] = lambda **_: None
    runs_as: "OperatorSpec | None" = None
    resident: tuple[str, ...] = ()
    ignores: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    differentiated: Callable[..., Sequence[jax.Array]] | None = None
    reverse: Reverse | None = None
    no_derivative: str | None = None
    primitive: Primitive = field(init=False)
