"""The command that the refusal of a pickled draft gives, and that the manual shows, converts it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import write_checkpoint
from support.drafts import write_head
from support.loaded_drafts import head_logits, load_pair


@pytest.mark.providers("cpu")
def test_the_command_in_the_refusal_converts_a_pickle(implementation, tmp_path):
    target, tokens = write_checkpoint(tmp_path / "target"), [5, 6, 7, 8]
    head = write_head(tmp_path / "someone's head", target, "eagle3")
    expected = head_logits(*load_pair(target, head), tokens, 2)
    tensors = {name: each.clone() for name, each in load_file(head / "model.safetensors").items()}
    # safetensors takes neither a transposed tensor nor two that share memory.
    tensors["fc.weight"] = tensors["fc.weight"].T.contiguous().T
    tensors["verifier_norm.weight"] = tensors["norm.weight"]
    torch.save(tensors, head / "pytorch_model.bin")
    (head / "model.safetensors").unlink()

    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin is not read") as refusal:
        load_pair(target, head)
    command = str(refusal.value).partition("run: ")[2]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})
    np.testing.assert_array_equal(head_logits(*load_pair(target, head), tokens, 2), expected)
    assert command.rpartition('" ')[0] in (Path(__file__).parents[2] / "docs/drafts.md").read_text()
