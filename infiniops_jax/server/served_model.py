"""The model, as the routes see it."""

import reprlib
import time
from functools import cache
from typing import Any, NamedTuple

from infiniops_jax.llama import LLM
from infiniops_jax.server.errors import ApiError
from infiniops_jax.server.tool_calls import OPEN_CALL

_ANY_CHAT = [{"role": "user", "content": "Hello"}]
_ANY_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}},
}
_ARGUMENT = "some_argument"
_CALL = {"type": "function", "function": {"name": "f", "arguments": {_ARGUMENT: "a"}}}
_CHAT_WITH_CALL = [*_ANY_CHAT, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]


class Token(NamedTuple):
    name: str  # Its text. A part of a character is written as at OpenAI: `bytes:\xe2\x80`.
    data: bytes
    is_special: bool  # An answer's text leaves it out.


class ServedModel:
    """An `LLM` with a tokenizer, and the name by which clients ask for it.

    Attributes:
        calls_tools: Whether its chat template asks for tool calls in the format that we parse.
    """

    def __init__(self, llm: LLM, name: str) -> None:
        if llm.tokenizer is None:
            raise ValueError("The server needs text, and the model has no tokenizer.json. Pass --tokenizer.")
        self.llm, self.tokenizer, self.name, self._created = llm, llm.tokenizer, name, int(time.time())
        self.token = cache(self._token)
        # Some templates have the same tags, and XML in them. Others leave a past call out.
        past_call = self._prompt_with_tools(_CHAT_WITH_CALL)
        writes_json = _ARGUMENT not in past_call or f'"{_ARGUMENT}":' in past_call
        self.calls_tools = writes_json and OPEN_CALL in self._prompt_with_tools(_ANY_CHAT)

    def card(self) -> dict[str, Any]:
        about = {
            "created": self._created,
            "owned_by": "infiniops-jax",
            "max_model_len": self.llm.max_model_len,
        }
        return {"id": self.name, "object": "model", **about}

    def require_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has the model {self.name!r}, got {reprlib.repr(name)}."
            raise ApiError(404, message, "model", "model_not_found")

    def _prompt_with_tools(self, messages: list[Any]) -> str:
        try:
            return self.tokenizer.decode(self.tokenizer.apply_chat_template(messages, tools=[_ANY_TOOL]))
        except ValueError:
            return ""

    def _token(self, token: int) -> Token:
        data = self.tokenizer.token_bytes(token)
        try:
            # Twice, since a tokenizer may drop the space that begins a text.
            return Token(data.decode(), data, not self.tokenizer.decode([token, token]))
        except UnicodeDecodeError:
            return Token("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data, False)
