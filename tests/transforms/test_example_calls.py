"""The transformation tests and `info --check` reach an operator only through its examples."""

from calls import CALLS

import infiniops_jax as ops
from infiniops_jax._primitive import all_operators


def test_every_public_operator_has_an_example():
    public = set(ops.__all__) - {"FallbackWarning", "QuantizedWeight", "fuse", "quantize"}
    assert {operator.name for operator in all_operators() if operator.examples} == public | {"quantized_gemm"}


def test_no_example_hides_another_of_its_name():
    assert len(CALLS) == sum(len(operator.examples) for operator in all_operators())
