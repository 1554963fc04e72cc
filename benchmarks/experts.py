"""Time a layer's router, `topk_softmax` and `fused_experts` under `fuse`, and print a Markdown table."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from engine_results import first_card
from engine_work import Record, failure
from expert_work import LAYERS, ExpertLayer, randomly_chosen
from jax_timing import normal, one_result
from workloads import seconds

import infiniops_jax as ops

_FORMATS: dict[str, Any] = {
    "bfloat16": lambda weight: weight,
    "fp8": jax.jit(partial(ops.quantize, format="fp8", activations="fp8")),
    "int4": jax.jit(partial(ops.quantize, format="int4", group_size=128)),
}
# Enough that the fewest experts that a launch reads are several times the L2, and that the host keeps up.
_MOST_LAYERS, _MOST_BYTES = 24, 30e9


def open_experts(layer: ExpertLayer) -> dict[str, int]:
    """For each routing, how many experts the tokens choose among, at random."""
    return {
        "random": layer.experts,
        "most empty": max(layer.experts // 8, layer.topk + 1),
        "same": layer.topk,
    }


def _expert_layer(x: jax.Array, bias: jax.Array, topk: int, router: jax.Array, w1: Any, w2: Any) -> jax.Array:
    logits = ops.gemm(x, router, bias, trans_b=True, implementation="cuda")
    shares, ids = ops.topk_softmax(logits, topk, renormalize=True, implementation="cuda")
    return ops.fused_experts(x, w1, w2, shares, ids, implementation="cuda")


def _records(layer: ExpertLayer, format: str, token_counts: Sequence[int]) -> Iterator[Record]:
    experts, topk, hidden, width = layer
    count = min(_MOST_LAYERS, int(_MOST_BYTES // (2 * experts * layer.expert_weights)))
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    weights = [
        (normal(experts, hidden), *(_FORMATS[format](normal(*shape)) for shape in shapes))
        for _ in range(count)
    ]
    expert_bytes = sum(matrices.nbytes for matrices in weights[0][1:]) / experts
    outputs = ops.fuse(lambda x, bias, weights: [_expert_layer(x, bias, topk, *each) for each in weights])
    launch = jax.jit(lambda *arguments: one_result(outputs(*arguments)))
    for tokens in token_counts:
        x = normal(tokens, hidden) * hidden**-0.5
        for routing, among in open_experts(layer).items():
            is_open = np.random.default_rng(0).permutation(experts) < among
            bias = jax.device_put(np.where(is_open, 0, -1e4).astype(x.dtype))
            name, read = f"{format}, {tokens} tokens, {routing}", randomly_chosen(among, topk, tokens)
            try:
                time = seconds(partial(launch, x, bias, weights), jax.block_until_ready) / count
            except Exception as error:
                yield failure(name, error)
                break
            work = {"bytes": read * expert_bytes, "flops": 2 * tokens * topk * layer.expert_weights}
            yield {"work": name, "seconds": time, "experts": read} | work


def _row(record: Record) -> str:
    if "error" in record:
        return f"| {record['work']} | FAILED: {record['error']} | | | |"
    time = record["seconds"]
    rates = f"{record['bytes'] / time / 1e9:,.0f} | {record['flops'] / time / 1e12:,.0f}"
    return f"| {record['work']} | {record['experts']:.1f} | {1e6 * time:,.1f} | {rates} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=list(LAYERS), default="Qwen3-30B", help="default: %(default)s")
    add("--formats", nargs="+", choices=list(_FORMATS), default=list(_FORMATS), help="default: all")
    add("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 2048], help="default: %(default)s")
    add("--save", type=Path, metavar="FILE", help="write the records as JSON")
    flags = parser.parse_args()
    card, records = first_card()[0], []
    print(f"A layer of {flags.model} on the {card}.\n")
    print("| Workload | Experts read | µs | GB/s | TFLOP/s |", "|---|---|---|---|---|", sep="\n")
    for format in flags.formats:
        for record in _records(LAYERS[flags.model], format, flags.tokens):
            print(_row(record), flush=True)
            records.append(record)
            if flags.save:
                flags.save.write_text(json.dumps({"card": card, "records": records}, indent=1) + "\n")
    return 1 if any("error" in record for record in records) else 0


if __name__ == "__main__":
    sys.exit(main())
