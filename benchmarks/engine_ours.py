"""infiniops_jax as an engine of engines.py: `LLM` with its defaults, but no prefix cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
from engine_work import Engine, config_folder, require_lengths
from peers_jax import probe_read
from routes_ours import routes
from workloads import READ_PROBE

from infiniops_jax import providers
from infiniops_jax.llama import LLM


def versions() -> str:
    return f"infiniops_jax {version('infiniops_jax')} with jax {jax.__version__}"


def bandwidth() -> float:
    """The bytes a second that the card reads."""
    return READ_PROBE.bytes / probe_read(READ_PROBE)


def load(model: str, prefix_caching: bool = False, **options: Any) -> LLM:
    if reason := providers.CUDA.describe()["reason"]:  # The defaults would then time another provider.
        raise RuntimeError(f"The benchmark needs the cuda provider, which cannot run here: {reason}")
    with config_folder(model) as folder:
        llm = LLM(folder, load_format="dummy", prefix_caching=prefix_caching, **options)
    jax.block_until_ready(llm.weights)  # Drawing them is part of the start-up.
    return llm


@contextmanager
def started(model: str) -> Iterator[Engine]:
    llm = load(model)

    def generate(prompts: list[list[int]], count: int, temperature: float = 0.0, **sampling: Any) -> Any:
        results = llm.generate(
            prompts, max_new_tokens=count, ignore_eos=True, temperature=temperature, **sampling
        )
        require_lengths(answers := [result.token_ids for result in results], len(prompts), count)
        return answers

    yield Engine(generate, partial(routes, llm))
