"""Makes the custom call that `csrc/ffi/run.h` describes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from infiniops_jax.fusion.memory import lay_out
from infiniops_jax.fusion.plan import ValueView
from infiniops_jax.fusion.steps import list_steps

# `DType`. After these come the other types of 1, 2, 4 and 8 bytes.
_DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int32", "int64")


class _Attributes(dict[str, Any]):
    """A hashable dict, for nested attributes of a custom call. JAX makes only the outermost one hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def call_run(provider: Any, jaxpr: Jaxpr, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    plan = list_steps(provider, jaxpr)
    places, scratch_bytes = lay_out(plan)
    inputs = [places[value] for value in plan.inputs]
    results = [place for place in dict.fromkeys(places.values()) if place.is_result]
    buffers = {place: index for index, place in enumerate([*inputs, *results])}
    scratch = len(inputs) + len(results)

    def encode(operand: ValueView) -> list[int]:
        place, view, dtype = places[operand.value], operand.view, operand.value.dtype
        code = (
            _DTYPES.index(dtype.name)
            if dtype.name in _DTYPES
            else len(_DTYPES) - 1 + dtype.itemsize.bit_length()
        )
        offset = place.offset + view.offset * dtype.itemsize
        return [buffers.get(place, scratch), code, offset, len(view.shape), *view.shape, *view.strides]

    views, steps = [], {}
    for index, step in enumerate(plan.steps):
        for operand in (*step.arguments.values(), *(value.whole for value in step.results)):
            views += encode(operand)
        counts = {"arguments": np.int64(len(step.arguments)), "results": np.int64(len(step.results))}
        role: dict[str, Any] = {"role": step.role} if step.role else {}
        if step.folds and step.results[0].is_only_for(plan.steps[index + 1]):
            role["is_private"] = np.True_
        steps[str(index)] = _Attributes(
            step.attributes, operator=step.operator, folds=np.bool_(step.folds), **counts, **role
        )

    as_input, as_result = ({place: i for i, place in enumerate(each)} for each in (inputs, results))
    aliases = {as_input[place]: index for place, index in as_result.items() if place.is_input}
    types = [
        jax.ShapeDtypeStruct(each.shape, each.dtype)
        for each in (p.values[0 if p.is_input else -1] for p in results)
    ]
    if not buffers.keys() >= set(places.values()):
        types.append(jax.ShapeDtypeStruct((scratch_bytes,), np.uint8))
    made = jax.ffi.ffi_call(provider.target("run"), types, input_output_aliases=aliases)(
        *arrays,
        steps=steps,
        views=np.array(views, np.int64),
        aliases=np.array(list(aliases.items()), np.int64).ravel(),
    )
    return [made[as_result[places[value]]].reshape(value.shape) for value in plan.outputs]
