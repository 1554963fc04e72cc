"""The one factory that turns an operator's rules into a JAX primitive."""

from infiniops_jax._primitive.application import Application, Axes, row_axes, row_by_row
from infiniops_jax._primitive.batching import Batch, as_leading_axis
from infiniops_jax._primitive.factory import Operator
from infiniops_jax._primitive.refs import (
    NoneForRefs,
    Operand,
    as_result,
    is_ref,
    is_tracing,
    read,
    with_shape,
)
from infiniops_jax._primitive.sharding import Split, with_auto_axes

__all__ = [
    "Application",
    "Axes",
    "Batch",
    "NoneForRefs",
    "Operand",
    "Operator",
    "Split",
    "as_leading_axis",
    "as_result",
    "is_ref",
    "is_tracing",
    "read",
    "row_axes",
    "row_by_row",
    "with_auto_axes",
    "with_shape",
]
