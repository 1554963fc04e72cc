"""One prompt, from its submission to its last token."""

from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Sampling(NamedTuple):
    seed: int = 0  # 64 bits.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Sampling()


class Request:
    def __init__(
        self,
        prompt: Iterable[int],
        max_new_tokens: int,
        end_tokens: frozenset[int] = frozenset(),
        sampling: Sampling = GREEDY,
    ) -> None:
        self.tokens = array("i", prompt)  # The prompt, then the new tokens that the host has read.
        self.logprobs = array("f")
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + max_new_tokens
        self.end_tokens, self.sampling = end_tokens, sampling
        self.stops_at: Callable[[int], bool] | None = None  # Is shown each new token.
        self.finish_reason: str | None = None if max_new_tokens else "length"
        self.error: str | None = None

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if (self.stops_at and self.stops_at(token)) or token in self.end_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def fail(self) -> None:
        """End it, because the logits for its next token were not finite."""
        self.error = (
            f"The logits for new token {len(self.logprobs) + 1} were not finite, because an activation "
            "overflowed or the weights are damaged. If the model runs in float16, try bfloat16."
        )
        self.finish_reason = "error"

    def mend(self) -> None:
        """Complete an `add` or a `fail` that an interrupt cut short, or undo it."""
        del self.tokens[self.prompt_length + len(self.logprobs) :]
        if self.error:
            self.finish_reason = "error"
        elif self.logprobs and self.tokens[-1] in self.end_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = self.finish_reason or "length"
