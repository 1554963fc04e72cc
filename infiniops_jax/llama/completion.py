"""One prompt's request together with its text, and the result that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

from infiniops_jax.engine.request import Request
from infiniops_jax.text.detokenizer import Detokenizer
from infiniops_jax.text.stream import TextStream
from infiniops_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Result:
    """What one prompt gave."""

    token_ids: list[int]  # The new tokens, the stop token included.
    text: str | None  # Without special tokens and end tokens. None without a tokenizer.
    logprobs: list[float]  # Of each new token, under the raw logits.
    finish_reason: str  # "stop", "length" or "error".
    error: str | None = None  # Why the request failed.


class Completion:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        begins_answer: bool,
        stops: Sequence[str],
        end_tokens: frozenset[int],
    ) -> None:
        """`end_tokens` are the model's, even if the request goes on past them.

        With `begins_answer`, the new tokens are a text of their own. Otherwise they continue the prompt's.
        """
        self.request, self._stops, self._end_tokens = request, stops, end_tokens
        self._vocabulary = tokenizer._vocabulary if tokenizer else None
        self._begins_answer = begins_answer
        self._stream: TextStream | None = None
        if stops:
            self.watch_text()

    @property
    def finished(self) -> bool:
        """Whether it has a result. One that was cancelled has none."""
        return self.request.finish_reason not in (None, "cancelled")

    def watch_text(self) -> TextStream:
        """Makes the text token by token. Call it before the request starts."""
        assert self._vocabulary is not None
        if self._stream is None:
            ends = {token: self._vocabulary.spelling(token) for token in self._end_tokens}
            self._stream = TextStream(self._detokenizer(), self._stops, self._vocabulary.special | ends)
            self.request.stops_at = self._stream.add
        return self._stream

    def result(self) -> Result:
        request = self.request
        assert request.finish_reason
        tokens = request.tokens[request.prompt_length :].tolist()
        if self._stream and self._stream.stopped:
            text: str | None = self._stream.text
        else:
            text = self._detokenizer().decode(tokens) if self._vocabulary else None
        return Result(tokens, text, request.logprobs.tolist(), request.finish_reason, request.error)

    def _detokenizer(self) -> Detokenizer:
        assert self._vocabulary is not None
        prompt = () if self._begins_answer else self.request.tokens[: self.request.prompt_length]
        return Detokenizer(self._vocabulary, self._end_tokens, prompt)
