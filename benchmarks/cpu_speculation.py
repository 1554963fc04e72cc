"""Time n-gram drafts for SmolLM2-360M on the CPU, and count how many drafts of SmolLM2-135M hold for it."""

import argparse
import statistics
import time
from functools import partial
from typing import Any, NamedTuple

from infiniops_jax import providers
from infiniops_jax.llama import LLM, Result

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
_DRAFTS, _NEW_TOKENS = 3, 160
_NOTICE = (
    "The library on Harbour Street will close for repairs from Monday the third of March. During that time, "
    "books can be returned at the town hall, where a box stands beside the main door. Loans that fall due "
    "while the library is closed are extended by four weeks, and no fines will be charged. The reading group "
    "will meet in the back room of the bakery on Thursday evenings, and the story hour for children moves to "
    "the school gym. When the library opens again, it will have a new roof, a lift to the upper floor and "
    "twelve more desks. We thank all our readers for their patience."
)
_CODE = """def load_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            if name not in scores:
                scores[name] = []
            scores[name].append(float(value))
    averages = {}
    for name, values in scores.items():
        averages[name] = sum(values) / len(values)
    return averages
"""
TASKS = {
    "Repeating a notice": f"Repeat the following notice word for word.\n\n{_NOTICE}",
    "Renaming in code": f"Rename `load_scores` to `read_averages` in this code.\n\n```python\n{_CODE}```",
    "A story, which quotes nothing": "Write a story about a lighthouse keeper who finds a map.",
}
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Give me five tips for a job interview.",
    "What are the main differences between cats and dogs as pets?",
    "A train travels 180 km in 2 hours. How far does it go in 5 hours? Show the steps.",
    "Write a short email that asks a colleague to move a meeting.",
    "Describe how bread is made.",
    "Write a story about a robot that learns to paint.",
]


class Run(NamedTuple):
    """One answer, and its tokens a second."""

    result: Result
    decode_rate: float  # After the first token.
    call_rate: float


def _answers(llm: LLM, texts: list[str], **sampling: Any) -> list[Result]:
    return llm.chat([[{"role": "user", "content": text}] for text in texts], **sampling)


def _timed(llm: LLM, text: str) -> Run:
    start = time.perf_counter()
    handle = llm.submit([{"role": "user", "content": text}], max_new_tokens=_NEW_TOKENS, temperature=0)
    arrivals = [(time.perf_counter(), len(update.token_ids)) for update in handle]
    result, (first, at_first), (last, _) = handle.result(), arrivals[0], arrivals[-1]
    count = len(result.token_ids)
    return Run(result, (count - at_first) / (last - first), count / (last - start))


def time_ngrams(rounds: int) -> None:
    load = partial(LLM, TARGET, dtype="bfloat16", prefix_caching=False, implementation="cpu")
    llms = load(), load(speculative_config={"method": "ngram"})
    print(f"{providers.CPU.instruction_set}. Rates are in tokens/s, after the first token.\n")
    print("| Task | Plain | N-grams | Ratio | With the prompt's time | Drafts that held |")
    print(f"{'|---' * 6}|")
    for name, text in TASKS.items():
        turns = [[_timed(llm, text) for llm in llms] for _ in range(1 + rounds)][1:]  # The first compiles.
        plain, drafted = (statistics.median(turn[side].decode_rate for turn in turns) for side in (0, 1))
        whole_call = statistics.median(turn[1].call_rate / turn[0].call_rate for turn in turns)
        result = turns[0][1].result
        held = f"{result.accepted_tokens} of {result.draft_tokens}, for {len(result.token_ids)} tokens"
        print(f"| {name} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} | {whole_call:.2f} | {held} |")


def count_acceptance() -> None:
    """The acceptance length is the tokens that a step gives: its accepted drafts, and one more."""
    config = {"model": DRAFT, "num_speculative_tokens": _DRAFTS, "adaptive": False}
    llm = LLM(TARGET, dtype="bfloat16", speculative_config=config)
    for temperature in (0.0, 0.7):
        results = _answers(llm, QUESTIONS, max_new_tokens=_NEW_TOKENS, temperature=temperature, seed=0)
        held, drafted = sum(r.accepted_tokens for r in results), sum(r.draft_tokens for r in results)
        length = 1 + _DRAFTS * held / drafted
        print(f"Temperature {temperature}: {held} of {drafted} drafts held, a length of {length:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ngram", "acceptance"])
    parser.add_argument("--rounds", type=int, default=5, help="how often each task is timed")
    flags = parser.parse_args()
    if flags.part == "ngram":
        time_ngrams(flags.rounds)
    else:
        count_acceptance()


if __name__ == "__main__":
    main()
