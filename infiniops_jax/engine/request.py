"""Requests, and the calls that they belong to."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Sampling(NamedTuple):
    """One request's sampling parameters, as the device takes them."""

    seed: int = 0  # 64 bits.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Sampling()


class Request:
    """One prompt and its new tokens. Other threads may read it while the engine appends to it."""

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
        try:
            stops = self.stops_at is not None and self.stops_at(token)
        except Exception as error:  # It is this request's alone.
            self.fail(f"The check of new token {len(self.logprobs) + 1} raised {error!r}.")
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)  # Last, so that a reader who counts these finds as many tokens.
        if stops or token in self.end_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def fail_on_logits(self) -> None:
        self.fail(
            f"The logits for new token {len(self.logprobs) + 1} were not finite, because an activation "
            "overflowed or the weights are damaged. If the model runs in float16, try bfloat16."
        )

    def fail(self, reason: str) -> None:
        self.error, self.finish_reason = reason, "error"


class Call:
    """The requests that one caller submits together. They enter the engine in the same step."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.ended: list[Request] = []  # In the order in which they did.
        self.error: BaseException | None = None  # Of a step that failed. The other requests then never end.
        self.is_awaited = False  # Its caller waits for it, or did a few steps ago.

    @property
    def has_ended(self) -> bool:
        return len(self.ended) == len(self.requests)
