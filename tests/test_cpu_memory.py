"""Attention's peak memory on the CPU, in a process of its own."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import re, sys
from pathlib import Path
import jax, numpy as np
import infiniops_jax as ops

def memory(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

queries, keys = map(int, sys.argv[2:])
q, k = (np.ones((n, heads, 64), np.float32) for n, heads in ((queries, 4), (keys, 1)))
arguments = jax.device_put((q, k, k, np.int32([0, queries]), np.int32([0, keys])), jax.devices("cpu")[0])
attend = lambda *arrays: ops.flash_attn_varlen_func(*arrays, queries, keys, causal=True)
if sys.argv[1] == "backward":
    arguments = jax.vjp(attend, *arguments)[1], arguments[0]
    attend = lambda backward, dout: backward(dout)[:3]
compiled = jax.jit(attend).lower(*jax.block_until_ready(arguments)).compile()
Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
before = memory("VmRSS")
results = jax.block_until_ready(compiled(*arguments))
print(memory("VmHWM") - before - sum(each.nbytes for each in jax.tree.leaves(results)))
"""


def extra_bytes(direction, queries, keys):
    command = sys.executable, "-P", "-c", SCRIPT, direction, str(queries), str(keys)
    return int(subprocess.check_output(command, env=os.environ | {"PJRT_NPROC": "2"}))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("queries", "keys"), [(16_384, 16_384), (48, 262_144)])
def test_attention_needs_little_beside_its_result(implementation, queries, keys):
    """One head's scores would take 1,074 MB, and 50 MB."""
    assert extra_bytes("forward", queries, keys) < 10e6


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("queries", "keys"), [(8192, 8192), (48, 262_144)])
def test_the_backward_pass_needs_little_beside_its_results(implementation, queries, keys):
    """One head's scores would take 268 MB, and 50 MB. The sums of `dk` and `dv` take 4 MB in the first."""
    assert extra_bytes("backward", queries, keys) < 14e6
