"""What calls give back, and the errors that belong to one prompt."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """One answer to one prompt. The further log-probabilities are `None` unless the request asks for them."""

    token_ids: list[int]  # The new tokens, the stop token included.
    text: str | None  # Without special tokens and end tokens. None without a tokenizer.
    logprobs: list[float]  # Of each new token, as `logprobs_mode` says.
    finish_reason: str  # "stop", "length", "error" or "abort".
    error: str | None = None  # Why the request failed.
    top_logprobs: list[dict[int, float]] | None = None  # At each new token: by id, best first.
    prompt_logprobs: list[float | None] | None = None  # Of each token of the prompt. The first is None.
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    draft_tokens: int = 0  # With speculation, the drafts that were verified within the request's limit.
    accepted_tokens: int = 0  # Those of them that held.


@dataclass(frozen=True)
class Update:
    """An answer's progress since its update before. Joined together, its updates are its result."""

    token_ids: list[int]
    text: str | None  # Never half a character or a part of a stop string, so it may be empty.
    logprobs: list[float]
    finish_reason: str | None = None  # Only an answer's last update has one.
    error: str | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None  # Only an answer's first update has these two.
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    sample: int = 0  # Which of the `n` answers it belongs to.


@dataclass(frozen=True)
class Stats:
    """How busy an `LLM` is. Each of `n` answers is a request. The last five count from its start."""

    running_requests: int
    waiting_requests: int
    kv_cache_pages_in_use: int  # Pages that only the prefix cache keeps do not count.
    kv_cache_pages: int  # Of the pool at its largest.
    prefix_cache_queries: int  # The tokens of the requests that have started.
    prefix_cache_hits: int  # Those of them that did not have to be computed.
    preemptions: int
    draft_tokens: int = 0  # As in `Result`.
    accepted_tokens: int = 0


class PromptError(ValueError):
    """A prompt that cannot run. `index` is its place in the call, and `reason` is a clause about it."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)  # So that it can be pickled.
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return f"Prompt {self.index}: {self.reason}."


class GenerationError(RuntimeError):
    """The failure of a request. `results` holds every prompt's result, those that failed included."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__(results)
        self.results = results

    def __str__(self) -> str:
        failed = [index for index, result in enumerate(self.results) if result.error]
        others = f" {len(failed)} of the {len(self.results)} prompts failed." if len(failed) > 1 else ""
        return f"Prompt {failed[0]}: {self.results[failed[0]].error}{others}"
