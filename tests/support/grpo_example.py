"""Runs `examples/grpo.py`, on a made model or on the real one."""

import re
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

_PATH = str(Path(__file__).parents[2] / "examples/grpo.py")


def load():
    return SimpleNamespace(**runpy.run_path(_PATH))


def printed_rewards(capsys, monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", [_PATH, *map(str, flags)])
    runpy.run_path(_PATH, run_name="__main__")
    return [float(each) for each in re.findall(r"mean reward +(\S+)", capsys.readouterr().out)]


def assert_sampler_and_trainer_agree(model):
    """In float32, on the log-probability of every sampled token. It returns the answers."""
    example = load()
    with jax.default_matmul_precision("highest"):
        llm, prompts = example.load(model, "float32")
        answers = example.roll_out(llm, prompts, seed=0)
        repeated = [prompt for prompt in prompts for _ in range(example.GROUP)]
        batch = example.pack(repeated, answers, max(map(len, prompts)) + example.NEW_TOKENS)
        trainers = jax.jit(partial(example.token_logprobs, llm.model))(llm.weights, batch)
    sampled, is_new = np.concatenate([answer.logprobs for answer in answers]), batch.mask > 0
    np.testing.assert_allclose(np.asarray(trainers)[is_new], sampled, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(batch.sampled_logprobs[is_new], np.float32(sampled))
    return answers
