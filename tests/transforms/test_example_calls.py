"""The transformation tests and `info --check` reach an operator only through its examples."""

from calls import CALLS

import infiniops_jax as ops
from infiniops_jax._primitive import all_operators


def test_every_public_operator_has_an_example():
    assert {call.operator.__name__ for call in CALLS.values()} == set(ops.__all__) - {
        "FallbackWarning",
        "fuse",
    }


def test_no_example_hides_another_of_its_name():
    assert len(CALLS) == sum(len(operator.examples) for operator in all_operators())
