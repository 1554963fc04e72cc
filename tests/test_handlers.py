"""Anyone can call a handler by name, past the checks in Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax import providers

pytestmark = pytest.mark.providers("cpu", "cuda")


def call(implementation, operator, results, *operands, present=None, **attributes):
    present = np.int64(2 ** len(operands) - 1 if present is None else present)
    handler = jax.ffi.ffi_call(f"infiniops_{implementation}_{operator}", results)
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


def test_an_operand_written_in_place_needs_no_alias(implementation):
    x, residual = 3 * array(2, 8), array(2, 8)
    out, total = call(implementation, "fused_add_rms_norm", [x, x], x, residual, epsilon=np.float32(0))
    assert [set(a.ravel().tolist()) for a in (out, total, x, residual)] == [{1}, {4}, {3}, {1}]


def test_rotary_with_no_alias_carries_the_other_channels_over(implementation):
    query, quarter_turn = jnp.arange(6.0)[None], jnp.array([[0.0, 1.0]])
    options = {"head_size": np.int64(6), "rope_dim_offset": np.int64(2), "is_neox": True, "inverse": False}
    out = call(
        implementation,
        "rotary_embedding",
        query,
        jnp.zeros(1, int),
        query,
        quarter_turn,
        present=0b1011,
        **options,
    )
    assert out.tolist() == [[0, 1, -3, 2, 4, 5]]


def test_a_written_operand_must_match_its_result(implementation):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"result for `out` must be bfloat16 \[4\]"):
        call(implementation, "copy", array(3), array(4), array(4))


def test_every_handler_refuses_a_call_that_lacks_its_operands(implementation):
    for operator in set(providers.PROVIDERS[implementation].module.handlers):
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"{operator}: "):
            call(implementation, operator, array(), array())


@pytest.mark.providers("cuda")
def test_a_missing_workspace_is_an_error(implementation):
    with pytest.raises(jax.errors.JaxRuntimeError, match="the workspace must have"):
        call(implementation, "argmax", array(1, dtype="int32"), array(1, 100_000))
