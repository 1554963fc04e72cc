"""`fuse` does not recurse over a program's length, and its runs grow no faster than the program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import check_jaxpr

import infiniops_jax as ops
from support.hlo import runs_of

pytestmark = pytest.mark.providers("cpu", "cuda")


def copied(x):
    return ops.copy(x, x)


def test_a_long_chain_of_slices(implementation):
    def function(x):
        x = copied(x)
        for _ in range(1100):
            x = jax.lax.slice_in_dim(x, 1, None)
        return copied(x), x  # Inside the run, and outside.

    x = jnp.arange(1102.0)
    lowered = jax.jit(ops.fuse(function)).lower(x)
    assert len(runs_of(lowered)) == 1
    assert [each.tolist() for each in lowered.compile()(x)] == [[1100, 1101]] * 2


def suffixes(x):
    for _ in range(len(x)):
        yield x[0]
        x = x[1:]


@pytest.mark.parametrize("rows_of", [suffixes, jnp.unstack, lambda x: jnp.split(x.ravel(), len(x))])
def test_many_runs_that_read_views_of_one_array(implementation, rows_of):
    @ops.fuse
    def function(x):
        total = jnp.zeros(2)
        for row in rows_of(x):
            total = 2 * ops.fused_add_rms_norm(row, total, None)[1] % 1009
        return total

    def size(rows):
        traced = jax.make_jaxpr(function)(jnp.zeros((rows, 2)))
        check_jaxpr(traced.jaxpr)
        runs = [each.params["jaxpr"] for each in traced.eqns if each.primitive.name == "infiniops_run"]
        return sum(len(equation.outvars) for run in runs for equation in run.eqns)

    assert size(120) < 2.5 * size(60)  # The square would be 4 times.
    x = np.arange(40).reshape(20, 2)
    expected = (x * 2 ** np.arange(20, 0, -1)[:, None]).sum(0) % 1009
    assert function(jnp.float32(x)).tolist() == expected.tolist()
