"""The project uses no name that JAX has deprecated."""

import ast
import pkgutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A kernel that one benchmark compares ours with. JAX 0.12 no longer has it.
PALLAS_PEER = "jax.experimental.pallas.ops.gpu.paged_attention.paged_attention"
UNSTABLE = "jax._src", "jax.experimental", "jax.extend.mlir", "jax.interpreters.mlir"


def jax_names(path):
    """The dotted names under `jax` that a file imports or uses."""
    nodes, imported = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and all(map(str.isidentifier, rest.split("."))):
                names.add(f"{imported[first]}.{rest}")
    return {name for name in names if name.startswith("jax.")}


@pytest.mark.smoke
def test_every_jax_name_in_the_source_exists_and_gives_no_warning():
    folders = "infiniops_jax", "benchmarks", "examples"
    names = {name for folder in folders for path in (ROOT / folder).rglob("*.py") for name in jax_names(path)}
    assert "jax.numpy.asarray" in names
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in sorted(names - {PALLAS_PEER}):
            pkgutil.resolve_name(name)
    assert [str(each.message) for each in caught] == []


def test_the_operators_reach_jax_s_unstable_modules_through_one_file():
    packages = "ops", "_primitive", "providers", "fusion"
    users = {
        path.name
        for package in packages
        for path in (ROOT / "infiniops_jax" / package).rglob("*.py")
        if any(name.startswith(UNSTABLE) for name in jax_names(path))
    }
    assert users == {"jax_internals.py"}


def test_it_imports_and_runs_without_single_device_sharding_or_flax(tmp_path):
    code = """
import sys, jax, numpy
vars(jax.sharding).pop("SingleDeviceSharding", None)
vars(jax.sharding).pop("__getattr__", None)
import infiniops_jax as ops
from infiniops_jax.engine.devices import pick_devices
x = jax.device_put(numpy.float32([1, 3, 2]), pick_devices("cpu", 1).sharding())
assert ops.fuse(ops.argmax)(x) == 1
assert "flax" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
