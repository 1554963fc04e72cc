"""Answer prompts with a Llama or Qwen3."""

import argparse
import dataclasses
import json
import sys
import time
from contextlib import closing, nullcontext
from typing import Any

from tqdm import tqdm

from infiniops_jax.cli.flags import add_model_flags, load_model, positive
from infiniops_jax.cli.prompts_file import read_prompts
from infiniops_jax.llama import LLM
from infiniops_jax.llama.completion import Completion
from infiniops_jax.llama.options import Options
from infiniops_jax.llama.prompts import Chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", help="one user message; repeat it for more")
    source.add_argument(
        "--prompts-file",
        metavar="FILE",
        help="one prompt a line; in a .jsonl file, objects with prompt, messages or token_ids; - is stdin",
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, default=64, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="default: 0, off")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="default: 1, off")
    parser.add_argument("--seed", type=int, metavar="N", help="default: fresh draws")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="ends an answer; repeat it for more")
    add_model_flags(parser)
    parser.add_argument("--no-chat-template", action="store_true", help="continue each prompt as plain text")
    parser.add_argument("--json", action="store_true", help="print one JSON object a prompt, one a line")


def run(flags: argparse.Namespace) -> int:
    names = "max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop"
    options = Options(**{name: getattr(flags, name) for name in names})
    prompts: dict[str, Any] = (
        {f"Prompt {index}": text for index, text in enumerate(flags.prompt)}
        if flags.prompt
        else read_prompts(flags.prompts_file)
    )

    print(f"Loading {flags.model}", file=sys.stderr)
    llm = load_model(flags)
    if llm.tokenizer is None and (flags.prompt or not flags.json):
        raise ValueError(
            f"The model {flags.model!r} has no tokenizer.json, so it cannot take or give text. "
            "It needs --json, and token_ids in a .jsonl file."
        )
    as_chat = llm.tokenizer and llm.tokenizer.chat_template is not None and not flags.no_chat_template
    given = [
        Chat([{"role": "user", "content": prompt}], {}) if as_chat and isinstance(prompt, str) else prompt
        for prompt in prompts.values()
    ]
    requests = llm._prepare(given, options, name=list(prompts).__getitem__)

    if flags.prompt and not flags.json:
        for request in requests:
            _stream(llm, request)
    else:
        _run_batch(llm, requests, flags)
    return 0


def _stream(llm: LLM, completion: Completion) -> None:
    request, first_token_time = completion.request, 0.0
    with closing(llm._pieces(completion)) as pieces:
        for piece in pieces:
            print(piece, end="", flush=True)
            if request.logprobs and not first_token_time:
                first_token_time = time.perf_counter()
    print(flush=True)
    if (tokens := len(request.logprobs)) > 1:
        rate = (tokens - 1) / (time.perf_counter() - first_token_time)
        print(f"[{tokens} tokens, {rate:.1f} tokens/s]", file=sys.stderr)


def _run_batch(llm: LLM, requests: list[Completion], flags: argparse.Namespace) -> None:
    start, tokens = time.perf_counter(), 0
    interval = 0.1 if sys.stderr.isatty() else 10  # A log needs few lines.
    bar = tqdm(total=len(requests), unit="prompt", mininterval=interval, disable=not flags.prompts_file)
    with bar, closing(llm._as_completed(requests)) as results:
        for _, result in results:
            line = json.dumps(dataclasses.asdict(result)) if flags.json else result.text
            # One write, so that Ctrl-C leaves whole lines.
            with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
                print(f"{line}\n", end="", flush=True)
            tokens += len(result.token_ids)
            bar.set_postfix_str(f"{tokens / (time.perf_counter() - start):,.0f} tokens/s", refresh=False)
            bar.update()
