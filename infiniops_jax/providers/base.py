"""What a provider is, and what it is asked to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class OperatorCall:
    """One call of an operator, as a provider sees it."""

    name: str  # For messages. It is `operator`, unless that stands in for the one that was called.
    operator: str
    implementation: str | None
    operands: Mapping[str, Any]  # Traced arrays, or None where one was left out.
    options: Mapping[str, Any]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    written: tuple[str, ...]
    definition: Callable[..., Sequence[jax.Array]]
    has_no_kernel: str | None  # Why only the definition can run it, if so.

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        written = (self.operands[name] for name in self.written)
        return [*self.outputs, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written)]

    def run_definition(self) -> Sequence[jax.Array]:
        return self.definition(**self.operands, **self.options)


class Provider:
    """A way to run operators. This base is the `xla` provider: the plain definitions, anywhere."""

    name = "xla"
    platform: str | None = None  # The only one that it runs on.
    missing: str | None = None  # Why it can run nothing in this installation.
    page_multiple = 1  # What the size of a cache's pages must be a multiple of.

    def has(self, operator: str) -> bool:
        return True

    def refuses(self, call: OperatorCall) -> str | None:
        """Why it can run this call on no machine. If it is named, that is an error at trace time."""
        return None

    def declines(self, call: OperatorCall) -> str | None:
        """Why it cannot run this call, if so."""
        return None

    def stands_alone(self, call: OperatorCall) -> str | None:
        """Why this call, which it takes, cannot be part of a run's custom call."""
        return f"the {self.name} provider has no runs"

    def run(self, call: OperatorCall) -> Sequence[jax.Array]:
        """Trace the call. A provider may use any JAX operation."""
        return call.run_definition()

    def describe(self) -> dict[str, Any]:
        """Facts for `infiniops-jax info`."""
        return {"available": self.missing is None, "reason": self.missing}
