"""Joins a request to its text."""

from typing import Any

from infiniops_jax.engine.request import Request
from infiniops_jax.llama.results import Result
from infiniops_jax.llama.sampling_params import SamplingParams
from infiniops_jax.text.detokenizer import Detokenizer
from infiniops_jax.text.stream import TextStream
from infiniops_jax.text.tokenizer import Tokenizer


class Completion:
    """One answer's request, and what turns its tokens into text."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        begins_answer: bool,
        params: SamplingParams,
        end_tokens: frozenset[int],
    ) -> None:
        """`end_tokens` include the model's, even if the request goes on past them.

        With `begins_answer`, the new tokens are a text of their own. Otherwise they continue the prompt's.
        """
        self.request, self.params, self._end_tokens = request, params, end_tokens
        self._vocabulary = tokenizer._vocabulary if tokenizer else None
        self._begins_answer = begins_answer
        # The engine's thread looks for stop strings, so that one takes effect at the same step each time.
        self._until_stop = self.new_text_stream() if params.stop else None
        if self._until_stop:
            request.stops_at = self._until_stop.add

    def new_text_stream(self) -> TextStream | None:
        """Each reader makes the text with its own, so that no two threads change one."""
        if self._vocabulary is None:
            return None
        if not self.params.stop:
            return TextStream(self._detokenizer(), (), {})
        ends = {token: self._vocabulary.spelling(token) for token in self._end_tokens}
        textless = self._vocabulary.special | ends
        return TextStream(self._detokenizer(), self.params.stop, textless, self.params.min_new_tokens)

    def result(self) -> Result:
        request = self.request
        assert request.finish_reason
        tokens = request.tokens[request.prompt_length :].tolist()
        if self._until_stop and self._until_stop.stopped:
            text: str | None = self._until_stop.text
        else:
            text = self._detokenizer().decode(tokens) if self._vocabulary else None
        logprobs, top = request.logprobs.tolist(), self.top_logprobs(0, len(tokens))
        ending, drafts = (
            (request.finish_reason, request.error),
            (request.draft_tokens, request.accepted_tokens),
        )
        return Result(tokens, text, logprobs, *ending, top, *self.prompt_scores(), *drafts)

    def top_logprobs(self, start: int, end: int) -> list[dict[int, float]] | None:
        return self.request.top_logprobs[start:end] if self.params.top_logprobs else None

    def prompt_scores(self) -> tuple[Any, Any]:
        """A result's `prompt_logprobs` and `prompt_top_logprobs`."""
        if not (scores := self.request.scores):
            return None, None
        return [None, *scores.logprobs], [None, *scores.top_logprobs] if scores.top_count else None

    def _detokenizer(self) -> Detokenizer:
        assert self._vocabulary is not None
        prompt = () if self._begins_answer else self.request.tokens[: self.request.prompt_length]
        return Detokenizer(self._vocabulary, self._end_tokens, prompt)
