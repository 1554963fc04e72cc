"""The request and the choices of `/v1/completions`."""

import codecs
import reprlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from infiniops_jax.llama import RequestHandle, Update
from infiniops_jax.server import limits
from infiniops_jax.server.answer import Job, Route, finite
from infiniops_jax.server.fields import Fields
from infiniops_jax.server.options import FIXED, IGNORED, Options, read_streaming
from infiniops_jax.server.served_model import ServedModel

_ROUTE = Route("prompt", "cmpl-", "text_completion", "text_completion")
_DEFAULT_MAX_TOKENS = 16  # OpenAI's.
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def read_completion(fields: Fields, model: ServedModel) -> Job:
    prompts, options, streaming = _read_prompts(fields), Options(fields), read_streaming(fields)
    echo, top_count = fields.take("echo", bool), fields.count("logprobs", 0, limits.MAX_TOP_LOGPROBS)
    options.set("max_new_tokens", fields.count("max_tokens", 0, default=_DEFAULT_MAX_TOKENS), "max_tokens")
    if top_count is not None:
        options.set("top_logprobs", top_count, "logprobs")
        options.set("prompt_logprobs", echo, "echo")
    fields.finish(IGNORED, FIXED | {"suffix": "", "add_special_tokens": True})
    new_choice = partial(_TextChoice, model, bool(echo), top_count is not None)
    return Job(_ROUTE, prompts, options, options.params(), streaming, new_choice)


def _read_prompts(fields: Fields) -> list[str | list[int]]:
    given = fields.require("prompt", str, list)
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > limits.MAX_PROMPTS:
        fields.refuse("prompt", f"has {len(prompts):,} prompts, and the limit is {limits.MAX_PROMPTS}")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            expected = "a text, an array of token ids, or an array of either"
            fields.refuse("prompt", f"must be {expected}, got {reprlib.repr(prompt)}", "invalid_type")
    return prompts


class _TextChoice:
    def __init__(
        self, model: ServedModel, echo: bool, has_logprobs: bool, prompt: Any, handle: RequestHandle
    ) -> None:
        self._model, self._has_logprobs = model, has_logprobs
        self._prompt_to_echo = prompt if echo else None
        self._handle, self._decoder, self._offset = handle, _Utf8Decoder("replace"), 0

    def whole(self, update: Update) -> dict[str, Any]:
        text = update.text or ""
        logprobs: dict[str, list[Any]] | None = None
        if self._has_logprobs:
            logprobs = {name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}
        if (prompt := self._prompt_to_echo) is not None:
            echoed = prompt if isinstance(prompt, str) else self._model.tokenizer.decode(prompt)
            text, self._offset, self._prompt_to_echo = echoed + text, len(echoed), None
            if logprobs:
                tokens = self._handle.prompt_token_ids
                self._list(logprobs, tokens, update.prompt_logprobs or (), update.prompt_top_logprobs or ())
                logprobs["text_offset"] += self._offsets_in(echoed, tokens)
        if logprobs:
            self._list(logprobs, update.token_ids, update.logprobs, update.top_logprobs or ())
            logprobs["text_offset"] += self._next_offsets(update.token_ids)
        return {"text": text, "logprobs": logprobs, "finish_reason": update.finish_reason}

    def delta(self, update: Update) -> dict[str, Any] | None:
        choice = self.whole(update)
        return choice if any(choice.values()) else None

    def _list(
        self, columns: dict[str, list[Any]], tokens: list[int], logprobs: Sequence[Any], tops: Sequence[Any]
    ) -> None:
        for token, logprob, top in zip_longest(tokens, logprobs, tops):
            name = self._model.token(token).name
            by_name: dict[str, float] | None = None
            if logprob is not None:  # A prompt's first token has none.
                logprob, by_name = finite(logprob), {}
                for other, value in (top or {}).items():  # Of two tokens with one name, the better stays.
                    # Clients test for a greedy token with `==`, so it has the same number in both places.
                    value = logprob if other == token else finite(value)
                    by_name.setdefault(self._model.token(other).name, value)
                by_name.setdefault(name, logprob)
            columns["tokens"].append(name)
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(by_name)

    def _offsets_in(self, text: str, tokens: list[int]) -> Iterator[int]:
        """A prompt's text spells only some of its special tokens, and may lack a token's first space."""
        decoder, offset = _Utf8Decoder("replace"), 0
        for token in map(self._model.token, tokens):
            yield min(offset, len(text))
            piece = decoder.decode(token.data)
            if text.startswith(piece, offset):
                offset += len(piece)
            elif not token.is_special:
                offset += len(piece.removeprefix(" "))

    def _next_offsets(self, tokens: list[int]) -> Iterator[int]:
        for token in map(self._model.token, tokens):
            yield self._offset
            if not token.is_special:
                self._offset += len(self._decoder.decode(token.data))
