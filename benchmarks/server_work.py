"""The requests that go through a server and through `LLM.generate`, and the options that both get."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from engine_work import JOB, MODELS, Record
from server_tokenizer import write_tokenizer

_TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
CONFIGS = {
    "8B": MODELS["8B"].config,
    "1B": MODELS["1B"].config,
    # For trying the benchmark out on a CPU.
    "tiny": MODELS["8B"].config | _TINY | {"num_attention_heads": 1, "num_key_value_heads": 1},
}


class Workload(NamedTuple):
    """Each client sends its requests one after another."""

    shortest_prompt: int
    longest_prompt: int
    requests_per_client: int
    sampling: dict[str, Any]


WORKLOADS = {
    "short": Workload(32, 32, 1, {"temperature": 0.0}),
    "mixed": Workload(100, 1024, 2, JOB.sampling),
}


@dataclass(frozen=True)
class Setup:
    """One run of the benchmark. `folder` holds the model's config and its tokenizer."""

    folder: str
    model: str
    workloads: list[str]
    clients: int
    new_tokens: int
    runs: int

    @property
    def longest(self) -> int:
        return max(workload.longest_prompt for workload in WORKLOADS.values()) + self.new_tokens

    @property
    def kv_cache_tokens(self) -> int:
        """Room for every client's longest request, so that no engine preempts one."""
        return self.clients * self.longest

    @property
    def kv_cache_bytes(self) -> int:
        config = CONFIGS[self.model]
        values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        return 2 * values * self.kv_cache_tokens

    def write_model(self) -> None:
        Path(self.folder, "config.json").write_text(json.dumps(CONFIGS[self.model]))
        write_tokenizer(Path(self.folder), CONFIGS[self.model]["vocab_size"])

    def prompts(self, name: str, run: int) -> list[list[int]]:
        """Every run has the same lengths, and other tokens, which find nothing in a prefix cache."""
        shortest, longest, per_client, _ = WORKLOADS[name]
        lengths = np.random.default_rng(0).integers(shortest, longest + 1, per_client * self.clients)
        rng = np.random.default_rng([longest, run])
        return [rng.integers(100, 100_000, length).tolist() for length in lengths]

    def measure(self, who: str, name: str, run_once: Callable[[list[list[int]]], Record]) -> Record:
        """Each figure's median. A first run, which pays for whatever is left to compile, does not count."""
        runs = []
        for run in range(self.runs + 1):
            runs.append(run_once(self.prompts(name, run)))
            figures = ", ".join(f"{figure} {value:,.6g}" for figure, value in runs[-1].items())
            print(f"{who}, {name}, {f'run {run}' if run else 'untimed run'}: {figures}", flush=True)
        medians = {figure: statistics.median(run[figure] for run in runs[1:]) for figure in runs[0]}
        return {"who": who, "workload": name, **medians, "untimed_run": runs[0], "runs": runs[1:]}
