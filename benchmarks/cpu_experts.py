"""Time a mixture of experts on the CPU in bfloat16 and int4, and in transformers, and print a table."""

import os
import statistics
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from cpu import (
    SCENARIOS,
    RooflineProbe,
    Scenario,
    Seconds,
    our_seconds,
    parse_flags,
    rate,
    read_sizes,
    seconds_of,
)
from transformers import AutoModelForCausalLM, PreTrainedModel

from infiniops_jax import providers
from infiniops_jax.llama import LLM

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUANTIZATIONS = {"bfloat16": None, "int4": "int4"}
PEER = "transformers"


def peer_seconds(peer: PreTrainedModel, scenario: Scenario) -> float:
    def generate(prompts: np.ndarray, tokens: int) -> None:
        ids = torch.from_numpy(prompts)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    return seconds_of(generate, peer.config.vocab_size, scenario)


def row(scenario: Scenario, seconds: Seconds, least_seconds: float, shares: list[float]) -> str:
    ours, theirs = (statistics.median(seconds[who]) for who in ("bfloat16", PEER))
    rates = [rate(scenario, times) for times in seconds.values()]
    low, middle, high = np.quantile(shares, [0.25, 0.5, 0.75])
    cells = f"{theirs / ours:.2f}", f"{middle:.0%} ({low:.0%} to {high:.0%})", f"{least_seconds / ours:.0%}"
    return f"| {' | '.join((scenario.name, *rates, *cells))} |"


def main() -> None:
    flags, scenarios = parse_flags(__doc__, [s for s in SCENARIOS if s.name in ("Decode", "Prefill")])
    os.environ["PJRT_NPROC"] = str(flags.threads)  # The size of XLA's pool.
    torch.set_num_threads(flags.threads)
    load = partial(LLM, MODEL, dtype="bfloat16", prefix_caching=False, implementation="cpu")
    timers = {name: partial(our_seconds, load(quantization=scheme)) for name, scheme in QUANTIZATIONS.items()}
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    timers[PEER] = partial(peer_seconds, peer)
    model, folder = read_sizes(MODEL), flags.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    avx2_only = os.environ.get("INFINIOPS_CPU_ISA") == "avx2"
    probe = RooflineProbe(folder, flags.threads, peer.get_memory_footprint(), avx2_only)

    results: dict[Scenario, Seconds] = {scenario: defaultdict(list) for scenario in scenarios}
    # A shared machine's bandwidth can halve within a minute, so each call is also set against the probes
    # just before and after it.
    shares: dict[Scenario, list[float]] = defaultdict(list)
    for scenario, seconds in results.items():
        for timer in timers.values():
            timer(scenario)  # Compiles, and sizes the pool.
        for _ in range(flags.rounds):
            before = probe.run()
            for name, timer in timers.items():
                seconds[name].append(timer(scenario))
                if name == "bfloat16":
                    limits = (before + probe.run()) / 2
                    shares[scenario].append(max(scenario.work(model) / limits) / seconds[name][-1])
                print(f"{scenario.name}: {seconds[name][-1]:.2f} s with {name}", file=sys.stderr)
        probe.note(np.array(scenario.work(model)) / statistics.median(seconds["bfloat16"]))

    print(f"{flags.threads} threads, {providers.CPU.instruction_set}. {probe} Rates are in tokens/s.\n")
    heads = "Scenario", *timers, f"bfloat16 / {PEER}", "% of the roofline beside it", "% of the best roofline"
    print(f"| {' | '.join(heads)} |")
    print(f"{'|---' * len(heads)}|")
    for scenario, seconds in results.items():
        print(row(scenario, seconds, max(scenario.work(model) / probe.limits), shares[scenario]))


if __name__ == "__main__":
    main()
