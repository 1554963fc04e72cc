"""Joins an operator's rules to JAX's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching

from infiniops_jax import providers
from infiniops_jax._primitive import refs
from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.batching import BatchRule, apply_batched
from infiniops_jax._primitive.derivatives import apply_with_tangents
from infiniops_jax._primitive.examples import Example
from infiniops_jax._primitive.jax_internals import Lowering, register_lowering
from infiniops_jax._primitive.lowering import lower
from infiniops_jax._primitive.sharding import ShardRule, result_types
from infiniops_jax._primitive.spec import OperatorSpec

_BY_PRIMITIVE: dict[Primitive, "Operator"] = {}


@dataclass(eq=False, kw_only=True)
class Operator(OperatorSpec):
    """An operator as a JAX primitive: its spec, and the rules that turn one call of it into others.

    Args:
        batched: Does the work of `vmap` in one call, or returns `None` to get a loop.
        on_shard: Does one device's part, where that takes more than the same call on its shards.
        examples: Calls of the public function, under names that no other operator uses.
    """

    batched: BatchRule = lambda _: None
    on_shard: ShardRule = lambda shard, _: shard.bind()
    examples: Mapping[str, Example] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.primitive = primitive = Primitive(f"infiniops_{self.name}")
        _BY_PRIMITIVE[primitive] = self
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self.batch
        ad.primitive_jvps[primitive] = self.jvp
        register_lowering(primitive, self._lower)

    def __call__(
        self,
        implementation: str | None,
        operands: Mapping[str, refs.Operand | None],
        written: tuple[str, ...] = (),
        **options: bool | int | float | str | tuple[Any, ...],
    ) -> list[jax.Array]:
        """Apply it to checked operands, given in the order of the struct's `Bind`.

        Written operands that are Refs change in place, and are left out of the results.
        """
        providers.check_name(self.name, implementation)
        application = Application(self, implementation, operands, written, options)
        if implementation:
            providers.check_call(implementation, application.call)
        return refs.apply(application)

    def _abstract_eval(self, *types: Any, **params: Any) -> list[jax.core.ShapedArray]:
        return result_types(Application.of_equation(self, types, **params))

    def batch(self, arrays: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
        return apply_batched(self._applied_to(arrays, params), dims, self.batched)

    def jvp(self, arrays: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        return apply_with_tangents(self._applied_to(arrays, params), tangents)

    def _applied_to(self, arrays: Sequence[Any], params: Mapping[str, Any]) -> Application:
        # A jaxpr's constants come as NumPy arrays, which have no `.at` and take no traced index.
        return Application.of_equation(self, map(jnp.asarray, arrays), **params)

    def _lower(self, lowering: Lowering, **params: Any) -> Sequence[Any]:
        return lower(Application.of_equation(self, lowering.operand_types, **params), self.on_shard, lowering)

    def _run_eagerly(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):  # A custom call exists only in a compiled program.
            return _jitted(self.primitive, tuple(params.items()))(*arrays)


def all_operators() -> list[Operator]:
    return list(_BY_PRIMITIVE.values())


def operator_of(equation: JaxprEqn) -> Operator | None:
    return _BY_PRIMITIVE.get(equation.primitive)


def application_of(equation: JaxprEqn) -> Application:
    """With types for operands."""
    types = [atom.aval for atom in equation.invars]
    return Application.of_equation(_BY_PRIMITIVE[equation.primitive], types, **equation.params)


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, params: tuple[tuple[str, Any], ...]) -> Callable[..., list[jax.Array]]:
    return jax.jit(functools.partial(primitive.bind, **dict(params)))
