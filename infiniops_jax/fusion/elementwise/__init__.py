"""Turns the elementwise equations of a run into calls of one private operator.

operations   which equations it can compute, and in what operations
assembler    writes operations as a program of `csrc/common/elementwise_program.h`
clusters     groups a run's equations into programs
operator     the private operator that carries a program
"""

from infiniops_jax.fusion.elementwise.clusters import with_programs
from infiniops_jax.fusion.elementwise.operations import is_broadcast, is_elementwise, is_elementwise_primitive

__all__ = ["is_broadcast", "is_elementwise", "is_elementwise_primitive", "with_programs"]
