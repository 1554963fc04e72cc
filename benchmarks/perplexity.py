"""A model's perplexity on the start of a text file, through `LLM.generate`.

The text's tokens are cut into windows that do not overlap, and each window is scored with no other
context. Perplexity is the exponential of the mean negative log-probability of the tokens, of which
the first in each window has none.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from infiniops_jax.llama import LLM


def cut(tokens: Sequence[int], window: int, count: int) -> list[list[int]]:
    if window < 2 or count < 1:
        raise SystemExit("--window must be at least 2, and --windows at least 1.")
    if len(tokens) < window * count:
        raise SystemExit(f"The text has {len(tokens)} tokens, too few for {count} windows of {window}.")
    return [list(tokens[start : start + window]) for start in range(0, window * count, window)]


def our_logprobs(llm: LLM, windows: list[list[int]]) -> list[float]:
    results = llm.generate(windows, max_new_tokens=0, prompt_logprobs=True)
    return [each for result in results for each in result.prompt_logprobs or () if each is not None]


def transformers_logprobs(model: str, dtype: str, windows: list[list[int]]) -> list[float]:
    import torch
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    logprobs = []
    for tokens in torch.tensor(windows):
        with torch.no_grad():
            logits = reference(tokens[None]).logits[0, :-1].float()
        logprobs += logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()
    return logprobs


def report(name: str, logprobs: list[float]) -> None:
    print(f"{name}: perplexity {math.exp(-statistics.fmean(logprobs)):.3f} over {len(logprobs)} tokens")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--window", type=int, default=1024, help="the tokens in a window")
    parser.add_argument("--windows", type=int, default=16, help="how many windows to score")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--quantization", choices=["fp8", "int4"], help="quantise the model as it loads")
    either.add_argument("--transformers", action="store_true", help="score with transformers too, on the CPU")
    options = parser.parse_args(arguments)

    text = options.text.read_text(encoding="utf-8")
    llm = LLM(options.model, dtype=options.dtype, quantization=options.quantization)
    if llm.tokenizer is None:
        raise SystemExit(f"{options.model} has no tokenizer.")
    windows = cut(llm.tokenizer.encode(text), options.window, options.windows)
    report("infiniops_jax", our_logprobs(llm, windows))
    if options.transformers:
        report("transformers", transformers_logprobs(options.model, options.dtype, windows))


if __name__ == "__main__":
    main()
