"""Answer prompts with a language model."""

import argparse
import sys
import time
from collections.abc import Callable, Set
from contextlib import ExitStack, closing

from tqdm import tqdm

from infiniops_jax.cli import terminal
from infiniops_jax.cli.answers import OrderedPrinter, Summary, as_record, footer, heading
from infiniops_jax.cli.entries import Entry
from infiniops_jax.cli.flags import add_model_flags, load_model
from infiniops_jax.cli.interrupts import Interrupts
from infiniops_jax.cli.job import Job
from infiniops_jax.cli.plan import Plan, Slot, checked_flags
from infiniops_jax.cli.prompts_file import FORMATS, read_prompts
from infiniops_jax.cli.request_hash import RequestHashes
from infiniops_jax.cli.results_file import ResultsFile, model_fields
from infiniops_jax.cli.sampling_flags import add_sampling_flags, flag_options
from infiniops_jax.llama import Result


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
    add_sampling_flags(parser)
    add_model_flags(parser)
    parser.add_argument("--tokenizer", help="a hub name or a folder (default: the model's own)")
    parser.add_argument(
        "--logprobs-mode",
        default="raw_logprobs",
        choices=["raw_logprobs", "processed_logprobs"],
        help="the model's own log-probabilities (the default), or those that tokens were drawn with",
    )
    parser.add_argument("--no-chat-template", action="store_true", help="continue each prompt as plain text")
    parser.add_argument("--json", action="store_true", help="print one JSON object an answer, one a line")
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="append each result to FILE as JSON, instead of printing it; a rerun does only what is missing",
    )


def run(flags: argparse.Namespace) -> int:
    options = flag_options(flags)
    checked_flags(options)  # Before any prompt is read.
    if flags.prompt and flags.format:
        raise ValueError("--format describes a --prompts-file, and cannot go with --prompt.")
    entries = (
        [Entry(f"Prompt {index}", text) for index, text in enumerate(flags.prompt)]
        if flags.prompt
        else read_prompts(flags.prompts_file, flags.format)
    )
    plan = Plan(entries, options)
    return _answer_to_stdout(plan, flags) if flags.output is None else _answer_to_file(plan, flags)


def _load(plan: Plan, done: Set[Slot], flags: argparse.Namespace) -> tuple[Job, Summary]:
    terminal.log(f"Loading {flags.model}")
    llm = load_model(flags, tokenizer=flags.tokenizer, logprobs_mode=flags.logprobs_mode)
    is_plain = not (flags.json or flags.output)
    if llm.tokenizer is None and (flags.prompt or is_plain):
        raise ValueError(
            f"The model {flags.model!r} has no tokenizer.json, so it cannot take or give text. "
            "It needs --json or --output, and token_ids in a .jsonl file."
        )
    job = Job(llm, plan, done, flags)
    return job, Summary(job, is_plain, speculates=flags.speculative_config is not None)


def _log_defaults(job: Job) -> None:
    if values := ", ".join(f"{name}={value}" for name, value in job.defaults_in_use().items()):
        terminal.log(f"Defaults from generation_config.json: {values}")


def _answer_to_stdout(plan: Plan, flags: argparse.Namespace) -> int:
    job, summary = _load(plan, set(), flags)
    _log_defaults(job)
    with Interrupts() as interrupts, ExitStack() as at_end:
        at_end.callback(summary.say)
        if flags.prompt and not flags.json and plan.answer_count == len(plan.entries):
            for slot in plan.slots():
                summary.add(slot, _stream(job, slot, interrupts))
        else:
            printer = OrderedPrinter(job, flags.json)
            at_end.callback(printer.print_the_rest)
            _run_batch(job, printer.add, summary, interrupts, not flags.prompt)
    return 1 if summary.errors else 0


def _answer_to_file(plan: Plan, flags: argparse.Namespace) -> int:
    hashes = RequestHashes(plan, flags.no_chat_template, flags.logprobs_mode, flags.tokenizer is not None)
    model = model_fields(flags.model, flags.revision, flags.quantization, flags.tokenizer)
    with closing(ResultsFile(flags.output, hashes, model)) as file:
        if file.done:
            terminal.log(f"{flags.output} already has {len(file.done):,} of {plan.answer_count:,} answers")
        if len(file.done) == plan.answer_count:
            file.prepare_to_append()
            return 0

        def append(slot: Slot, result: Result) -> None:
            file.append(as_record(job, slot, result), job.defaults(slot.prompt_index))

        job, summary = _load(plan, file.done, flags)
        file.require_defaults(job.defaults)
        _log_defaults(job)
        with Interrupts() as interrupts, ExitStack() as at_end:
            at_end.callback(summary.say)
            file.prepare_to_append()
            _run_batch(job, append, summary, interrupts, shows_bar=True)
    return 1 if summary.errors else 0


def _stream(job: Job, slot: Slot, interrupts: Interrupts) -> Result:
    terminal.write(heading(job.plan, slot))
    first_token_time, has_text = 0.0, False
    with ExitStack() as at_end:
        handle = job.submit(slot.prompt_index)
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
    terminal.write(footer(job, slot, result))
    if (tokens := len(result.token_ids)) > 1:
        terminal.log(f"[{tokens} tokens, {(tokens - 1) / seconds:.1f} tokens/s]")
    return result


def _run_batch(
    job: Job,
    save: Callable[[Slot, Result], None],
    summary: Summary,
    interrupts: Interrupts,
    shows_bar: bool,
) -> None:
    start, tokens = time.perf_counter(), 0
    bar = tqdm(
        total=job.plan.answer_count,
        initial=len(job.done),
        unit="answer",
        mininterval=0 if sys.stderr.isatty() else 10,  # A log needs few lines.
        miniters=1,
        smoothing=0,  # Prompts end in bursts.
        disable=not shows_bar,
    )
    with bar, closing(job.results(interrupts)) as results:
        for slot, result in results:
            save(slot, result)
            summary.add(slot, result)
            tokens += len(result.token_ids)
            bar.set_postfix_str(f"{tokens / (time.perf_counter() - start):,.0f} tokens/s", refresh=False)
            bar.update()
