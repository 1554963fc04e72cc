"""Anyone can call a handler by name, past the checks in Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax import providers
from infiniops_jax.fusion.custom_call import _Attributes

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


def test_a_norm_s_weight_has_the_input_s_dtype_or_float32(implementation):
    x, weight = array(2, 8), array(8, dtype="float16")
    with pytest.raises(jax.errors.JaxRuntimeError, match="`weight` must be bfloat16 or float32, got float16"):
        call(implementation, "rms_norm", x, x, weight, epsilon=np.float32(0))


def test_an_operand_written_in_place_needs_no_alias(implementation):
    x, residual = 3 * array(2, 8), array(2, 8)
    out, total = call(implementation, "fused_add_rms_norm", [x, x], x, residual, epsilon=np.float32(0))
    assert [set(a.ravel().tolist()) for a in (out, total, x, residual)] == [{1}, {4}, {3}, {1}]


def test_rotary_with_no_alias_carries_the_other_channels_over(implementation):
    query, right_angle = jnp.arange(6.0)[None], jnp.array([[0.0, 1.0]])
    options = {"head_size": np.int64(6), "rope_dim_offset": np.int64(2), "is_neox": True, "inverse": False}
    out = call(
        implementation,
        "rotary_embedding",
        query,
        jnp.zeros(1, int),
        query,
        right_angle,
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


BFLOAT16 = 2
GOOD_INPUT, GOOD_OUT = [0, BFLOAT16, 0, 2, 2, 8, 8, 1], [1, BFLOAT16, 0, 2, 2, 8, 8, 1]


def call_run(implementation, views, aliases=(), **changes):
    """A run of one `rms_norm`, from a [2, 8] operand to a [2, 8] result."""
    counts = dict.fromkeys(("present", "arguments", "results"), np.int64(1))
    step = _Attributes(counts | {"operator": "rms_norm", "folds": False, "epsilon": np.float32(0)} | changes)
    attributes = {
        "steps": {"0": step},
        "views": np.array(views, np.int64),
        "aliases": np.array(aliases, np.int64),
    }
    return call(implementation, "run", array(2, 8), 3 * array(2, 8), **attributes)


def test_a_right_run_runs(implementation):
    assert (call_run(implementation, GOOD_INPUT + GOOD_OUT) == 1).all()


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize(
    ("views", "settings", "text"),
    [
        (GOOD_INPUT, {}, "a view's buffer must be from 1 to 1, got -1"),
        (GOOD_INPUT * 2, {}, "a view's buffer must be from 1 to 1, got 0"),
        (GOOD_OUT * 2, {}, "result 0 overlaps another operand"),
        ([0, 99, 0, 0], {}, "must have a dtype"),
        ([0, BFLOAT16, 0, 9], {}, "at most 8 axes"),
        ([0, BFLOAT16, 2, 2, 2, 8, 8, 1], {}, "must lie within its buffer of 32 bytes"),
        ([0, BFLOAT16, 1, 1, 4, 1], {}, "must lie within"),
        ([0, BFLOAT16, -2, 1, 4, 1], {}, "must lie within"),
        ([0, BFLOAT16, 0, 2, 2, 8, -8, 1], {}, "must lie within"),
        ([0, BFLOAT16, 0, 2, 2**62, 8, 0, 1], {}, "must lie within"),
        ([0, BFLOAT16, 0, 2, 5, 2, 2**62, 1], {}, "must lie within"),
        ([0, BFLOAT16, 0, 1, 8, 1, *GOOD_OUT], {}, r"`out` must be \[8\]"),
        (GOOD_INPUT + GOOD_OUT, {"operator": "softmax"}, "got 'softmax'"),
        (GOOD_INPUT + GOOD_OUT, {"aliases": [0, 1]}, "`aliases` must pair"),
    ],
)
def test_a_wrong_run_is_an_error(implementation, views, settings, text):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"run: .*{text}"):
        call_run(implementation, views, **settings)
