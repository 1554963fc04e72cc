"""The public face of the models: prompts in, results out."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infiniops_jax.llama import shares
from infiniops_jax.llama.cache_size import pool_tokens
from infiniops_jax.llama.checkpoint import RandomTensors, Safetensors
from infiniops_jax.llama.config import read_config
from infiniops_jax.llama.device import check_implementation, pick_devices, pick_page_size
from infiniops_jax.llama.engine import Engine
from infiniops_jax.llama.files import ModelFiles
from infiniops_jax.llama.options import Options, require_choice, require_count
from infiniops_jax.llama.pool import pages_for
from infiniops_jax.llama.prompts import Chat, is_conversation, token_ids
from infiniops_jax.llama.request import Request
from infiniops_jax.llama.runner import Runner
from infiniops_jax.llama.shapes import Limits
from infiniops_jax.llama.text import TextStream
from infiniops_jax.llama.tokenizer import Conversation, Tokenizer
from infiniops_jax.llama.weights import DTYPES, load_weights
from infiniops_jax.ops import _fp8

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Result:
    """What one prompt gave."""

    token_ids: list[int]  # The new tokens, the stop token included.
    text: str | None  # Without special tokens. None if the model has no tokenizer.
    logprobs: list[float]  # Of each new token, under the raw logits.
    finish_reason: str  # "stop" or "length".


class LLM:
    """A Llama or Qwen3, on the GPU if JAX has one.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        dtype: `"float32"`, `"float16"` or `"bfloat16"`. `"auto"` is the config's, else the tensors'.
        load_format: `"dummy"` draws random weights on the device, and needs only `config.json`.
        tensor_parallel_size: How many devices share the heads, the MLP and the KV cache.
        kv_cache_tokens: The size of the page pool. By default it grows with the requests, as far
            as the device's memory allows.
        kv_cache_dtype: `"auto"` is the model's dtype. `"fp8"` (e4m3) and `"fp8_e5m2"` take a byte a value.
        prefix_caching: Prompts share the full pages of a common prefix, within a call and between calls.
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
        require_choice("dtype", dtype, ("auto", *DTYPES))
        require_choice("load_format", load_format, ("auto", "dummy"))
        require_choice("kv_cache_dtype", kv_cache_dtype, ("auto", *_fp8.FORMATS))
        require_count("tensor_parallel_size", tensor_parallel_size, least=1)
        if kv_cache_tokens is not None:
            require_count("kv_cache_tokens", kv_cache_tokens, least=2)
        if implementation == "flash_attn" and kv_cache_dtype != "auto":
            raise ValueError(f"With flash_attn, `kv_cache_dtype` must be 'auto', got {kv_cache_dtype!r}.")
        check_implementation(implementation)

        files = ModelFiles(model)
        self._config = read_config(files)
        shares.check_size(self._config, tensor_parallel_size)
        self._devices = devices = pick_devices(implementation, tensor_parallel_size)
        self._tokenizer = Tokenizer(path, files) if (path := files.find("tokenizer.json")) else None
        tensors = RandomTensors() if load_format == "dummy" else Safetensors(files)
        weights = load_weights(self._config, tensors, dtype, devices)

        share, page_size = shares.local_config(self._config, devices.size), pick_page_size(implementation)
        cache_dtype = _fp8.FORMATS.get(kv_cache_dtype, weights.embedding.dtype)
        self._pool_tokens = pool_tokens(kv_cache_tokens, share, cache_dtype, devices, page_size)
        limits = (Limits.of_cpu if devices.on_cpu else Limits.of_accelerator)(page_size)
        # Even an unused page costs memory, so the default pool starts small.
        least_tokens = self._pool_tokens if kv_cache_tokens else limits.least_pool_tokens
        pages = pages_for(least_tokens, page_size), pages_for(self._pool_tokens, page_size)
        self._runner = Runner(share, weights, devices, implementation, cache_dtype, limits)
        self._engine = Engine(self._runner, limits, *pages, prefix_caching)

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
            temperature: 0 is greedy, and then `top_k`, `top_p` and `seed` change nothing.
            top_k: Draw among this many tokens. 0 is all of them.
            top_p: Then among the fewest whose probability reaches this.
            seed: One int a prompt, one int that is hashed with each prompt's index, or `None` for
                fresh draws. A request's draws depend only on its seed and position.
            stop: Texts that end a request. Its `text` ends before them.
            ignore_eos: Go on past end tokens.

        Returns:
            One result a prompt, in order.
        """
        options = Options(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
            ignore_eos=ignore_eos,
        )
        requests = self._requests([prompts] if isinstance(prompts, str) else prompts, options)
        return list(self._results(requests, options))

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
            [messages] if is_conversation(messages) or isinstance(messages, str) else messages
        )
        for index, conversation in enumerate(conversations):
            if not is_conversation(conversation):
                raise ValueError(
                    f"Conversation {index} must be a list of messages with a 'role', got {conversation!r}."
                )
        checked = Options(**options)
        chats = [Chat(conversation, chat_template_kwargs or {}) for conversation in conversations]
        return list(self._results(self._requests(chats, checked), checked))

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the text for one prompt or conversation as it is made, with `generate`'s options.

        A piece never holds half a character, or a part of a stop string.
        """
        if self._tokenizer is None:
            raise ValueError("`stream` yields text, and the model has no tokenizer.json.")
        checked = Options(**options)
        given = Chat(prompt, chat_template_kwargs or {}) if is_conversation(prompt) else prompt
        return (piece for piece in self._pieces(self._requests([given], checked)[0], checked) if piece)

    def _requests(
        self, prompts: Sequence[Any], options: Options, name: Callable[[int], str] = "Prompt {}".format
    ) -> list[Request]:
        """Checks every prompt, so that a bad one stops a job before it begins."""
        if options.stop and self._tokenizer is None:
            raise ValueError("`stop` needs text, and the model has no tokenizer.json.")
        limit, place = min((self._config.context, "model's context"), (self._pool_tokens, "KV cache"))
        end_tokens = frozenset() if options.ignore_eos else self._config.end_tokens
        prompts, requests = list(prompts), []
        for index, sampling in enumerate(options.samplings(len(prompts), self._devices)):
            try:
                tokens = token_ids(prompts[index], self._tokenizer, self._config.vocabulary)
                if len(tokens) >= limit:
                    raise ValueError(
                        f"its {len(tokens)} tokens leave no room for another in the {place} of {limit}"
                    )
            except ValueError as error:
                raise ValueError(f"{name(index)}: {error}.") from None
            new_tokens = min(int(options.max_new_tokens), limit - len(tokens))
            requests.append(Request(tokens, new_tokens, end_tokens, sampling))
        return requests

    def _watch_text(self, request: Request, options: Options) -> TextStream:
        assert self._tokenizer is not None
        stream = TextStream(self._tokenizer.decode, options.stop)
        request.stops_at = stream.add
        return stream

    def _results(self, requests: list[Request], options: Options) -> Generator[Result, None, None]:
        """In order, each as soon as it and those before it have ended."""
        streams = [self._watch_text(request, options) if options.stop else None for request in requests]
        with self._engine.serving(requests):
            for request, stream in zip(requests, streams, strict=True):
                while not request.finish_reason:
                    self._engine.advance()
                tokens = request.tokens[request.prompt_length :].tolist()
                if stream and stream.stopped:
                    text: str | None = stream.text
                else:
                    text = self._tokenizer.decode(tokens) if self._tokenizer else None
                yield Result(tokens, text, request.logprobs.tolist(), request.finish_reason)

    def _pieces(self, request: Request, options: Options) -> Generator[str, None, None]:
        """The text that each step adds, which may be none."""
        stream, shown = self._watch_text(request, options), 0
        with self._engine.serving([request]):
            while not request.finish_reason:
                self._engine.advance()
                piece = stream.text[shown:]
                shown += len(piece)
                yield piece
        stream.finish()
        yield stream.text[shown:]
