"""Anyone can call a handler by name, past the checks in Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax import providers

pytestmark = pytest.mark.providers("cpu", "cuda")


def call(implementation, operator, results, *operands, present=None, aliases=None, **attributes):
    present = np.int64(2 ** len(operands) - 1 if present is None else present)
    handler = jax.ffi.ffi_call(
        f"infiniops_{implementation}_{operator}", results, input_output_aliases=aliases
    )
    return jax.block_until_ready(handler(*operands, present=present, **attributes))


def array(*shape, dtype="bfloat16"):
    return jnp.ones(shape, dtype)


def test_a_right_call_runs(implementation):
    out = call(implementation, "rms_norm", array(2, 8), 3 * array(2, 8), epsilon=np.float32(0))
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("result", "operands", "settings", "text"),
    [
        ((2, 9), [(2, 8)], {}, r"`out` must be \[2, 8\], got \[2, 9\]"),
        ((2, 8), [(2, 8), (7,)], {}, r"`weight` must be \[8\], got \[7\]"),
        ((2, 8), [(2, 8)], {"present": 3}, "the operand `weight` is missing"),
        ((2, 8), [(2, 8), (8,), (8,)], {}, "expected 2 operands and 1 results, got 3 and 1"),
        ((2, 8), [(2, 8)], {"epsilon": np.int64(1)}, "attribute `epsilon`"),
        ((1,) * 9, [(1,) * 9], {}, "at most 8 axes, got 9"),
    ],
)
def test_a_wrong_call_is_an_error(implementation, result, operands, settings, text):
    arrays = [array(*shape) for shape in operands]
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"rms_norm: .*{text}"):
        call(implementation, "rms_norm", array(*result), *arrays, **{"epsilon": np.float32(0)} | settings)


def test_a_written_operand_must_be_aliased(implementation):
    with pytest.raises(jax.errors.JaxRuntimeError, match="`out` is written in place"):
        call(implementation, "copy", array(4), array(4), array(4))


def test_every_handler_refuses_scalars_for_operands(implementation):
    for operator in set(providers.PROVIDERS[implementation].module.handlers):
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"{operator}: "):
            call(implementation, operator, array(), array())


@pytest.mark.providers("cuda")
def test_a_missing_workspace_is_an_error(implementation):
    with pytest.raises(jax.errors.JaxRuntimeError, match="the workspace must have"):
        call(implementation, "argmax", array(1, dtype="int32"), array(1, 100_000))
