"""For the build of the lane `pruned`: INFINIOPS_OPS=rms_norm INFINIOPS_CUDA=AUTO, with too old an nvcc."""

import importlib.util
import json

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax.cli import main

X = np.full((2, 8), 3, np.float32)


def test_the_built_operator_runs():
    np.testing.assert_allclose(ops.rms_norm(X, None, implementation="cpu"), 1, rtol=1e-6)


def test_a_run_still_has_its_elementwise_work():
    fused = jax.jit(ops.fuse(lambda x: ops.rms_norm(-ops.rms_norm(x, None), None)))
    assert fused.lower(X).as_text().count("custom_call") == 1
    np.testing.assert_allclose(fused(X), -1, rtol=1e-5)


@pytest.mark.parametrize("name", [None, "cpu"])
def test_a_pruned_operator_gives_the_rebuild_command(name):
    with pytest.raises(RuntimeError, match=r"^gemm: this build has only rms_norm\.") as raised:
        ops.gemm(X, X.T, implementation=name)
    assert 'INFINIOPS_CUDA=AUTO INFINIOPS_OPS=gemm,rms_norm pip install --no-cache-dir "."' in str(
        raised.value
    )


def test_copy_is_pruned_though_its_kernel_is_linked():
    with pytest.raises(RuntimeError, match="INFINIOPS_OPS=copy,rms_norm "):
        ops.copy(X, X)


def test_flash_attn_is_left_out_with_its_operators():
    x = np.ones((1, 1, 1, 8), "float16")
    with pytest.raises(RuntimeError, match="INFINIOPS_OPS=flash_attn_with_kvcache,rms_norm "):
        ops.flash_attn_with_kvcache(x, x, x, implementation="flash_attn")
    assert not importlib.util.find_spec("infiniops_jax._flash_attn")


def test_flash_attn_func_asks_for_the_kernels_that_it_runs_on():
    x = np.ones((1, 1, 1, 8), "float16")
    with pytest.raises(
        RuntimeError, match=r"^flash_attn_func: .*INFINIOPS_OPS=flash_attn_varlen_func,rms_norm "
    ):
        ops.flash_attn_func(x, x, x)


def test_xla_runs_a_pruned_operator():
    np.testing.assert_array_equal(ops.gemm(X, X.T, implementation="xla"), 72)


def test_info_lists_and_checks_what_was_built(capsys):
    assert main(["info", "--json", "--check"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["operators"]["built"] == ["rms_norm"]
    assert sorted(facts["operators"]["pruned"])[:3] == ["argmax", "copy", "embedding"]
    assert "INFINIOPS_OPS=rms_norm INFINIOPS_CUDA=ON pip" in facts["providers"]["cuda"]["reason"]
    main(["info"])
    assert "Operators:\n  built       rms_norm\n  pruned      argmax, copy, " in capsys.readouterr().out
