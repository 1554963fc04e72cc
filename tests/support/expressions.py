"""Random graphs of elementwise operations that IEEE 754 defines to the last bit.

They compute in float32, and cast in and out. So NumPy gives exactly what a kernel should.
"""

import random

import jax.numpy as jnp
import numpy as np

DTYPES = [np.float32, np.float16, jnp.bfloat16]


def draw_inputs(seed):
    """Arrays that broadcast together."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    whole = choose.choice([1, 2, 5]), choose.choice([1, 3]), choose.choice([1, 7, 16, 40, 530])

    def shape():
        return [size if choose.random() < 0.7 else 1 for size in whole][choose.choice([0, 0, 0, 1, 2, 3]) :]

    return [numbers.normal(size=shape()).astype(choose.choice(DTYPES)) for _ in range(choose.randint(1, 9))]


def evaluate(seed, xp, inputs):
    """Some values of the graph. `xp` is `numpy` or `jax.numpy`."""
    choose = random.Random(seed)
    values = [x.astype(np.float32) for x in inputs]

    def value():
        return values[-1] if choose.random() < 0.4 else choose.choice(values)

    def pair():
        other = value() if choose.random() < 0.75 else np.float32(choose.choice([0.3, -2, 1.5]))
        return choose.sample([value(), other], 2)

    def condition():
        compare = choose.choice(
            [xp.less, xp.less_equal, xp.greater, xp.greater_equal, xp.equal, xp.not_equal]
        )
        return compare(*pair())

    moves = [
        lambda: choose.choice([xp.add, xp.subtract])(*pair()),
        lambda: choose.choice([xp.multiply, xp.divide])(*pair()),
        lambda: choose.choice([xp.maximum, xp.minimum])(*pair()),
        lambda: choose.choice([xp.negative, xp.abs, xp.square])(value()),
        lambda: xp.sqrt(xp.abs(value())),
        lambda: value().astype(choose.choice(DTYPES)).astype(np.float32),
        lambda: xp.where(condition(), *pair()),
        lambda: xp.where(choose.choice([xp.logical_and, xp.logical_or])(condition(), ~condition()), *pair()),
        lambda: condition().astype(np.float32) + value(),
    ]
    for _ in range(choose.choice([3, 10, 25, 60])):
        values.append(choose.choice(moves)())
    kept = [each for each in values[:-1] if choose.random() < 0.15]
    return [each.astype(choose.choice(DTYPES)) for each in (*kept, values[-1])]
