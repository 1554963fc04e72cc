"""Small shared libraries, installed as distributions.

`python tests/support/libraries.py FOLDER` installs there a stand-in for flash-attn, which exports its
two functions and runs nothing.
"""

import subprocess
import sys
from pathlib import Path

FLASH_ATTN = """
#include <optional>
#include <vector>

namespace at { struct Tensor {}; struct Generator {}; }
using at::Tensor;
using Read = std::optional<const Tensor>&;
using Mutable = std::optional<Tensor>&;

namespace flash {
std::vector<Tensor> mha_fwd_kvcache(Tensor&, const Tensor&, const Tensor&, Read, Read, Read, Read, Read,
    Read, Read, Mutable, Mutable, Mutable, float, bool, int, int, float, bool, int) { return {}; }
std::vector<Tensor> mha_varlen_fwd(Tensor&, const Tensor&, const Tensor&, Mutable, const Tensor&,
    const Tensor&, Mutable, Read, Mutable, Mutable, int, int, float, float, bool, bool, int, int, float,
    bool, std::optional<at::Generator>) { return {}; }
}
"""
# How flash-attn changed it after 2.8.3.
CHANGED_VARLEN = FLASH_ATTN.replace("std::optional<at::Generator>)", "std::optional<Tensor>, int)")


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def add_distribution(site, name, version):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return info


def add_flash_attn(site, source=FLASH_ATTN):
    add_distribution(site, "flash-attn", "2.8.3")
    compile_library(site / "flash_attn_2_cuda.so", source)
    return site


if __name__ == "__main__":
    add_flash_attn(Path(sys.argv[1]))
