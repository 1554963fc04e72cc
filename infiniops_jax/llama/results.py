"""What calls give back, and the errors that belong to one prompt."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """The answer to one prompt."""

    token_ids: list[int]  # The new tokens, the stop token included.
    text: str | None  # Without special tokens and end tokens. None without a tokenizer.
    logprobs: list[float]  # Of each new token, under the raw logits.
    finish_reason: str  # "stop", "length", "error" or "abort".
    error: str | None = None  # Why the request failed.


@dataclass(frozen=True)
class Update:
    """A request's progress since the update before. Joined together, its updates are its result."""

    token_ids: list[int]
    text: str | None  # Never half a character or a part of a stop string, so it may be empty.
    logprobs: list[float]
    finish_reason: str | None = None  # Only the last update has one.
    error: str | None = None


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
