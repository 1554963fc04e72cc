"""Recognises Flax NNX objects. There are none unless the user has imported Flax, so this never does."""

import sys


def is_module(value: object) -> bool:
    """That includes `Rngs`, optimizers, and modules that are no pytrees."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(type(value), nnx.Pytree)


def is_stateful(value: object) -> bool:
    """Whether it is a module or a Variable. Only the trace that made one may change it."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(type(value), (nnx.Pytree, nnx.Variable))
