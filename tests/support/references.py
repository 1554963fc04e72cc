"""The operators other than attention, in float64 NumPy."""

import math

import numpy as np


def wide(array):
    return np.asarray(array).astype(np.float64)


def normalized(x, weight, epsilon):
    x = wide(x)
    scaled = x / np.sqrt(np.square(x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + epsilon)
    return scaled if weight is None else scaled * wide(weight)


def sigmoid(x):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


# What each operator multiplies its gate by. (1 + tanh(u)) / 2 is sigmoid(2 * u), which keeps the tail.
GATES = {
    "silu_and_mul": sigmoid,
    "gelu_and_mul": np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2, otypes=[np.float64]),
    "gelu_tanh_and_mul": lambda x: sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def gated(x, operator="silu_and_mul"):
    gate, up = np.split(wide(x), 2, -1)
    with np.errstate(invalid="ignore"):
        return gate * GATES[operator](gate) * up


def product(a, b, c=None, alpha=1.0, beta=1.0):
    """The result, and the size of its terms."""
    a, b, bias = wide(a), wide(b), 0 if c is None or beta == 0 else beta * wide(c)
    return alpha * (a @ b) + bias, abs(alpha) * (abs(a) @ abs(b)) + abs(bias)


def rotated(heads, angles, is_neox=True, offset=0, inverse=False):
    """As a product of complex numbers. Returns the result, and the size of its terms."""
    out, (cos, sin) = wide(heads), np.split(wide(angles)[..., None, :], 2, -1)
    pairs, terms = cos.shape[-1], np.zeros(out.shape)
    real = offset + np.arange(pairs) * (1 if is_neox else 2)
    imaginary = real + (pairs if is_neox else 1)
    z = (out[..., real] + 1j * out[..., imaginary]) * (cos + (-1j if inverse else 1j) * sin)
    out[..., real], out[..., imaginary] = z.real, z.imag
    terms[..., real] = terms[..., imaginary] = abs(z)
    return out, terms


def renormalized(weight, ids, max_norm, norm_type):
    """The table after `embedding` with `max_norm`, and each row's norm: 0 if no id names it."""
    weight = wide(weight)
    with np.errstate(divide="ignore"):
        norms = np.linalg.norm(weight, norm_type, axis=1) * np.isin(np.arange(len(weight)), ids)
    return weight * np.where(norms > max_norm, max_norm / (norms + 1e-7), 1)[:, None], norms


def first_largest(x, dim, keepdim=False):
    """NumPy follows torch: the first NaN wins, and otherwise the first of the largest."""
    return np.asarray(np.argmax(wide(x), dim, keepdims=keepdim)).astype(np.int32)
