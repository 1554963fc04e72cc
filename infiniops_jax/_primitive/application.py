"""One use of an operator, as its rules see it."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax

from infiniops_jax._primitive.spec import OperatorSpec
from infiniops_jax.providers.base import OperatorCall


@dataclass(frozen=True)
class Application:
    """One call of an operator: its operands, its static options and the provider that was asked for."""

    operator: OperatorSpec
    implementation: str | None
    operands: Mapping[str, Any]  # Arrays or their types, or None where one was left out.
    written: tuple[str, ...]
    options: Mapping[str, Any]

    @classmethod
    def of_equation(
        cls,
        operator: OperatorSpec,
        arrays: Iterable[Any],
        /,
        operands: tuple[str, ...],
        absent: tuple[str, ...],
        written: tuple[str, ...],
        implementation: str | None,
        **options: Any,
    ) -> Self:
        given = iter(arrays)
        named = {name: None if name in absent else next(given) for name in operands}
        return cls(operator, implementation, named, written, options)

    def __getitem__(self, name: str) -> Any:
        """An operand or an option."""
        return self.operands[name] if name in self.operands else self.options[name]

    @property
    def params(self) -> dict[str, Any]:
        """The parameters of its equation."""
        return {
            "operands": tuple(self.operands),
            "absent": tuple(name for name, operand in self.operands.items() if operand is None),
            "written": self.written,
            "implementation": self.implementation,
            **self.options,
        }

    @property
    def given(self) -> dict[str, Any]:
        return {name: operand for name, operand in self.operands.items() if operand is not None}

    @property
    def outputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(self.operator.outputs(**self.operands, **self.options))

    @property
    def results(self) -> list[Any]:
        """Something with the shape and dtype of each result."""
        return [*self.outputs, *(self.operands[name] for name in self.written)]

    @property
    def sources(self) -> list[list[str]]:
        """The operands that each result depends on."""
        ignored = [()] * len(self.outputs) + [self.operator.ignores.get(name, ()) for name in self.written]
        return [[name for name in self.given if name not in names] for names in ignored]

    @property
    def call(self) -> OperatorCall:
        """As a provider sees it, which for an operator that `runs_as` another is a call of that one."""
        if self.operator.runs_as:
            types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in self.given.values())
            return _inner_call(self.operator, types, tuple(self.params.items()))
        return OperatorCall(
            self.operator.name,
            self.operator.name,
            self.implementation,
            self.operands,
            self.options,
            self.outputs,
            self.written,
            self.operator.definition,
            self.operator.has_no_kernel(**self.operands, **self.options),
        )

    def replace(self, **changes: Any) -> Self:
        """The same but for these operands and options."""
        operands = {name: changes.pop(name, operand) for name, operand in self.operands.items()}
        return dataclasses.replace(self, operands=operands, options={**self.options, **changes})

    def with_arrays(self, arrays: Iterable[Any]) -> Self:
        return self.replace(**dict(zip(self.given, arrays, strict=True)))

    def bind(self, **changes: Any) -> list[jax.Array]:
        """Apply the primitive, with these operands and options changed."""
        changed = self.replace(**changes) if changes else self
        return self.operator.primitive.bind(*changed.given.values(), **changed.params)

    def bind_inner(self, *arrays: jax.Array) -> list[jax.Array]:
        """Apply the operator that it `runs_as`, for these operands."""
        operands = self.with_arrays(arrays).operands
        return list(self.operator.definition(**operands, **self.options, implementation=self.implementation))


@functools.lru_cache(maxsize=1024)
def _inner_call(
    operator: OperatorSpec, types: tuple[jax.ShapeDtypeStruct, ...], params: tuple[tuple[str, Any], ...]
) -> OperatorCall:
    inner = operator.runs_as
    assert inner
    equations = jax.make_jaxpr(Application.of_equation(operator, types, **dict(params)).bind_inner)(
        *types
    ).eqns
    (equation,) = (each for each in equations if each.primitive is inner.primitive)
    call = Application.of_equation(inner, [atom.aval for atom in equation.invars], **equation.params).call
    return dataclasses.replace(call, name=operator.name)
