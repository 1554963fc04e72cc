"""What importing the package does, each in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import infiniops_jax
from infiniops_jax import providers

TESTS = Path(__file__).parent


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


def test_it_starts_no_backend_and_loads_no_model_code(tmp_path):
    code = """
import sys, jax, infiniops_jax
assert not {"infiniops_jax.llama", "torch", "tokenizers", "huggingface_hub", "yaml"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # An error, once a backend has started.
assert len(jax.devices("cpu")) == 3
"""
    done = python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_bare_source_tree_says_how_to_build_it(tmp_path):
    source = Path(infiniops_jax.__file__).parent
    shutil.copytree(source, tmp_path / "infiniops_jax", ignore=shutil.ignore_patterns("*.so"))
    # -S leaves out an editable install's import hook.
    done = python(
        "-S", "-c", "import infiniops_jax", cwd=tmp_path, PYTHONPATH=os.pathsep.join([".", *sys.path])
    )
    assert "ImportError" in done.stderr
    assert "no compiled kernels. Build it with `pip install" in done.stderr


def test_a_runtime_older_than_the_headers_is_refused(tmp_path):
    done = python(
        "-c", "import jax, jaxlib.version as v; v.__version__ = '0.9.0'; import infiniops_jax", cwd=tmp_path
    )
    assert "and 0.9.0 is installed. Upgrade jax, or rebuild" in done.stderr


def test_an_unknown_instruction_set_is_refused(tmp_path):
    done = python("-c", "import infiniops_jax", cwd=tmp_path, INFINIOPS_CPU_ISA="mmx")
    assert "INFINIOPS_CPU_ISA must be one of baseline" in done.stderr


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("other", providers.CPU.instruction_sets[:-1])
def test_the_operators_pass_on_the_other_instruction_sets(implementation, tmp_path, other):
    options = "-q", "-p", "no:cacheprovider", f"--implementation={implementation}"
    # These test no vector code.
    ignored = [f"--ignore={file}" for file in TESTS.glob("ops/test_large_*.py")]
    done = python("-m", "pytest", *options, TESTS / "ops", *ignored, cwd=tmp_path, INFINIOPS_CPU_ISA=other)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's list of CPU flags")
def test_it_has_each_instruction_set_that_the_kernel_lists():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": "avx2", "avx512": "avx512bw", "avx512bf16": "avx512_bf16"}
    expected = ["baseline", *(name for name, flag in needs.items() if flag in flags)]
    assert sorted(providers.CPU.instruction_sets) == sorted(expected)
    slower = set() if "AuthenticAMD" in flags else {"avx512bf16"}
    assert providers.CPU.instruction_sets[-1] == [name for name in expected if name not in slower][-1]
