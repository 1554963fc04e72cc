"""The handler checks an elementwise program, since anyone can call it by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax.fusion.custom_call import _Attributes

pytestmark = pytest.mark.providers("cpu", "cuda")

FLOAT32, INT32 = 0, 5
# Each is a buffer, a dtype, an offset, a rank, the sizes and the strides.
INPUT, OUTPUT = [0, FLOAT32, 0, 1, 8, 1], [1, FLOAT32, 0, 1, 8, 1]


def run(implementation, program, input=INPUT, output=OUTPUT):
    counts = dict.fromkeys(("present", "arguments", "results"), np.int64(1))
    step = _Attributes(counts, operator="elementwise", folds=False, program=program)
    x = jnp.arange(8.0)
    handler = jax.ffi.ffi_call(f"infiniops_{implementation}_run", x)
    views = np.array(input + output, np.int64)
    return np.asarray(handler(x, steps={"0": step}, views=views, aliases=np.array([], np.int64)))


def test_a_right_program_runs(implementation):
    assert run(implementation, "load i0;keep t3;mul #40000000;add t3;store").tolist() == [*range(0, 24, 3)]


@pytest.mark.parametrize(
    ("program", "text"),
    [
        ("load i0", "must store an output"),
        ("neg;store", "instruction 0 of `program` must be a load, got 'neg'"),
        ("load i0;cos;store", "instruction 1 of `program` must have a known name, got 'cos'"),
        ("load;store", "must have an operand"),
        ("load i;store", "must have a number"),
        ("load i0;neg i0;store", "must have no operand"),
        ("load i6;store", "must read an input, a temporary or a constant"),
        ("load i0;add t0;store", "must read a temporary that was kept"),
        ("load i0;keep t4;store", "must write a temporary"),
        ("load i0;keep i0;store", "must write a temporary"),
        ("load i0;select i0;store", "must come after a test"),
        ("load i1;store", "the operand `input` is missing"),
        ("load i0;store;store", "the result `output` is missing"),
        ("load i0" + ";store" * 5, "the limit on outputs"),
        ("load i0" + ";neg" * 47 + ";store", "at most 48 instructions"),
    ],
)
def test_a_wrong_program_is_an_error(implementation, program, text):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"run: step 0: .*{text}"):
        run(implementation, program)


@pytest.mark.parametrize(
    ("views", "text"),
    [
        (
            {"input": [0, INT32, 0, 1, 8, 1]},
            "each input must be float32, float16, bfloat16 or bool, got int32",
        ),
        ({"output": [1, INT32, 0, 1, 8, 1]}, "each output must be float32"),
        ({"input": [0, FLOAT32, 0, 1, 4, 1]}, r"`input` must broadcast to \[8\], got \[4\]"),
        ({"output": [1, FLOAT32, 0, 1, 4, 2]}, "each output must be dense"),
    ],
)
def test_a_wrong_operand_is_an_error(implementation, views, text):
    with pytest.raises(jax.errors.JaxRuntimeError, match=text):
        run(implementation, "load i0;store", **views)
