"""Time SmolLM2's bfloat16 decode on the CPU, in infiniops_jax and in transformers."""

import os
import statistics
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from infiniops_jax.cli.bench import measure
from infiniops_jax.cli.flags import DEFAULT_MODEL
from infiniops_jax.llama import LLM

INPUT, OUTPUT = 32, 128


def transformers_rate() -> float:
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16)
    prompt = torch.tensor(np.random.default_rng(0).integers(model.config.vocab_size, size=(1, INPUT)))

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                do_sample=False,
            )
        return time.perf_counter() - start

    seconds(8)
    first, whole = (statistics.median(seconds(tokens) for _ in range(3)) for tokens in (1, OUTPUT))
    return (OUTPUT - 1) / (whole - first)


if __name__ == "__main__":
    llm = LLM(DEFAULT_MODEL, dtype="bfloat16", prefix_caching=False, implementation="cpu")
    ours, theirs = measure(llm, 1, INPUT, OUTPUT)["decode_tokens_per_s"] or 0, transformers_rate()
    print(f"{os.cpu_count()} cores, input {INPUT}, output {OUTPUT}")
    print(f"ours {ours:.1f} tokens/s, transformers {theirs:.1f} tokens/s, ratio {ours / theirs:.2f}")
