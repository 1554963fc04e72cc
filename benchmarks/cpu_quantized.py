"""Time SmolLM2-360M on the CPU in bfloat16, fp8 and int4, and in llama.cpp's Q4_0, and print a table."""

import os
import statistics
import sys
from collections import defaultdict

from cpu import SCENARIOS, Scenario, Seconds, our_seconds, parse_flags, rate
from peer_llama_cpp import LlamaCpp, settings_of

from infiniops_jax import providers
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.llama import LLM

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUANTIZATIONS = {"bfloat16": None, "fp8": "fp8", "int4": "int4"}
PEER_SETTINGS = settings_of("Q4_0")


def row(scenario: Scenario, seconds: Seconds) -> str:
    medians = {who: statistics.median(times) for who, times in seconds.items()}
    best = min(map(str, PEER_SETTINGS), key=medians.__getitem__)
    rates = [rate(scenario, seconds[who]) for who in (*QUANTIZATIONS, best)]
    ratios = [f"{medians[who] / medians['int4']:.2f}" for who in ("bfloat16", best)]
    return f"| {' | '.join((scenario.name, *rates, *ratios, best))} |"


def main() -> None:
    flags, scenarios = parse_flags(__doc__, [s for s in SCENARIOS if s.name in ("Decode", "Prefill")])
    os.environ["PJRT_NPROC"] = str(flags.threads)  # The size of XLA's pool.
    llms = {
        name: LLM(MODEL, dtype="bfloat16", quantization=scheme, prefix_caching=False, implementation="cpu")
        for name, scheme in QUANTIZATIONS.items()
    }
    folder = flags.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = ModelFiles(MODEL).require("model.safetensors").parent
    peer = LlamaCpp(folder, checkpoint, avx2_only=os.environ.get("INFINIOPS_CPU_ISA") == "avx2")

    results: dict[Scenario, Seconds] = {scenario: defaultdict(list) for scenario in scenarios}
    for scenario, seconds in results.items():
        for llm in llms.values():
            our_seconds(llm, scenario)  # Compiles, and sizes the pool.
        sizes = scenario.batch, scenario.prompt, scenario.output - 1
        for _ in range(flags.rounds):
            for name, llm in llms.items():
                seconds[name].append(our_seconds(llm, scenario))
            for setting in PEER_SETTINGS:
                seconds[str(setting)].append(peer.seconds(setting, flags.threads, *sizes))
            latest = "; ".join(f"{times[-1]:.2f} s with {who}" for who, times in seconds.items())
            print(f"{scenario.name}: {latest}", file=sys.stderr)

    print(f"{flags.threads} threads, {providers.CPU.instruction_set}. Rates are in tokens/s.\n")
    print("| Scenario | bfloat16 | fp8 | int4 | llama.cpp | int4 / bfloat16 | int4 / llama.cpp | Its best |")
    print(f"{'|---' * 8}|")
    for scenario, seconds in results.items():
        print(row(scenario, seconds))


if __name__ == "__main__":
    main()
