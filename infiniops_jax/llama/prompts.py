"""Turns what a caller passes into token ids, or says what is wrong with it."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from infiniops_jax.llama.tokenizer import Tokenizer


class Chat(NamedTuple):
    """A conversation, for the chat template."""

    messages: Any
    variables: Mapping[str, Any]


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(message, Mapping) and "role" in message for message in value)


def as_list(prompts: Any) -> list[Any]:
    return [prompts] if isinstance(prompts, str) else list(prompts)


def token_ids(prompt: Any, tokenizer: Tokenizer | None, vocabulary: int, max_tokens: int) -> Sequence[int]:
    """For text, a `Chat` or ids. An error's message is a clause about the prompt."""
    if isinstance(prompt, str | Chat):
        if tokenizer is None:
            raise ValueError("it is text, and the model has no tokenizer.json, so it takes token ids")
        prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(*prompt)
    tokens = np.asarray(prompt)
    if tokens.size == 0:
        raise ValueError("it is empty, and must have at least 1 token")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(f"it must be text or a list of token ids, got {prompt!r:.60}")
    if (bad := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise ValueError(f"token ids must be from 0 to {vocabulary - 1}, got {bad[0]}")
    return array("i", tokens.astype(np.intc).tobytes())
