"""Answer prompts with a language model."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from tqdm import tqdm

from infiniops_jax.cli import terminal
from infiniops_jax.cli.answers import OrderedPrinter, Summary, as_record, heading
from infiniops_jax.cli.entries import Entry
from infiniops_jax.cli.flags import add_model_flags, load_model, positive
from infiniops_jax.cli.interrupts import Interrupts
from infiniops_jax.cli.job import Job, sampling_flags
from infiniops_jax.cli.prompts_file import FORMATS, read_prompts
from infiniops_jax.cli.results_file import ResultsFile, request_hash
from infiniops_jax.llama import Result, SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", help="one user message; repeat it for more")
    source.add_argument(
        "--prompts-file",
        metavar="FILE",
        help="one prompt a line, a table with a prompt column, or JSON objects with prompt, messages or "
        "token_ids; - is stdin",
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="of the prompts file (default: by its extension, else text)"
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, metavar="N", help="default: until the model or its context ends"
    )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="default: 0, off")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="default: 1, off")
    parser.add_argument("--seed", type=int, metavar="N", help="default: fresh draws")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="ends an answer; repeat it for more")
    add_model_flags(parser)
    parser.add_argument("--no-chat-template", action="store_true", help="continue each prompt as plain text")
    parser.add_argument("--json", action="store_true", help="print one JSON object a prompt, one a line")
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="append each result to FILE as JSON, instead of printing it; a rerun does only what is missing",
    )


def run(flags: argparse.Namespace) -> int:
    SamplingParams(**sampling_flags(flags))  # Checks them before any file is read.
    if flags.prompt and flags.format:
        raise ValueError("--format describes a --prompts-file, and cannot go with --prompt.")
    entries = (
        [Entry(f"Prompt {index}", text) for index, text in enumerate(flags.prompt)]
        if flags.prompt
        else read_prompts(flags.prompts_file, flags.format)
    )
    return _answer_to_stdout(entries, flags) if flags.output is None else _answer_to_file(entries, flags)


def _load(entries: list[Entry], indices: Sequence[int], flags: argparse.Namespace) -> tuple[Job, Summary]:
    terminal.log(f"Loading {flags.model}")
    llm, is_plain = load_model(flags), not (flags.json or flags.output)
    if llm.tokenizer is None and (flags.prompt or is_plain):
        raise ValueError(
            f"The model {flags.model!r} has no tokenizer.json, so it cannot take or give text. "
            "It needs --json or --output, and token_ids in a .jsonl file."
        )
    job = Job(llm, entries, indices, flags)
    return job, Summary(job, is_plain)


def _answer_to_stdout(entries: list[Entry], flags: argparse.Namespace) -> int:
    job, summary = _load(entries, range(len(entries)), flags)
    with Interrupts() as interrupts, ExitStack() as at_end:
        at_end.callback(summary.say)
        if flags.prompt and not flags.json:
            for index in range(len(entries)):
                summary.add(index, _stream(job, index, interrupts))
        else:
            printer = OrderedPrinter(entries, flags.json)
            at_end.callback(printer.print_the_rest)
            _run_batch(job, printer.add, summary, interrupts, not flags.prompt)
    return 1 if summary.errors else 0


def _answer_to_file(entries: list[Entry], flags: argparse.Namespace) -> int:
    options = sampling_flags(flags)
    hashes = [request_hash(entry, options, flags.no_chat_template) for entry in entries]
    with closing(ResultsFile(flags.output, hashes, flags.model, flags.revision, flags.quantization)) as file:
        missing = [index for index in range(len(entries)) if index not in file.done]
        if file.done:
            terminal.log(f"{flags.output} already has {len(file.done):,} of {len(entries):,} answers")
        if not missing:
            file.prepare_to_append()
            return 0

        def append(index: int, result: Result) -> None:
            file.append(as_record(index, entries[index], result))

        job, summary = _load(entries, missing, flags)
        with Interrupts() as interrupts, ExitStack() as at_end:
            at_end.callback(summary.say)
            file.prepare_to_append()
            _run_batch(job, append, summary, interrupts, shows_bar=True)
    return 1 if summary.errors else 0


def _stream(job: Job, index: int, interrupts: Interrupts) -> Result:
    terminal.write(heading(job.entries, index))
    first_token_time, has_text = 0.0, False
    with ExitStack() as at_end:
        handle = job.submit(index)
        at_end.callback(handle.abort)
        for update in interrupts.allowed_in(iter(handle)):
            # Before the write, because the engine runs on while a write blocks.
            first_token_time = first_token_time or time.perf_counter()
            if update.text and not has_text:
                has_text = True
                at_end.enter_context(terminal.holding_stderr())
                at_end.callback(terminal.write, "\n")
            terminal.write(update.text or "")
    seconds, result = time.perf_counter() - first_token_time, handle.result()
    if not has_text:
        terminal.write("\n")
    if (tokens := len(result.token_ids)) > 1:
        terminal.log(f"[{tokens} tokens, {(tokens - 1) / seconds:.1f} tokens/s]")
    return result


def _run_batch(
    job: Job,
    save: Callable[[int, Result], None],
    summary: Summary,
    interrupts: Interrupts,
    shows_bar: bool,
) -> None:
    start, tokens, total = time.perf_counter(), 0, len(job.entries)
    bar = tqdm(
        total=total,
        initial=total - len(job.indices),
        unit="prompt",
        mininterval=0 if sys.stderr.isatty() else 10,  # A log needs few lines.
        miniters=1,
        smoothing=0,  # Prompts end in bursts.
        disable=not shows_bar,
    )
    with bar, closing(job.results(interrupts)) as results:
        for index, result in results:
            save(index, result)
            summary.add(index, result)
            tokens += len(result.token_ids)
            bar.set_postfix_str(f"{tokens / (time.perf_counter() - start):,.0f} tokens/s", refresh=False)
            bar.update()
