"""Starts what a request asks for, and writes the answer as a whole or as events."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from infiniops_jax.llama import Chat, PromptError, RequestHandle, SamplingParams, Update
from infiniops_jax.server.encoding import event, to_json
from infiniops_jax.server.errors import ApiError
from infiniops_jax.server.generation import Updates
from infiniops_jax.server.options import Options, Streaming
from infiniops_jax.server.served_model import ServedModel

_LEAST_LOGPROB = -9999.0  # JSON has no -inf. This is OpenAI's stand-in.
_FEW_CHOICES, _SHORT_PROMPTS = 4, 2048  # The second is in characters or token ids, and takes under 1 ms.


class Choice(Protocol):
    """Writes one choice of an answer. Only one of its methods is used."""

    def whole(self, update: Update) -> dict[str, Any]: ...
    def delta(self, update: Update) -> dict[str, Any] | None: ...


class Route(NamedTuple):
    """The names that differ between completions and chats."""

    prompt_field: str
    id_prefix: str
    whole_object: str
    chunk_object: str


class Job(NamedTuple):
    """A request whose fields have been read."""

    route: Route
    prompts: Sequence[Any]
    options: Options
    params: SamplingParams
    streaming: Streaming | None
    new_choice: Callable[[Any, RequestHandle], Choice]  # For a prompt and its handle.

    @property
    def starts_quickly(self) -> bool:
        """Whether it has little to encode, and no template or grammar, which may take any time."""
        return (
            len(self.prompts) * self.params.n <= _FEW_CHOICES
            and not (self.options.grammar_field or isinstance(self.prompts[0], Chat))
            and sum(map(len, self.prompts)) <= _SHORT_PROMPTS
        )


class Answer:
    """Making one starts the job's prompts, which takes as long as their templates and schemas do."""

    def __init__(self, job: Job, model: ServedModel) -> None:
        self._job, self._new_tokens = job, 0
        self._head = {
            "id": job.route.id_prefix + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": model.name,
        }
        # Events differ only in their choices, so the rest is encoded once.
        self._before_choice, bracket, rest = self._event([]).rpartition("]")
        self._after_choice = bracket + rest
        self.handles = _submit_all(job, model)
        self.prompt_tokens = sum(len(handle.prompt_token_ids) for handle in self.handles)
        each = zip(job.prompts, self.handles, strict=True)
        self._choices = [job.new_choice(*prompt) for prompt in each for _ in range(job.params.n)]

    def whole(self, updates: Updates) -> str:
        # One at a time, since the encoder holds the GIL until it is done.
        choices = [
            to_json({"index": index, **choice.whole(self._joined(updates[index]))})
            for index, choice in enumerate(self._choices)
        ]
        rest = to_json({**self._head, "object": self._job.route.whole_object, "usage": self._usage()})
        return f'{rest[:-1]},"choices":[{",".join(choices)}]}}'

    def events(self, updates: Updates) -> str:
        parts: list[str] = []
        for index, own in updates.items():
            if delta := self._choices[index].delta(self._joined(own)):
                parts += self._before_choice, to_json({"index": index, **delta}), self._after_choice
        return "".join(parts)

    def usage_event(self) -> str:
        return self._event([], self._usage()) if self._ends_with_usage else ""

    @property
    def _ends_with_usage(self) -> bool:
        return self._job.streaming is not None and self._job.streaming.ends_with_usage

    def _event(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        chunk = {**self._head, "object": self._job.route.chunk_object, "choices": choices}
        return event(chunk | {"usage": usage} if self._ends_with_usage else chunk)

    def _usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self._new_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    def _joined(self, updates: list[Update]) -> Update:
        for update in updates:
            self._new_tokens += len(update.token_ids)
        if len(updates) == 1:
            return updates[0]
        return replace(
            updates[0],
            token_ids=[token for update in updates for token in update.token_ids],
            text="".join([update.text or "" for update in updates]),
            logprobs=[logprob for update in updates for logprob in update.logprobs],
            top_logprobs=[top for update in updates for top in update.top_logprobs or ()],
            finish_reason=updates[-1].finish_reason,
        )


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _submit_all(job: Job, model: ServedModel) -> list[RequestHandle]:
    handles: list[RequestHandle] = []
    try:
        for prompt in job.prompts:
            handles.append(model.llm.submit(prompt, sampling_params=job.params))
    except ValueError as error:
        for handle in handles:
            handle.abort()
        if not isinstance(error, PromptError):
            raise job.options.as_api_error(error) from None
        field = job.route.prompt_field
        place = f"{field}[{len(handles)}]" if len(job.prompts) > 1 else field
        code = "context_length_exceeded" if "leave no room" in error.reason else "invalid_value"
        raise ApiError(400, f"`{place}`: {error.reason}.", field, code) from None
    return handles
