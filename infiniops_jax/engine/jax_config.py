"""Carries JAX's configuration from the thread that makes an `LLM` to the engine's threads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax


class JaxConfig:
    """Each option that a `with` block can set for one thread, and its value in the thread that makes this."""

    def __init__(self) -> None:
        options = [each for each in vars(jax).values() if isinstance(each, type(jax.default_device))]
        self._values = [(option, option.value) for option in options]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for option, value in self._values:
                stack.enter_context(option(value))
            yield
