"""Answer prompts with a Llama or Qwen3."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from infiniops_jax.cli.flags import add_model_flags, positive
from infiniops_jax.llama import LLM
from infiniops_jax.llama.llm import _Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", action="append", required=True, help="one user message; repeat it for more"
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, default=64, metavar="N", help="default: %(default)s"
    )
    add_model_flags(parser)
    parser.add_argument("--no-chat-template", action="store_true", help="continue each prompt as plain text")
    parser.add_argument("--json", action="store_true", help="print one JSON object a prompt, one a line")


def run(flags: argparse.Namespace) -> int:
    print(f"Loading {flags.model}", file=sys.stderr)
    llm = LLM(flags.model, dtype=flags.dtype, implementation=flags.implementation)
    tokenizer, options = llm._tokenizer, _Options(max_new_tokens=flags.max_new_tokens)
    if tokenizer is None:
        raise ValueError(f"The model {flags.model!r} has no tokenizer.json, so it cannot take text.")
    if flags.no_chat_template or tokenizer.chat_template is None:
        requests = llm._requests(flags.prompt, options)
    else:
        requests = llm._requests([[{"role": "user", "content": text}] for text in flags.prompt], options, {})

    if flags.json:
        for result in llm._complete(requests, options):
            print(json.dumps(dataclasses.asdict(result)), flush=True)
        return 0
    for request in requests:
        times: list[float] = []
        for piece in tokenizer.decode_stream(_timed(llm._run([request], options), times)):
            print(piece, end="", flush=True)
        print(flush=True)
        if len(times) > 1:
            print(
                f"[{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s]",
                file=sys.stderr,
            )
    return 0


def _timed(events: Iterator[tuple[Any, int, Any]], times: list[float]) -> Iterator[int]:
    for _, token, _ in events:
        times.append(time.perf_counter())
        yield token
