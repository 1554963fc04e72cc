"""The installed adapter's files. They need neither a GPU nor a torch that can be imported."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import infiniops_jax
from infiniops_jax import providers

PACKAGE = Path(infiniops_jax.__file__).parent
SYSTEM = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.\d+")


def dynamic_entries(kind):
    adapter = importlib.util.find_spec("infiniops_jax._flash_attn").origin
    return re.findall(
        rf"\({kind}\).*\[(.*)\]", subprocess.check_output(["readelf", "-d", adapter], text=True)
    )


def test_it_needs_only_torch_and_by_its_bare_names():
    needed = {name for name in dynamic_entries("NEEDED") if not SYSTEM.fullmatch(name)}
    assert needed == {"libc10.so", "libc10_cuda.so", "libtorch_cpu.so"}


def test_it_searches_only_from_its_own_folder():
    assert (dynamic_entries("RUNPATH"), dynamic_entries("RPATH")) == (["$ORIGIN/../torch/lib"], [])


def test_no_file_holds_a_path_of_the_build_machine():
    found = providers.FLASH_ATTN._resolution
    folders = Path(__file__).parents[2], found.library.path.parent, found.runtime.path.parents[2], sys.prefix
    telling = [f"{folder}/".encode() for folder in folders] + [b"/tmp/", b"site-packages", b"/usr/local/"]
    telling += [b"./checkout/", b"./package-"]  # As .ci/cached-compile spells those folders.
    files = [*PACKAGE.glob("*.so"), *PACKAGE.glob("*.json")]
    assert sum("_flash_attn" in file.name for file in files) == 2
    assert [(file.name, text) for file in files for text in telling if text in file.read_bytes()] == []


def test_it_resolves_what_was_built_and_leaves_torch_alone(tmp_path):
    code = """
import sys
from infiniops_jax import providers
from infiniops_jax.cli import main
main(["info"])
built = [name for name in providers.CPU.module.handlers if providers.FLASH_ATTN.has(name)]
assert providers.FLASH_ATTN.describe()["operators"] == built
assert not {"torch", "flash_attn", "infiniops_jax._flash_attn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
