"""Peak memory while loading, in a process of its own."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support.checkpoints import edit_config, write_checkpoint
from support.quantized_checkpoints import LAYER, gptq, load_tensors, save_tensors, write_quantized

# The first model, of a few blocks, brings in the runtime. ru_maxrss would start at the parent's peak.
SCRIPT = """
import json, re, sys
from pathlib import Path
import jax
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.models.families import read_model
from infiniops_jax.engine.devices import Devices
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.models.weights import load_weights

small, large, dtype, load_format, platform, size, *quantization = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(size))
devices = Devices(jax.devices(platform)[: int(size)])

def load(folder):
    files = ModelFiles(folder)
    tensors = RandomTensors() if load_format == "dummy" else Safetensors(files)
    return jax.block_until_ready(load_weights(read_model(files), tensors, dtype, devices, *quantization))

def host(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

load(small)
before = host("VmRSS")
weights = load(large)
print(json.dumps({
    "weights": sum(array.nbytes for array in jax.tree.leaves(weights)),
    "host": host("VmHWM") - before,
    "device": (devices.first_local.memory_stats() or {}).get("peak_bytes_in_use", 0),
}))
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The second is 160 MB in float32, and its tied embedding is 98% of it."""
    return [
        write_checkpoint(tmp_path_factory.mktemp("model"), "float32", vocab_size=size)
        for size in (24_000, 420_000)
    ]


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    ("dtype", "load_format", "size"),
    [("float32", "auto", 1), ("bfloat16", "auto", 2), ("bfloat16", "dummy", 1)],
)
def test_the_peak_is_under_the_weights_and_a_quarter(folders, implementation, dtype, load_format, size):
    assert_peak(
        implementation, *folders, dtype, load_format, implementation, size if implementation == "cpu" else 1
    )


def repeat_layer(folder, count):
    tensors = load_tensors(folder)
    layer = {name: tensor for name, tensor in tensors.items() if name.startswith(LAYER)}
    for index in range(1, count):
        tensors |= {name.replace(".0.", f".{index}."): tensor for name, tensor in layer.items()}
    save_tensors(folder, tensors)
    edit_config(folder, num_hidden_layers=count)
    return folder


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("quantization", [[], ["fp8"]], ids=["gptq", "fp8 while loading"])
def test_the_peak_of_a_quantised_model_is_too(tmp_path, implementation, quantization):
    """The model is over 60 MB, nearly all of it quantised."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048}
    stored, plain = write_quantized(tmp_path, gptq(128, desc_act=True), **sizes)
    small = plain if quantization else stored
    large = repeat_layer(shutil.copytree(small, tmp_path / "large"), 20 if quantization else 36)
    assert_peak(implementation, small, large, "auto", "auto", implementation, 1, *quantization)


def assert_peak(implementation, *arguments):
    # Without JAX's usual single region, its allocator would count the table as the next power of two.
    region = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"}
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", SCRIPT, *map(str, arguments)], env=os.environ | region
    )
    peak = json.loads(output)
    print(peak)
    assert 0.8 < peak["host" if implementation == "cpu" else "device"] / peak["weights"] < 1.25
    assert peak["host"] < 1.25 * peak["weights"]
