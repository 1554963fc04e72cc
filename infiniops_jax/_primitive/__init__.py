"""The one factory that turns an operator's rules into a JAX primitive."""

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.axes import Axes, row_axes, row_by_row
from infiniops_jax._primitive.batching import Batch, as_leading_axis, differentiated_by_member
from infiniops_jax._primitive.bilinear import Bilinear
from infiniops_jax._primitive.examples import Example, ExampleData, sharded
from infiniops_jax._primitive.factory import Operator, all_operators, application_of, operator_of
from infiniops_jax._primitive.lowering import is_partitioned
from infiniops_jax._primitive.refs import (
    NoneForRefs,
    Operand,
    as_result,
    is_ref,
    is_tracing,
    read,
    with_shape,
)
from infiniops_jax._primitive.sharding import Split, vary_alike, with_auto_axes
from infiniops_jax._primitive.spec import Reverse

__all__ = [
    "Application",
    "Axes",
    "Batch",
    "Bilinear",
    "Example",
    "ExampleData",
    "NoneForRefs",
    "Operand",
    "Operator",
    "Reverse",
    "Split",
    "all_operators",
    "application_of",
    "as_leading_axis",
    "as_result",
    "differentiated_by_member",
    "is_partitioned",
    "is_ref",
    "is_tracing",
    "operator_of",
    "read",
    "row_axes",
    "row_by_row",
    "sharded",
    "vary_alike",
    "with_auto_axes",
    "with_shape",
]
