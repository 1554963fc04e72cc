"""One prompt's request together with its text, and the result that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

from infiniops_jax.llama.request import Request
from infiniops_jax.llama.text import TextStream
from infiniops_jax.llama.tokenizer import Tokenizer


@dataclass(frozen=True)
class Result:
    """What one prompt gave."""

    token_ids: list[int]  # The new tokens, the stop token included.
    text: str | None  # Without special tokens. None if the model has no tokenizer.
    logprobs: list[float]  # Of each new token, under the raw logits.
    finish_reason: str  # "stop", "length" or "error".
    error: str | None = None  # Why the request failed.


class Completion:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        is_chat: bool,
        stops: Sequence[str],
        end_tokens: frozenset[int],
    ) -> None:
        """`end_tokens` are the model's, even if the request goes on past them."""
        self.request, self._tokenizer, self._stops = request, tokenizer, stops
        self._stream: TextStream | None = None
        if stops:
            self.watch_text()

    @property
    def finished(self) -> bool:
        """Whether it has a result. One that was cancelled has none."""
        return self.request.finish_reason not in (None, "cancelled")

    def watch_text(self) -> TextStream:
        """Makes the text token by token. Call it before the request starts."""
        assert self._tokenizer is not None
        if self._stream is None:
            self._stream = TextStream(self._tokenizer.decode, self._stops)
            self.request.stops_at = self._stream.add
        return self._stream

    def result(self) -> Result:
        request = self.request
        assert request.finish_reason
        tokens = request.tokens[request.prompt_length :].tolist()
        if self._stream and self._stream.stopped:
            text: str | None = self._stream.text
        else:
            text = self._tokenizer.decode(tokens) if self._tokenizer else None
        return Result(tokens, text, request.logprobs.tolist(), request.finish_reason, request.error)
