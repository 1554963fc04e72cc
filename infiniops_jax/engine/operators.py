"""The public operators, bound to an implementation."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import infiniops_jax
from infiniops_jax._primitive import all_operators
from infiniops_jax.providers import PROVIDERS

_NAMES = {operator.name for operator in all_operators()}.intersection(infiniops_jax.__all__)


@dataclass(frozen=True)
class Operators:
    """The public operators, on `implementation` where it has them, and else on the best for the device."""

    implementation: str | None

    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(f"infiniops_jax has no operator {name!r}.")
        has_it = self.implementation and PROVIDERS[self.implementation].has(name)
        return partial(getattr(infiniops_jax, name), implementation=self.implementation if has_it else None)
