"""The one factory that turns an operator's shape rule and definition into a JAX primitive."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from infiniops_jax import providers
from infiniops_jax.providers.base import Call

# `None` stands for every other platform.
_PLATFORMS = ("cpu", "cuda", None)


class Operator:
    """A primitive whose results are an operator's outputs, then the operands that it writes.

    Args:
        name: The public function's name, and that of its struct in `csrc/ops/`.
        definition: The operator in plain `jax.numpy`. It takes every operand and option by name,
            and returns all the results.
        outputs: The shape rule. It takes the same arguments, and describes the outputs alone.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Sequence[jax.Array]],
        outputs: Callable[..., Sequence[jax.ShapeDtypeStruct]] = lambda **_: (),
    ) -> None:
        self._name, self._definition, self._outputs = name, definition, outputs
        self._primitive = Primitive(f"infiniops_{name}")
        self._primitive.multiple_results = True
        self._primitive.def_abstract_eval(self._abstract_eval)
        self._primitive.def_impl(self._run_eagerly)
        for platform in _PLATFORMS:
            rule = mlir.lower_fun(functools.partial(self._lower, platform), multiple_results=True)
            mlir.register_lowering(self._primitive, rule, platform=platform)

    def __call__(
        self,
        implementation: str | None,
        operands: Mapping[str, jax.Array | None],
        written: tuple[str, ...] = (),
        **options: bool | int | float | str,
    ) -> list[jax.Array]:
        """Apply it to checked operands, given in the order of the struct's `Bind`."""
        providers.check_name(self._name, implementation)
        return self._primitive.bind(
            *(operand for operand in operands.values() if operand is not None),
            operands=tuple(operands),
            absent=tuple(name for name, operand in operands.items() if operand is None),
            written=written,
            implementation=implementation,
            **options,
        )

    def _call(
        self,
        *arrays: Any,
        operands: tuple[str, ...],
        absent: tuple[str, ...],
        written: tuple[str, ...],
        implementation: str | None,
        **options: Any,
    ) -> Call:
        given = iter(arrays)
        named = {name: None if name in absent else next(given) for name in operands}
        outputs = tuple(self._outputs(**named, **options))
        return Call(self._name, implementation, named, options, outputs, written, self._definition)

    def _abstract_eval(self, *avals: Any, **params: Any) -> list[jax.core.ShapedArray]:
        results = self._call(*avals, **params).results
        return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]

    def _lower(self, platform: str | None, *arrays: jax.Array, **params: Any) -> Sequence[jax.Array]:
        call = self._call(*arrays, **params)
        return providers.choose(call, platform).run(call)

    def _run_eagerly(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):  # A custom call exists only in a compiled program.
            return _jitted(self._primitive, tuple(params.items()))(*arrays)


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, params: tuple[tuple[str, Any], ...]) -> Callable[..., list[jax.Array]]:
    return jax.jit(functools.partial(primitive.bind, **dict(params)))
