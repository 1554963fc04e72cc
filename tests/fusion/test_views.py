"""The strides that views get, against NumPy's own indexing."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax.fusion.views import View, apply_view, is_view


def elements(view):
    grid = np.indices(view.shape)
    return view.offset + sum(
        (stride * axis for stride, axis in zip(view.strides, grid, strict=True)),
        start=np.zeros(view.shape, int),
    )


def has_strides(array):
    return all(len(np.unique(np.diff(array, axis=axis))) <= 1 for axis in range(array.ndim))


def draw_operation(draw, shape):
    """One that NumPy and jax.numpy spell alike."""
    axis, size = draw.randrange(len(shape)), math.prod(shape)
    first = draw.choice([n for n in range(1, size + 1) if size % n == 0] or [2])
    second = draw.choice([n for n in range(1, size + 1) if size // first % n == 0] or [3])
    start, step = draw.randint(0, shape[axis] // 2), draw.randint(1, 3)
    return draw.choice(
        [
            lambda xp, x: x.reshape(first, second, size // first // second),
            lambda xp, x: x.reshape(first, size // first),
            lambda xp, x: xp.expand_dims(x, axis),
            lambda xp, x: x[(slice(None),) * axis + (slice(start, None, step),)],
            lambda xp, x: xp.split(x, [start], axis)[1],
            lambda xp, x: xp.moveaxis(x, axis, 0)[-1:][0] if xp is np else xp.unstack(x, axis=axis)[-1],
        ][: 6 if len(shape) > 1 and size else 5]
    )


@pytest.mark.parametrize("seed", range(150))
def test_a_chain_of_views_picks_the_elements_that_numpy_does(seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 4, 6]) for _ in range(draw.randint(1, 4))]
    expected, view = np.arange(math.prod(shape)).reshape(shape), View.dense(shape)
    for _ in range(4):
        operation = draw_operation(draw, expected.shape)
        equations = jax.make_jaxpr(lambda x: operation(jnp, x))(expected).eqns  # noqa: B023
        expected = operation(np, expected)
        for equation in equations:
            assert is_view(equation)
            view = apply_view(equation, view)[-1]
        if view is None:
            assert not has_strides(expected)
            return
        np.testing.assert_array_equal(elements(view), expected)
        assert view.is_dense == (np.diff(expected.ravel()) == 1).all()


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: jnp.broadcast_to(x, (2, 3, 3)),
        lambda x: x.T,
        lambda x: jax.lax.reshape(x, (9,), dimensions=(1, 0)),
        lambda x: x.reshape((1,) * 8 + (9,)),
    ],
)
def test_what_moves_data_or_has_too_many_axes_is_no_view(operation):
    (equation,) = jax.make_jaxpr(operation)(np.ones((3, 3))).eqns
    assert not is_view(equation)
