"""The operators' example calls, for the tests of what JAX does with them."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import infiniops_jax as ops
from infiniops_jax._primitive import ExampleData, all_operators
from support import FLOAT32_NOISE, assert_same_bits


class ExampleCall:
    """An example at tiny sizes, with its operands apart from its static options."""

    def __init__(self, operator, example):
        self.operator, self._example = operator, example
        self.outputs, self.written = example.outputs, example.written
        arguments = self._arguments(np.random.default_rng(0))
        operands = [name for name, value in arguments.items() if isinstance(value, np.ndarray)]
        self.options = {name: value for name, value in arguments.items() if name not in operands}
        self.specs = dict.fromkeys(operands, P()) | dict(example.shardings)

    def _arguments(self, rng):
        return self._example.arguments(ExampleData(rng, "float16", width=16, head_size=8, page_size=4))

    def draw(self, rng):
        return {name: value for name, value in self._arguments(rng).items() if name not in self.options}

    @property
    def result_specs(self):
        return [*self.outputs, *(self.specs[name] for name in self.written)]

    @cache  # noqa: B019  One function, so that `jit` compiles it once for all tests.
    def on(self, implementation):
        """A function from a dict of operands to a list of results."""
        call = partial(self.operator, **self.options, implementation=implementation)
        return lambda operands: jax.tree.leaves(call(**operands))


def assert_same_results(actual, expected):
    """Equal but for the order of sums, which may move a rounding: of a result, or of attention's weights."""
    assert len(actual) == len(expected)
    for found, wanted in zip(jax.device_get(actual), jax.device_get(expected), strict=True):
        if wanted.dtype not in (np.float16, np.float32):
            assert_same_bits(found, wanted)
            continue
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        largest = np.max(abs(wanted), initial=0, where=np.isfinite(wanted))
        unit = max(float(jnp.finfo(wanted.dtype).eps), FLOAT32_NOISE)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2 * unit * float(largest))


WHOLE, ROWS, BOTH = P(), P("data"), P("data", "model")
TOKENS = P("data", None, "model")  # [batch, tokens, heads, head_size], and a dense cache.
PACKED, STACKED_PAGES = P(None, "model"), P(None, None, None, "model")

CALLS = {
    name: ExampleCall(example.function or getattr(ops, operator.name), example)
    for operator in all_operators()
    for name, example in operator.examples.items()
}
