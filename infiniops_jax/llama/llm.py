"""The public face of the models: prompts in, results out."""

import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from infiniops_jax.llama.batching import Request, make_batches
from infiniops_jax.llama.checkpoint import RandomTensors, Safetensors
from infiniops_jax.llama.config import read_config
from infiniops_jax.llama.device import pick_devices
from infiniops_jax.llama.engine import Engine
from infiniops_jax.llama.files import ModelFiles
from infiniops_jax.llama.tokenizer import Conversation, Tokenizer
from infiniops_jax.llama.weights import DTYPES, load_weights

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Result:
    """What one prompt gave."""

    token_ids: list[int]  # The new tokens, the stop token included.
    text: str | None  # Without special tokens. None if the model has no tokenizer.
    logprobs: list[float]  # Of each new token, under the raw logits.
    finish_reason: str  # "stop" or "length".


@dataclass(frozen=True, kw_only=True)
class _Options:
    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | Sequence[int] | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        _require_count("max_new_tokens", self.max_new_tokens, least=0)
        _require_count("top_k", self.top_k, least=0)
        if not self.temperature >= 0:
            raise ValueError(f"`temperature` must be 0 or more, got {self.temperature!r}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1, got {self.top_p!r}.")
        if self.temperature > 0:
            raise NotImplementedError(
                f"Sampling is not implemented yet: `temperature` must be 0, got {self.temperature}."
            )
        if self.stop:
            raise NotImplementedError("`stop` is not implemented yet.")


class LLM:
    """A Llama or Qwen3 that decodes greedily, on the GPU if JAX has one.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        dtype: `"float32"`, `"float16"` or `"bfloat16"`. `"auto"` is the config's, else the tensors'.
        load_format: `"dummy"` draws random weights on the device, and needs only `config.json`.
        tensor_parallel_size: Only 1 is implemented yet.
        kv_cache_tokens: The size of the page pool. By default it grows with the requests, as far
            as the device's memory allows.
        kv_cache_dtype: Only `"auto"`, the model's dtype, is implemented yet.
        prefix_caching: Allows prompts to share the pages of a common prefix. None do yet.
        implementation: The provider for the operators that it has. The rest, or with `None` all, get
            the best one for the device.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: Any = "auto",
        load_format: str = "auto",
        tensor_parallel_size: int = 1,
        kv_cache_tokens: int | None = None,
        kv_cache_dtype: str = "auto",
        prefix_caching: bool = True,
        implementation: str | None = None,
    ) -> None:
        dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        _require_choice("dtype", dtype, ("auto", *DTYPES))
        _require_choice("load_format", load_format, ("auto", "dummy"))
        _require_count("tensor_parallel_size", tensor_parallel_size, least=1)
        if kv_cache_tokens is not None:
            _require_count("kv_cache_tokens", kv_cache_tokens, least=2)
        if tensor_parallel_size != 1:
            raise NotImplementedError(
                f"`tensor_parallel_size={tensor_parallel_size}` is not implemented yet."
            )
        if kv_cache_dtype != "auto":
            raise NotImplementedError(f"`kv_cache_dtype={kv_cache_dtype!r}` is not implemented yet.")

        devices, files = pick_devices(implementation, tensor_parallel_size), ModelFiles(model)
        self._config = read_config(files)
        self._tokenizer = Tokenizer(path, files) if (path := files.find("tokenizer.json")) else None
        tensors = RandomTensors() if load_format == "dummy" else Safetensors(files)
        weights = load_weights(self._config, tensors, dtype, devices)
        self._engine = Engine(self._config, weights, devices, implementation, kv_cache_tokens)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | Sequence[int] | None = None,
        stop: Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> list[Result]:
        """Continue each prompt.

        Args:
            prompts: One text, or a list of texts or of token-id lists. Text gets the tokenizer's
                own special tokens and no chat template. Ids are untouched.
            max_new_tokens: A request stops sooner at an end token, or where the model's context
                or the pool ends.
            temperature: Only 0 is implemented yet. At 0, `top_k`, `top_p` and `seed` change nothing.
            stop: Not implemented yet.
            ignore_eos: Go on past end tokens.

        Returns:
            One result a prompt, in order.
        """
        options = _Options(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
            ignore_eos=ignore_eos,
        )
        return self._complete(
            self._requests([prompts] if isinstance(prompts, str) else prompts, options), options
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Result]:
        """Answer one conversation, or a list of them. The options are those of `generate`.

        A conversation is a list of messages such as `{"role": "user", "content": "Hello"}`.
        `chat_template_kwargs` are more variables for the model's chat template.
        """
        conversations: Sequence[Any] = (
            [messages] if _is_conversation(messages) or isinstance(messages, str) else messages
        )
        for index, conversation in enumerate(conversations):
            if not _is_conversation(conversation):
                raise ValueError(
                    f"Conversation {index} must be a list of messages with a 'role', got {conversation!r}."
                )
        checked = _Options(**options)
        return self._complete(self._requests(conversations, checked, chat_template_kwargs or {}), checked)

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the text for one prompt or conversation as it is made, with `generate`'s options."""
        if self._tokenizer is None:
            raise ValueError("`stream` yields text, and the model has no tokenizer.json.")
        checked = _Options(**options)
        requests = self._requests(
            [prompt], checked, (chat_template_kwargs or {}) if _is_conversation(prompt) else None
        )
        return self._tokenizer.decode_stream(token for _, token, _ in self._run(requests, checked))

    def _requests(
        self, prompts: Sequence[Any], options: _Options, template_variables: Mapping[str, Any] | None = None
    ) -> list[Request]:
        limit, place = min((self._config.context, "model's context"), (self._engine.pool_tokens, "KV cache"))
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                tokens = self._tokenize(prompt, template_variables)
                if len(tokens) >= limit:
                    raise ValueError(
                        f"its {len(tokens)} tokens leave no room for another in the {place} of {limit}"
                    )
            except ValueError as error:
                raise ValueError(f"Prompt {index}: {error}.") from None
            requests.append(Request(tokens, min(int(options.max_new_tokens), limit - len(tokens))))
        return requests

    def _tokenize(self, prompt: Any, template_variables: Mapping[str, Any] | None) -> list[int]:
        if isinstance(prompt, str) or template_variables is not None:
            if self._tokenizer is None:
                raise ValueError("it is text, and the model has no tokenizer.json, so it takes token ids")
            if template_variables is None:
                prompt = self._tokenizer.encode(prompt)
            else:
                prompt = self._tokenizer.encode_chat(prompt, template_variables)
        tokens = np.asarray(prompt)
        if tokens.size == 0:
            raise ValueError("it is empty, and must have at least 1 token")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise ValueError(f"it must be text or a list of token ids, got {prompt!r:.60}")
        if (bad := tokens[(tokens < 0) | (tokens >= self._config.vocabulary)]).size:
            raise ValueError(f"token ids must be from 0 to {self._config.vocabulary - 1}, got {bad[0]}")
        return tokens.tolist()

    def _end_tokens(self, options: _Options) -> frozenset[int]:
        return frozenset() if options.ignore_eos else self._config.end_tokens

    def _run(self, requests: list[Request], options: _Options) -> Iterator[tuple[int, int, float]]:
        """Yield (request's index, token, log-probability) as they are made."""
        if options.max_new_tokens == 0:
            return
        end_tokens, first = self._end_tokens(options), 0
        for batch in make_batches(requests, self._engine.pool_tokens, self._engine.page_size):
            left = {row: request.max_new_tokens for row, request in enumerate(batch.requests)}
            with closing(self._engine.run(batch)) as steps:
                while left:
                    tokens, logprobs = next(steps)
                    for row in left:
                        yield first + row, tokens[row], logprobs[row]
                    left = {
                        row: count - 1
                        for row, count in left.items()
                        if count > 1 and tokens[row] not in end_tokens
                    }
            first += len(batch.requests)

    def _complete(self, requests: list[Request], options: _Options) -> list[Result]:
        outputs: list[tuple[list[int], list[float]]] = [([], []) for _ in requests]
        for index, token, logprob in self._run(requests, options):
            outputs[index][0].append(token)
            outputs[index][1].append(logprob)
        return [
            Result(
                token_ids=tokens,
                text=self._tokenizer.decode(tokens) if self._tokenizer else None,
                logprobs=logprobs,
                finish_reason="stop" if tokens and tokens[-1] in self._end_tokens(options) else "length",
            )
            for tokens, logprobs in outputs
        ]


def _is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(message, Mapping) and "role" in message for message in value)


def _require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(choices)}, got {value!r}.")


def _require_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer of {least} or more, got {value!r}.")
