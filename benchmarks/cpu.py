"""Time SmolLM2 on the CPU, in infiniops_jax and in llama.cpp alternately, and print a Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from peer_llama_cpp import SETTINGS, LlamaCpp

from infiniops_jax import providers
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.cli.flags import DEFAULT_MODEL, positive
from infiniops_jax.llama import LLM
from infiniops_jax.llama.sampling_params import OFF

Seconds = dict[str, list[float]]  # Of ours, and of each of the peer's settings.


class ModelSizes(NamedTuple):
    """The sizes of a model that its roofline depends on."""

    layers: int
    hidden: int
    mlp: int  # In a mixture, the width of all the experts that one token chooses.
    experts: int  # That the router chooses from, or 0.
    query_width: int
    kv_width: int
    vocabulary: int


def read_sizes(model: str) -> ModelSizes:
    config = json.loads(ModelFiles(model).require("config.json").read_text())
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    return ModelSizes(
        layers=config["num_hidden_layers"],
        hidden=hidden,
        mlp=config["intermediate_size"] * config.get("num_experts_per_tok", 1),
        experts=config.get("num_local_experts", 0),
        query_width=heads * head_size,
        kv_width=config["num_key_value_heads"] * head_size,
        vocabulary=config["vocab_size"],
    )


class Scenario(NamedTuple):
    """One timed case: a batch of prompts of one length, and how many tokens each gets."""

    name: str
    batch: int
    prompt: int
    output: int  # With 1, the prompt is timed. With more, what the further tokens add is.

    @property
    def tokens(self) -> int:
        return self.batch * (self.output - 1 or self.prompt)

    def work(self, model: ModelSizes) -> tuple[float, float]:
        """The least bytes read, in a 16-bit type, and float operations."""
        query, kv = model.query_width, model.kv_width
        body = model.layers * model.hidden * (2 * query + 2 * kv + 3 * model.mlp + model.experts)
        head, steps = model.vocabulary * model.hidden, self.output - 1
        keys = self.prompt + self.output / 2 if steps else self.prompt / 2  # That a token sees, on average.
        flops = 2 * self.tokens * (body + 2 * model.layers * query * keys)
        flops += 2 * head * self.batch * (steps or 1)
        cached = 2 * model.layers * kv * keys * self.batch * steps
        return 2 * ((body + head) * (steps or 1) + cached), flops


SCENARIOS = [
    Scenario("Decode", 1, 32, 128),
    Scenario("Prefill", 1, 512, 1),
    Scenario("Decode at long context", 1, 4096, 192),
    Scenario("Batched decode", 16, 128, 64),
]


def seconds_of(generate: Callable[[np.ndarray, int], None], vocabulary: int, scenario: Scenario) -> float:
    """Times `generate(prompts, new tokens)` on random prompts."""
    prompts = np.random.default_rng(0).integers(vocabulary, size=(scenario.batch, scenario.prompt))

    def call(tokens: int) -> float:
        start = time.perf_counter()
        generate(prompts, tokens)
        return time.perf_counter() - start

    return call(scenario.output) - (call(1) if scenario.output > 1 else 0)


def our_seconds(llm: LLM, scenario: Scenario) -> float:
    """Through `generate`, host work included."""

    def generate(prompts: np.ndarray, tokens: int) -> None:
        llm.generate(prompts.tolist(), max_new_tokens=tokens, ignore_eos=True, **OFF)

    return seconds_of(generate, llm.model.vocab_size, scenario)


class RooflineProbe:
    """The probe of the roofline. It keeps the best bytes and operations a second that it has seen."""

    def __init__(self, folder: Path, threads: int, size: int, avx2_only: bool) -> None:
        self._command = [str(folder / "cpu_probe"), str(threads), str(size)]
        flags = "-std=c++17", "-O3", "-ffp-contract=fast", f"-march={'haswell' if avx2_only else 'native'}"
        source = Path(__file__).with_name("cpu_probe.cc")
        subprocess.run(["c++", *flags, "-pthread", source, "-o", self._command[0]], check=True)
        self.limits = np.zeros(2)

    def run(self) -> np.ndarray:
        """The rates of this run alone."""
        self.note(rates := np.array(subprocess.check_output(self._command).split(), float))
        return rates

    def note(self, rates: np.ndarray) -> None:
        self.limits = np.maximum(self.limits, rates)

    def __str__(self) -> str:
        bandwidth, peak = self.limits / 1e9
        return f"Roofline: {bandwidth:.1f} GB/s, {peak:.0f} GFLOP/s."


def rate(scenario: Scenario, seconds: list[float]) -> str:
    """The median of the tokens a second, and its quartiles."""
    low, middle, high = scenario.tokens / np.quantile(seconds, [0.75, 0.5, 0.25])
    return f"{middle:,.0f} ({low:,.0f} to {high:,.0f})"


def row(scenario: Scenario, seconds: Seconds, least_seconds: float) -> str:
    medians = {who: statistics.median(times) for who, times in seconds.items()}
    ours, best = medians.pop("ours"), min(medians, key=medians.__getitem__)
    rates = rate(scenario, seconds["ours"]), rate(scenario, seconds[best])
    sizes = scenario.batch, f"{scenario.prompt:,}", scenario.output if scenario.output > 1 else ""
    ratios = f"{medians[best] / ours:.2f}", f"{least_seconds / ours:.0%}"
    return f"| {' | '.join(map(str, (scenario.name, *sizes, *rates, *ratios, best)))} |"


def parse_flags(description: str, offered: list[Scenario]) -> tuple[argparse.Namespace, list[Scenario]]:
    """The flags, and the scenarios that they choose."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", help="only the scenarios whose name holds one of these")
    parser.add_argument("--threads", type=positive, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--folder", type=Path, default=Path("build/peers"), help="default: %(default)s")
    flags = parser.parse_args()
    scenarios = [s for s in offered if any(pattern in s.name for pattern in flags.patterns or [""])]
    if not scenarios:
        parser.error(f"the scenarios are {', '.join(scenario.name for scenario in offered)}")
    return flags, scenarios


def main() -> None:
    flags, scenarios = parse_flags(__doc__, SCENARIOS)
    os.environ["PJRT_NPROC"] = str(flags.threads)  # The size of XLA's pool.
    llm = LLM(DEFAULT_MODEL, dtype="bfloat16", prefix_caching=False, implementation="cpu")
    files, instruction_set = ModelFiles(DEFAULT_MODEL), providers.CPU.instruction_set
    model, checkpoint = read_sizes(DEFAULT_MODEL), files.require("model.safetensors")
    avx2_only = os.environ.get("INFINIOPS_CPU_ISA") == "avx2"
    folder = flags.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    peer = LlamaCpp(folder, checkpoint.parent, avx2_only)
    probe = RooflineProbe(folder, flags.threads, checkpoint.stat().st_size, avx2_only)

    results: dict[Scenario, Seconds] = {scenario: defaultdict(list) for scenario in scenarios}
    for scenario, seconds in results.items():
        our_seconds(llm, scenario)  # Compiles, and sizes the pool.
        for _ in range(flags.rounds):
            probe.run()
            for setting in SETTINGS:
                ours = our_seconds(llm, scenario)
                sizes = scenario.batch, scenario.prompt, scenario.output - 1
                theirs = peer.seconds(setting, flags.threads, *sizes)
                seconds["ours"].append(ours)
                seconds[str(setting)].append(theirs)
                print(f"{scenario.name}: {ours:.2f} s, and {theirs:.2f} s with {setting}", file=sys.stderr)
        probe.note(np.array(scenario.work(model)) / min(map(statistics.median, seconds.values())))

    print(f"{flags.threads} threads, {instruction_set}. {probe}\n")
    print("| Scenario | Batch | Input | Output | Ours | llama.cpp | Ratio | % of roofline | Its best |")
    print(f"{'|---' * 9}|")
    for scenario, seconds in results.items():
        print(row(scenario, seconds, max(scenario.work(model) / probe.limits)))


if __name__ == "__main__":
    main()
