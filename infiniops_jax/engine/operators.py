"""The operators, bound to an implementation."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import infiniops_jax
from infiniops_jax._primitive import all_operators
from infiniops_jax.ops.pick_tokens import pick_tokens
from infiniops_jax.providers import PROVIDERS

_NAMES = {operator.name for operator in all_operators()}.intersection(infiniops_jax.__all__)
_FUNCTIONS = {name: getattr(infiniops_jax, name) for name in _NAMES} | {"pick_tokens": pick_tokens}


@dataclass(frozen=True)
class Operators:
    """The operators, on `implementation` where it has them, and else on the best for the device."""

    implementation: str | None

    def __getattr__(self, name: str) -> Any:
        if name not in _FUNCTIONS:
            raise AttributeError(f"infiniops_jax has no operator {name!r}.")
        has_it = self.implementation and PROVIDERS[self.implementation].has(name)
        return partial(_FUNCTIONS[name], implementation=self.implementation if has_it else None)
