"""The request and the choices of `/v1/chat/completions`."""

import uuid
from itertools import zip_longest
from typing import Any

from infiniops_jax.llama import Chat, RequestHandle, Update
from infiniops_jax.server import limits
from infiniops_jax.server.answer import Job, Route, finite
from infiniops_jax.server.fields import Fields, parse_json
from infiniops_jax.server.options import FIXED, IGNORED, Options, read_streaming
from infiniops_jax.server.served_model import ServedModel
from infiniops_jax.server.tool_calls import ToolCallParser
from infiniops_jax.server.tools import ToolUse, read_tools

_ROUTE = Route("messages", "chatcmpl-", "chat.completion", "chat.completion.chunk")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")
_PROMPT_END_TOKENS = 16  # Enough for `<think>` and some white space, at a byte a token.
_FIXED = FIXED | {"modalities": ["text"], "echo": False, "add_special_tokens": False}


def read_chat(fields: Fields, model: ServedModel) -> Job:
    for name in ("messages", "tools", "chat_template_kwargs"):
        fields.limit_values(name, limits.MAX_TEMPLATE_VALUES)
    if not (messages := list(map(_read_message, fields.sections("messages")))):
        fields.refuse("messages", "must have at least one message")
    options, streaming = Options(fields), read_streaming(fields)
    for name in ("max_tokens", "max_completion_tokens"):  # The newer name wins.
        options.set("max_new_tokens", fields.count(name, 1), name)
    has_logprobs = fields.take("logprobs", bool, default=False)
    if (top_count := fields.count("top_logprobs", 0, limits.MAX_TOP_LOGPROBS)) and not has_logprobs:
        fields.refuse("top_logprobs", "needs `logprobs` to be true")
    options.set("top_logprobs", top_count)

    variables = fields.take("chat_template_kwargs", dict, default={})
    for name in ("add_generation_prompt", "continue_final_message"):
        if (value := fields.take(name, bool)) is not None:
            variables[name] = value
    if tool_use := read_tools(fields, options, model):
        variables["tools"] = tool_use.tools
    fields.finish(IGNORED, _FIXED)

    def new_choice(_: Any, handle: RequestHandle) -> _ChatChoice:
        return _ChatChoice(model, has_logprobs, tool_use, handle)

    return Job(_ROUTE, [Chat(messages, variables)], options, options.params(), streaming, new_choice)


def _read_message(fields: Fields) -> dict[str, Any]:
    """In the form that chat templates take. Many would drop a role that they do not know."""
    role = fields.choice("role", "system", "developer", "user", "assistant", "tool")
    message: dict[str, Any] = {"role": "system" if role == "developer" else role}
    message |= {name: fields.take(name, str) for name in _TEXT_FIELDS}
    if role == "assistant" and (calls := fields.sections("tool_calls")):
        message |= {"tool_calls": list(map(_read_call, calls)), "content": fields.take("content", str, list)}
    else:
        message["content"] = fields.require("content", str, list)
    fields.finish(ignored=["annotations", "parsed"])  # The `openai` client adds these to our messages.
    return message


def _read_call(fields: Fields) -> dict[str, Any]:
    function = fields.section("function")
    name, arguments = function.require("name", str), function.require("arguments", str, dict)
    try:
        arguments = parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        function.refuse("arguments", f"is not valid JSON: {error}")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | {"id": given} if (given := fields.take("id", str)) else call


class _ChatChoice:
    def __init__(
        self, model: ServedModel, has_logprobs: bool, tool_use: ToolUse | None, handle: RequestHandle
    ) -> None:
        self._model, self._has_logprobs = model, has_logprobs
        self._parser, self._most_calls = None, 0
        if tool_use:
            prompt_end = model.tokenizer.decode(handle.prompt_token_ids[-_PROMPT_END_TOKENS:])
            self._parser, self._most_calls = (
                ToolCallParser(tool_use.is_forced, prompt_end),
                tool_use.most_calls,
            )
        self._call_count, self._has_begun = 0, False

    def whole(self, update: Update) -> dict[str, Any]:
        content, calls = self._split(update)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return {"message": message, **self._rest(update)}

    def delta(self, update: Update) -> dict[str, Any] | None:
        first_index = self._call_count
        content, calls = self._split(update)
        delta: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        if content or not (self._has_begun or self._parser):
            delta["content"] = content
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls, first_index)]
        choice, self._has_begun = {"delta": delta, **self._rest(update)}, True
        return choice if any(choice.values()) else None

    def _split(self, update: Update) -> tuple[str, list[dict[str, Any]]]:
        if not self._parser:
            return update.text or "", []
        content, calls = self._parser.add(update.text or "")
        if update.finish_reason:
            last_content, last_calls = self._parser.finish()
            content, calls = content + last_content, calls + last_calls
        calls = calls[: self._most_calls - self._call_count]
        self._call_count += len(calls)
        return content, [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            for call in calls
        ]

    def _rest(self, update: Update) -> dict[str, Any]:
        reason = "tool_calls" if self._call_count and update.finish_reason == "stop" else update.finish_reason
        if not self._has_logprobs:
            return {"logprobs": None, "finish_reason": reason}
        each = zip_longest(update.token_ids, update.logprobs, update.top_logprobs or ())
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*it) for it in (top or {}).items()]}
            for token, logprob, top in each
        ]
        return {"logprobs": {"content": content}, "finish_reason": reason}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        name, data, _ = self._model.token(token)
        return {"token": name, "logprob": finite(logprob), "bytes": list(data)}
