"""Turns what a caller passes into token ids, or says what is wrong with it."""

import reprlib
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from infiniops_jax.text.messages import is_conversation as is_conversation
from infiniops_jax.text.tokenizer import Tokenizer


class Chat(NamedTuple):
    """A prompt that is a conversation, with variables of its own for the chat template, such as `tools`."""

    messages: Any
    variables: Mapping[str, Any]


def as_list(prompts: Any) -> list[Any]:
    """A call takes one text, one dict, one `Chat`, or any number of prompts."""
    return [prompts] if isinstance(prompts, str | Mapping | Chat) else list(prompts)


def template_variables(
    tools: Sequence[Any] | None, continue_final_message: bool, given: Mapping[str, Any] | None
) -> dict[str, Any]:
    variables = dict(given or {})
    if tools is not None:
        variables["tools"] = tools
    if continue_final_message:
        variables["continue_final_message"] = True
    return variables


def with_variables(prompt: Any, variables: Mapping[str, Any]) -> Any:
    """A `Chat` for a conversation, and any other prompt as it is."""
    if isinstance(prompt, Chat):
        return Chat(prompt.messages, {**variables, **prompt.variables})
    if is_conversation(prompt):
        return Chat(prompt, variables)
    if variables.get("tools") is not None or variables.get("continue_final_message"):
        raise ValueError(
            f"`tools` and `continue_final_message` need a conversation, got {reprlib.repr(prompt)}"
        )
    return prompt


def begins_answer(prompt: Any) -> bool:
    """Whether the new tokens start a message, and do not continue a text."""
    return isinstance(prompt, Chat) and not prompt.variables.get("continue_final_message")


def token_ids(prompt: Any, tokenizer: Tokenizer | None, vocabulary: int, max_tokens: int) -> Sequence[int]:
    """For text, a `Chat`, ids or one of vLLM's dicts. An error's message is a clause about the prompt.

    A text that is far longer than `max_tokens` is refused before it is encoded.
    """
    if isinstance(prompt, Mapping):
        prompt = _unwrap(prompt)
    if isinstance(prompt, str | Chat):
        if tokenizer is None:
            raise ValueError("it is text, and the model has no tokenizer.json, so it takes token ids")
        if isinstance(prompt, Chat):
            prompt = tokenizer._encode_chat(prompt.messages, prompt.variables, max_tokens)
        else:
            prompt = tokenizer._encode_text(prompt, max_tokens)
    tokens = _as_array(prompt)
    if tokens.size == 0:
        raise ValueError("it is empty, and must have at least 1 token")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(f"it must be text or a list of token ids, got {reprlib.repr(prompt)}")
    if tokens.max() >= vocabulary or (tokens.dtype.kind == "i" and tokens.min() < 0):
        bad = tokens[(tokens < 0) | (tokens >= vocabulary)]
        raise ValueError(f"token ids must be from 0 to {vocabulary - 1}, got {bad[0]}")
    return array("i", tokens.astype(np.intc).tobytes())


def _as_array(prompt: Any) -> np.ndarray:
    """`array` reads a list of ids several times faster than NumPy, which matters for a first token."""
    if type(prompt) is list and prompt and type(prompt[0]) is int:
        with suppress(TypeError, OverflowError):
            return np.frombuffer(array("I", prompt), np.uintc)
    return np.asarray(prompt)


def _unwrap(prompt: Mapping[Any, Any]) -> Any:
    match list(prompt.items()):
        case [("prompt", str(text))]:
            return text
        case [("prompt", other)]:
            raise ValueError(f"its 'prompt' must be text, got {reprlib.repr(other)}")
        case [("prompt_token_ids", str(text))]:
            raise ValueError(f"its 'prompt_token_ids' must be a list of token ids, got {reprlib.repr(text)}")
        case [("prompt_token_ids", ids)]:
            return ids
    keys = reprlib.repr(list(prompt))
    raise ValueError(f"a dict must have one key, 'prompt' or 'prompt_token_ids', got the keys {keys}")
