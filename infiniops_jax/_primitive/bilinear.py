"""Primitives for functions that are linear in each of two operands, and that JAX cannot transpose well."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from infiniops_jax._primitive.jax_internals import Lowering, register_lowering
from infiniops_jax._primitive.sharding import vary_alike


class Bilinear:
    """A function `(a, b, *constants, **options)` with derivatives of any order, in both modes.

    Args:
        function: Computes it. It may use loops that JAX cannot differentiate.
        shape: Takes the same arguments, and gives the result's shape. The option `dtype` gives its dtype.
        transposes: For `a` and for `b`, its cotangent, from the result's and the same arguments.
            The operand itself comes as its type.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., jax.Array],
        shape: Callable[..., tuple[int, ...]],
        transposes: tuple[Callable[..., jax.Array], Callable[..., jax.Array]],
    ) -> None:
        self._function, self._shape, self._transposes = function, shape, transposes
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(lambda *arrays, **options: [function(*arrays, **options)])
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.primitive_batchers[primitive] = self._batch
        register_lowering(primitive, self._lower)

    def __call__(self, *arrays: jax.Array, **options: Any) -> jax.Array:
        return self._primitive.bind(*vary_alike([*map(jnp.asarray, arrays)]), **options)[0]

    def _abstract_eval(self, *types: Any, **options: Any) -> list[jax.core.ShapedArray]:
        whole = types[0].sharding.update(spec=jax.P())
        shape = self._shape(*types, **options)
        return [types[0].update(shape=shape, dtype=options["dtype"], weak_type=False, sharding=whole)]

    def _lower(self, lowering: Lowering, **options: Any) -> Sequence[Any]:
        return lowering.lower(lambda *arrays: [self._function(*arrays, **options)])

    def _jvp(self, arrays: Sequence[Any], tangents: Sequence[Any], **options: Any) -> Any:
        result = self(*arrays, **options)
        terms = [
            self(*arrays[:index], tangent, *arrays[index + 1 :], **options)
            for index, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
        ]
        return [result], [sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(result))]

    def _transpose(self, cotangents: Sequence[Any], *arrays: Any, **options: Any) -> list[Any]:
        index = int(ad.is_undefined_primal(arrays[1]))
        results: list[Any] = [None] * len(arrays)
        if not isinstance(cotangents[0], ad.Zero):
            operands = (*arrays[:index], arrays[index].aval, *arrays[index + 1 :])
            results[index] = self._transposes[index](cotangents[0], *operands, **options)
        return results

    def _batch(self, arrays: Sequence[Any], dims: Sequence[int | None], **options: Any) -> Any:
        def of_member(member: dict[int, jax.Array]) -> jax.Array:
            return self(*(member.get(index, array) for index, array in enumerate(arrays)), **options)

        mapped = {
            index: jnp.moveaxis(arrays[index], dim, 0) for index, dim in enumerate(dims) if dim is not None
        }
        return [jax.lax.map(of_member, mapped)], [0]
