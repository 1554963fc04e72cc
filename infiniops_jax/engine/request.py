"""Requests, and the calls that they belong to."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from infiniops_jax.ops.pick_tokens import MAX_TOP

MAX_TOP_LOGPROBS = MAX_TOP
TopLogprobs = dict[int, float]  # By token, best first.


class Sampling(NamedTuple):
    """One request's sampling parameters, as the device takes them."""

    seed: int = 0  # 64 bits.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Sampling()


class Extras(NamedTuple):
    """A request's options that the plain greedy and sampled steps lack."""

    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_new_tokens: int = 0
    top_logprobs: int = 0

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


NO_EXTRAS = Extras()


class Grammar(Protocol):
    """The tokens that may come next in one answer."""

    def fill_mask(self, words: np.ndarray) -> None:
        """Set bit `t % 32` of word `t // 32` if token `t` may."""

    def add(self, token: int) -> bool:
        """Whether the answer is now complete. It raises if the grammar has failed."""


class PromptScores:
    """The log-probabilities of a prompt's tokens from the second on, as far as they are known."""

    def __init__(self, top_count: int) -> None:
        self.top_count = top_count
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []

    def add(self, start: int, logprobs: Sequence[float], top_logprobs: Sequence[TopLogprobs]) -> None:
        """Those of the tokens after position `start`. A preempted request computes some again."""
        known = len(self.logprobs) - start
        assert known >= 0
        self.top_logprobs += top_logprobs[known:]
        self.logprobs += logprobs[known:]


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
        self.top_logprobs: list[TopLogprobs] = []
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + max_new_tokens
        self.end_tokens, self.sampling = end_tokens, sampling
        self.extras: Extras | None = None  # With any, even `NO_EXTRAS`, the sampler picks its tokens.
        self.grammar: Grammar | None = None  # It needs `extras`.
        self.group = b""  # The answers to one prompt have their own. They share pages with no prefix cache.
        self.scores: PromptScores | None = None
        self.computes_scores = self.only_scores = False
        self.draft_tokens = self.accepted_tokens = 0
        self.needs_plain_steps = False  # Its logits were not finite in a step with drafts.
        self.stops_at: Callable[[int], bool] | None = None  # Is shown each new token.
        self.finish_reason: str | None = None if max_new_tokens else "length"
        self.error: str | None = None

    def await_scores(self, scores: PromptScores, computes_them: bool) -> None:
        """The first of a prompt's answers computes them for all."""
        self.scores, self.computes_scores = scores, computes_them
        if self.finish_reason:  # It runs as if for one token, which `add` drops.
            self.finish_reason, self.max_length, self.only_scores = None, self.max_length + 1, True

    @property
    def first_unscored(self) -> int | None:
        """The first position of the prompt whose logits it still needs for its scores, if there is one."""
        if self.scores and self.computes_scores and len(self.scores.logprobs) < self.prompt_length - 1:
            return len(self.scores.logprobs)
        return None

    def add(self, token: int, logprob: float) -> None:
        if self.only_scores:
            self.finish_reason = "length"
            return
        try:
            is_complete = self.grammar is not None and self.grammar.add(token)
            stops = self.stops_at is not None and self.stops_at(token)
        except Exception as error:  # It is this request's alone.
            self.fail(f"The check of new token {len(self.logprobs) + 1} raised {error!r}.")
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)  # Last, so that a reader who counts these finds as many tokens.
        if stops or is_complete or token in self.end_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def fail_on_logprob(self, logprob: float) -> None:
        """The sampler gives -inf if the logits are sound and the options leave no token."""
        token = f"new token {len(self.logprobs) + 1}"
        if logprob == -math.inf:
            self.fail(
                f"Every choice for {token} is ruled out by `logit_bias`, `min_new_tokens` or the grammar."
            )
        else:
            self.fail_on_logits(token)

    def fail_on_logits(self, place: str) -> None:
        self.fail(
            f"The logits for {place} were not finite, because an activation "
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
