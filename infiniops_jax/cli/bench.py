"""Time prefill and decode through LLM.generate, host work included."""

import argparse
import json
import statistics
import time
from typing import Any

import numpy as np

from infiniops_jax.cli.answers import acceptance
from infiniops_jax.cli.flags import add_load_format_flag, add_model_flags, load_model, positive
from infiniops_jax.llama import LLM
from infiniops_jax.llama.sampling_params import OFF


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_load_format_flag(parser)
    for flag, default in {"--input-len": 32, "--output-len": 128, "--batch-size": 1}.items():
        parser.add_argument(flag, type=positive, default=default, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(flags: argparse.Namespace) -> int:
    llm = load_model(flags, load_format=flags.load_format, prefix_caching=False)
    rates = measure(llm, flags.batch_size, flags.input_len, flags.output_len)
    stats, speculates = llm.stats(), flags.speculative_config is not None
    if flags.json:
        settings = {name: getattr(flags, name) for name in ("model", "batch_size", "input_len", "output_len")}
        counts = {"draft_tokens": stats.draft_tokens, "accepted_tokens": stats.accepted_tokens}
        print(json.dumps(settings | rates | (counts if speculates else {})))
    else:
        for name, rate in rates.items():
            if rate is not None:
                print(f"{name.split('_')[0]:8}{rate:12,.1f} tokens/s")
        if speculates:
            print(acceptance(stats.draft_tokens, stats.accepted_tokens))
    return 0


def measure(
    llm: LLM, batch_size: int, input_len: int, output_len: int, repeats: int = 3, **options: Any
) -> dict[str, float | None]:
    """Prefill is a call that makes one token. Decode is what more tokens add to that call."""
    options = {**OFF, **options}  # So that a checkpoint's own defaults do not change what is timed.
    prompts = np.random.default_rng(0).integers(llm.model.vocab_size, size=(batch_size, input_len)).tolist()

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        results = llm.generate(prompts, max_new_tokens=tokens, ignore_eos=True, **options)
        if (made := len(results[0].token_ids)) < tokens:
            raise ValueError(
                f"After an input of {input_len} the model has room for {made} tokens, not {tokens}."
            )
        return time.perf_counter() - start

    seconds(output_len)  # Compiles, and sizes the pool.
    seconds(1)  # Compiles too, if its block table is narrower.
    first = statistics.median(seconds(1) for _ in range(repeats))
    decode = None
    if output_len > 1:
        whole = statistics.median(seconds(output_len) for _ in range(repeats))
        decode = batch_size * (output_len - 1) / (whole - first)
    return {"prefill_tokens_per_s": batch_size * input_len / first, "decode_tokens_per_s": decode}
