"""Huge sizes and files, tried in one process whose memory and time are capped."""

import json
import os
import subprocess
import sys

import pytest

from support.checkpoints import edit_config, shard, write_checkpoint

# The cap is on what a case adds, because the runtime reserves memory for each core of the machine.
SCRIPT = """
import json, re, resource, sys
from pathlib import Path
from infiniops_jax.llama import LLM

def run(folder, load_format):
    llm = LLM(folder, load_format=load_format)
    return llm.generate([[5, 6, 7]], max_new_tokens=1)[0].logprobs

cases = json.loads(sys.argv[1])
print(json.dumps(run(*cases.pop("plain"))), flush=True)
held = int(re.search(r"VmData:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (held + 2**30, held + 2**30))
for case in cases.values():
    try:
        outcome = run(*case)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    print(json.dumps(outcome), flush=True)
"""
SIZES = [
    ("num_hidden_layers", 10**9),
    ("head_dim", 10**9),
    ("max_position_embeddings", 10**8),
    ("num_attention_heads", 10**9),
    ("num_key_value_heads", 10**9),
    ("hidden_size", 10**9),
    ("intermediate_size", 10**9),
    ("vocab_size", 2**24 + 1),
    ("vocab_size", 10**30),
    ("rope_theta", 10**400),
]
JSON_FILES = "config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors.index.json"
SHARD = "part-1.safetensors"
LARGE_FILES = *JSON_FILES, "tokenizer.json", "chat_template.jinja", SHARD
NESTED_FILES = *JSON_FILES, "tokenizer.json", SHARD
NESTED = b"[" * 10**5 + b"]" * 10**5


def enlarge(path):
    """To 2 GiB, of which the disk stores nothing."""
    path.write_bytes((90 << 20).to_bytes(8, "little") if path.name == SHARD else b"")
    os.truncate(path, 2**31)


def nest(path):
    text = b'{"model": {"dtype": "F16", "shape": [0], "data_offsets": [0, 0], "more": %s}}' % NESTED
    path.write_bytes(len(text).to_bytes(8, "little") + text if path.name == SHARD else text)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {}

    def add(name, load_format="auto", **changes):
        folder = write_checkpoint(tmp_path_factory.mktemp("model"), "float16")
        shard(folder)
        edit_config(folder, **changes)
        cases[name] = str(folder), load_format
        return folder

    add("plain")
    add("longest context", max_position_embeddings=2**26)
    for index, (key, size) in enumerate(SIZES):
        for load_format in ("auto", "dummy"):
            # Narrow, so that the weights of the vocabulary would fit.
            narrow = {"hidden_size": 2, "head_dim": 2} if key == "vocab_size" else {}
            add(f"{index} {load_format}", load_format, **narrow, **{key: size})
    for filename in LARGE_FILES:
        enlarge(add(f"large {filename}") / filename)
    for filename in NESTED_FILES:
        nest(add(f"nested {filename}") / filename)
    command = sys.executable, "-P", "-c", SCRIPT, json.dumps(cases)
    output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, timeout=120)
    return dict(zip(cases, map(json.loads, output.splitlines()), strict=True))


def test_a_long_context_costs_a_short_job_nothing(outcomes):
    assert outcomes["longest context"] == outcomes["plain"]


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("index", range(len(SIZES)), ids=[key for key, _ in SIZES])
def test_a_size_past_its_limit_is_named(outcomes, index, load_format):
    outcome, key = outcomes[f"{index} {load_format}"], SIZES[index][0]
    assert outcome.startswith("ValueError")
    assert "config.json" in outcome
    assert f"`{key}`" in outcome or (key == "vocab_size" and "embed_tokens.weight must be" in outcome)


@pytest.mark.parametrize("filename", LARGE_FILES)
def test_a_file_past_its_limit_is_named(outcomes, filename):
    outcome = outcomes[f"large {filename}"]
    assert outcome.startswith("ValueError")
    assert filename in outcome
    assert "may have at most" in outcome


@pytest.mark.parametrize("filename", NESTED_FILES)
def test_a_deeply_nested_file_is_named(outcomes, filename):
    outcome = outcomes[f"nested {filename}"]
    assert outcome.startswith("ValueError")
    assert filename in outcome
