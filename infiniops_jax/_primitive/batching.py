"""`vmap`: one call where the operator's rule finds one, and else a compiled loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import mapped_aval
from jax.sharding import PartitionSpec

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.sharding import is_explicitly_sharded, result_types, with_auto_axes


@dataclass(frozen=True)
class Batch:
    """A call under `vmap`. It has `size` members, which run along the first axis of the `mapped` operands.

    A rule returns every result with that axis, but for a resident operand that came without it.
    """

    application: Application
    mapped: frozenset[str]
    size: int

    def __getitem__(self, name: str) -> Any:
        return self.application[name]

    def maps(self, *names: str) -> bool:
        return not self.mapped.isdisjoint(names)

    def maps_only(self, *names: str) -> bool:
        return self.mapped.issubset(names)

    def stacked(self, name: str) -> Any:
        """An operand with the leading axis, repeated if the members share it."""
        array = self[name]
        return array if array is None or name in self.mapped else jax.lax.broadcast(array, [self.size])

    def broadcastable(self, name: str, rank: int) -> Any:
        """An operand that broadcasts to a member's result, made to broadcast to one of this rank."""
        array = self[name]
        return jnp.expand_dims(array, range(1, 1 + rank - array.ndim)) if name in self.mapped else array

    def joined(self, name: str) -> Any:
        """The members' operands, end to end along their first axis."""
        return None if self[name] is None else jax.lax.collapse(self.stacked(name), 0, 2)

    def parted(self, result: jax.Array, axis: int = 0) -> jax.Array:
        """The members' results, from one that has them end to end along `axis`."""
        shape = (*result.shape[:axis], self.size, result.shape[axis] // self.size, *result.shape[axis + 1 :])
        return jnp.moveaxis(result.reshape(shape), axis, 0)

    def bind(self, **changes: Any) -> list[jax.Array]:
        return self.application.bind(**changes)


BatchRule: TypeAlias = Callable[[Batch], Sequence[jax.Array] | None]


def differentiated_by_member(batch: Batch, rule: BatchRule) -> Sequence[jax.Array]:
    """Applies a rule whose one call has the members' results, but would not have their derivatives."""
    operator, params = batch.application.operator, batch.application.params
    dims = [0 if name in batch.mapped else None for name in batch.application.given]
    mapped, size = batch.mapped, batch.size  # The functions below must not keep the tracers of `batch`.

    @jax.custom_jvp
    def joined(*arrays: jax.Array) -> Sequence[jax.Array]:
        return _run(rule, Batch(Application.of_equation(operator, arrays, **params), mapped, size))

    def with_tangents(arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        moving = {index: each for index, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}

        def of_member(arrays: list[jax.Array], moving: dict[int, jax.Array]) -> Any:
            def bind(changes: dict[int, jax.Array]) -> list[jax.Array]:
                return operator.primitive.bind(*(dict(enumerate(arrays)) | changes).values(), **params)

            return jax.jvp(bind, [{index: arrays[index] for index in moving}], [moving])

        return jax.vmap(of_member, (dims, {index: dims[index] for index in moving}))(list(arrays), moving)

    joined.defjvp(with_tangents, symbolic_zeros=True)
    return joined(*batch.application.given.values())


def as_leading_axis(*names: str) -> BatchRule:
    """The rule of an operator that takes any leading axes on these operands."""

    def rule(batch: Batch) -> list[jax.Array] | None:
        if not batch.maps_only(*names):
            return None
        return batch.bind(**{name: batch.stacked(name) for name in names})

    return rule


def apply_batched(
    application: Application, dims: Sequence[int | None], rule: BatchRule
) -> tuple[Sequence[jax.Array], list[int | None]]:
    fronted = {
        name: jnp.moveaxis(array, dim, 0)
        for (name, array), dim in zip(application.given.items(), dims, strict=True)
        if dim is not None
    }
    application, mapped = application.replace(**fronted), frozenset(fronted)
    result_dims = _result_dims(application, mapped)
    size = len(next(iter(fronted.values())))

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        batch = Batch(application.with_arrays(arrays), mapped, size)
        return _run(rule, batch) if size else _run_empty(rule, batch, result_dims)

    arrays = list(application.given.values())
    if is_explicitly_sharded(application):  # Rules reshape freely, which Explicit axes forbid.
        run = with_auto_axes(run, _result_shardings(application, mapped, result_dims))
    return run(*arrays), result_dims


def _result_dims(application: Application, mapped: frozenset[str]) -> list[int | None]:
    dims: list[int | None] = [0] * len(application.outputs)
    for name, sources in zip(application.written, application.sources[len(dims) :], strict=True):
        is_shared = name in application.operator.resident and name not in mapped
        if is_shared and (cause := next((source for source in sources if source in mapped), None)):
            raise ValueError(
                f"{application.operator.name}: `vmap` maps `{cause}` but not `{name}`, so every member "
                f"of the batch would write the same `{name}`. Map `{name}` too, or make one call for "
                "the whole batch."
            )
        dims.append(None if is_shared else 0)
    return dims


def _run(rule: BatchRule, batch: Batch) -> Sequence[jax.Array]:
    if (results := rule(batch)) is not None:
        return list(results)
    return jax.lax.map(lambda member: batch.bind(**member), {name: batch[name] for name in batch.mapped})


def _run_empty(rule: BatchRule, batch: Batch, result_dims: Sequence[int | None]) -> list[jax.Array]:
    """Runs one member of zeros and drops it, so that no rule has to think of an empty batch."""
    zeros = {name: jnp.zeros_like(batch[name], shape=(1, *batch[name].shape[1:])) for name in batch.mapped}
    results = _run(rule, Batch(batch.application.replace(**zeros), batch.mapped, 1))
    return [result if dim is None else result[:0] for result, dim in zip(results, result_dims, strict=True)]


def _result_shardings(
    application: Application, mapped: frozenset[str], result_dims: Sequence[int | None]
) -> list[jax.NamedSharding]:
    types = {name: jax.typeof(array) for name, array in application.given.items()}
    over = types[min(mapped)].sharding.spec[0]  # `vmap` requires it to be the same for all.
    members = {name: mapped_aval(types[name].shape[0], 0, types[name]) for name in mapped}
    shardings = [member.sharding for member in result_types(application.replace(**types | members))]
    return [
        sharding if dim is None else sharding.update(spec=PartitionSpec(over, *sharding.spec))
        for sharding, dim in zip(shardings, result_dims, strict=True)
    ]
