"""The installed adapter loads, with no GPU, and notices what was upgraded after it was built."""

import os
import subprocess
import sys

import pytest

from infiniops_jax import providers
from support.libraries import CHANGED_VARLEN, FLASH_ATTN, add_distribution, add_flash_attn, compile_library

HAS_VARLEN = "flash_attn_varlen_func" in providers.CPU.module.handlers
LOWER_BOTH = """
import jax, numpy as np, infiniops_jax as ops

def lower(operator, *args):
    call = jax.jit(lambda: operator(*args, implementation="flash_attn"))
    try:
        text = call.trace().lower(lowering_platforms=("cuda",)).as_text()
        print("loaded" if f"@infiniops_flash_attn_{operator.__name__}" in text else text)
    except RuntimeError as error:
        print(str(error).splitlines()[0])

x, bounds = np.ones((1, 1, 64), "float16"), np.int32([0, 1])
lower(ops.flash_attn_with_kvcache, x[None], x[None], x[None])
lower(ops.flash_attn_varlen_func, x, x, x, bounds, bounds, 1, 1)
"""


@pytest.fixture
def lower_both(tmp_path):
    """What each operator says in a new process, where `tmp_path` hides what is installed."""

    def call():
        environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
        environment["JAX_PLATFORMS"] = "cpu"
        command = [sys.executable, "-c", LOWER_BOTH]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).splitlines()

    return call


def test_it_loads_the_installed_library(lower_both):
    kvcache, varlen = lower_both()
    assert kvcache == "loaded"
    assert varlen == "loaded" if HAS_VARLEN else "this build has only flash_attn_with_kvcache." in varlen


def test_a_changed_varlen_leaves_kvcache_working(lower_both, tmp_path):
    add_flash_attn(tmp_path, CHANGED_VARLEN)
    kvcache, varlen = lower_both()
    assert kvcache == "loaded"
    assert ("has changed the signature of flash::mha_varlen_fwd" in varlen) == HAS_VARLEN


def test_another_torch_gives_the_rebuild_command(lower_both, tmp_path):
    add_distribution(tmp_path, "torch", "99.0")
    compile_library(tmp_path / "torch/lib/libc10_cuda.so", "")
    kvcache, _ = lower_both()
    assert "and torch 99.0 is installed. Rebuild in the checkout: " in kvcache
    assert 'INFINIOPS_FLASH_ATTN=ON pip install --no-cache-dir ".[flash-attn]"' in kvcache


def test_a_library_that_was_built_for_another_torch(lower_both, tmp_path):
    add_flash_attn(tmp_path, FLASH_ATTN + "void gone_from_torch(); void use() { gone_from_torch(); }")
    kvcache, _ = lower_both()
    assert (
        "undefined symbol: _Z15gone_from_torchv. Install the flash-attn that was built for torch " in kvcache
    )
