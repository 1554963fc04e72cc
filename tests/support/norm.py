import jax.numpy as jnp

from support import in_float64

# The edges of a vector, a warp and a block; real models; nothing.
NORM_SHAPES = [(1,), (3, 31), (11, 3, 128), (2, 264), (2, 4096), (2, 4099), (1, 16392), (0, 8)]


@in_float64
def normalized(x, weight, epsilon):
    return x / jnp.sqrt(jnp.square(x).sum(-1, keepdims=True) / x.shape[-1] + epsilon) * weight
