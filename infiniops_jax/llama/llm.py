"""The public face of the models: prompts in, results out."""

import os
import reprlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.cache_size import pool_tokens
from infiniops_jax.engine.core import Engine
from infiniops_jax.engine.devices import check_implementation, pick_devices, pick_page_size
from infiniops_jax.engine.pool import pages_for
from infiniops_jax.engine.request import Request, Sampling
from infiniops_jax.engine.runner import Runner
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.llama.completion import Completion, Result
from infiniops_jax.llama.options import DTYPE_NAMES, Options, require_choice, require_count, samplings
from infiniops_jax.llama.prompts import Chat, as_list, begins_answer, is_conversation, token_ids
from infiniops_jax.models import sharding
from infiniops_jax.models.config import read_config
from infiniops_jax.models.weights import load_weights
from infiniops_jax.ops import _fp8
from infiniops_jax.text.tokenizer import Conversation, Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]


class GenerationError(RuntimeError):
    """A request failed. `results` holds every prompt's result, those that failed included."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__(results)  # So that it can be pickled.
        self.results = results

    def __str__(self) -> str:
        failed = [index for index, result in enumerate(self.results) if result.error]
        others = f" {len(failed)} of the {len(self.results)} prompts failed." if len(failed) > 1 else ""
        return f"Prompt {failed[0]}: {self.results[failed[0]].error}{others}"


class LLM:
    """A Llama or Qwen3, on the GPU if JAX has one.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        revision: A branch, tag or commit of a model on the hub.
        dtype: `"float32"` (or `"float"`), `"float16"` (or `"half"`) or `"bfloat16"`. `"auto"` is the
            config's, else the tensors'.
        load_format: `"dummy"` draws random weights on the device, and needs only `config.json`.
        tensor_parallel_size: How many devices share the heads, the MLP and the KV cache.
        kv_cache_tokens: The size of the page pool. By default it grows with the requests, as far
            as the device's memory allows.
        kv_cache_dtype: `"auto"` is the model's dtype. `"fp8"` (e4m3) and `"fp8_e5m2"` take a byte a value.
        prefix_caching: Prompts share the full pages of a common prefix, within a call and between calls.
        implementation: The provider for the operators that it has. The rest, or with `None` all, get
            the best one for the device.

    Attributes:
        tokenizer: Turns text and conversations into token ids, and ids into text. `None` if the model
            has no `tokenizer.json`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: Any = "auto",
        load_format: str = "auto",
        tensor_parallel_size: int = 1,
        kv_cache_tokens: int | None = None,
        kv_cache_dtype: str = "auto",
        prefix_caching: bool = True,
        implementation: str | None = None,
    ) -> None:
        dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        require_choice("dtype", dtype, list(DTYPE_NAMES))
        require_choice("load_format", load_format, ("auto", "dummy"))
        require_choice("kv_cache_dtype", kv_cache_dtype, ("auto", *_fp8.FORMATS, "float16", "bfloat16"))
        require_count("tensor_parallel_size", tensor_parallel_size, least=1)
        if kv_cache_tokens is not None:
            require_count("kv_cache_tokens", kv_cache_tokens, least=2)
        if implementation == "flash_attn" and kv_cache_dtype in _fp8.FORMATS:
            raise ValueError(f"With flash_attn, `kv_cache_dtype` must be 'auto', got {kv_cache_dtype!r}.")
        check_implementation(implementation)

        files = ModelFiles(model, revision)
        self._config = read_config(files)
        sharding.check_size(self._config, tensor_parallel_size)
        self._devices = devices = pick_devices(implementation, tensor_parallel_size)
        self.tokenizer = Tokenizer(path, files) if (path := files.find("tokenizer.json")) else None
        self._end_tokens = self._config.end_tokens.union(self.tokenizer.end_tokens if self.tokenizer else ())
        tensors = RandomTensors() if load_format == "dummy" else Safetensors(files)
        weights = load_weights(self._config, tensors, DTYPE_NAMES[dtype], devices)

        share, page_size = sharding.local_config(self._config, devices.size), pick_page_size(implementation)
        cache_dtype = _fp8.FORMATS.get(kv_cache_dtype, weights.embedding.dtype)
        if kv_cache_dtype not in ("auto", cache_dtype.name, *_fp8.FORMATS):
            raise ValueError(
                f"`kv_cache_dtype` must be 'auto', an fp8 format or the model's {cache_dtype}, "
                f"got {kv_cache_dtype!r}."
            )
        self._pool_tokens = pool_tokens(kv_cache_tokens, share, cache_dtype, devices, page_size)
        limits = (Limits.of_cpu if devices.on_cpu else Limits.of_accelerator)(page_size)
        # Even an unused page costs memory, so the default pool starts small.
        least_tokens = self._pool_tokens if kv_cache_tokens else limits.least_pool_tokens
        pages = pages_for(least_tokens, page_size), pages_for(self._pool_tokens, page_size)
        self._runner = Runner(share, weights, devices, implementation, cache_dtype, limits)
        self._engine = Engine(self._runner, limits, *pages, prefix_caching)

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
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
                own special tokens and no chat template. Ids are untouched. A prompt may also be
                `{"prompt": text}` or `{"prompt_token_ids": ids}`, as in vLLM.
            max_new_tokens: With `None`, a request runs to an end token, or to the end of the model's
                context or of the pool.
            temperature: 0 is greedy, and then `top_k`, `top_p` and `seed` change nothing.
            top_k: Draw among this many tokens. 0 is all of them.
            top_p: Then among the fewest whose probability reaches this.
            seed: One int a prompt, one int that is hashed with each prompt's index, or `None` for
                fresh draws. A request's draws depend only on its seed and position.
            stop: Texts that end a request. Its `text` ends before them.
            ignore_eos: Go on past end tokens.

        Returns:
            One result a prompt, in order.

        Raises:
            GenerationError: A request's logits were not finite. The others have run to their ends.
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
        return self._results(self._prepare(as_list(prompts), options))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Result]:
        """Answer one conversation, or a list of them. The options are those of `generate`.

        A conversation is a list of messages such as `{"role": "user", "content": "Hello"}`.
        `tools` and `chat_template_kwargs` go to the model's chat template. With
        `continue_final_message`, the model goes on with the last message and starts no new one.
        """
        conversations: Sequence[Any] = (
            [messages] if is_conversation(messages) or isinstance(messages, str) else messages
        )
        for index, conversation in enumerate(conversations):
            if not is_conversation(conversation):
                raise ValueError(
                    f"Conversation {index} must be a list of messages with a 'role', "
                    f"got {reprlib.repr(conversation)}."
                )
        checked = Options(**options)
        variables = _template_variables(chat_template_kwargs, tools, continue_final_message)
        return self._results(self._prepare([Chat(each, variables) for each in conversations], checked))

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the text for one prompt or conversation as it is made, with the options of `chat`.

        A piece never holds half a character, or a part of a stop string.
        """
        if self.tokenizer is None:
            raise ValueError("`stream` yields text, and the model has no tokenizer.json.")
        checked = Options(**options)
        variables = _template_variables(chat_template_kwargs, tools, continue_final_message)
        if (tools is not None or continue_final_message) and not is_conversation(prompt):
            raise ValueError(
                f"`tools` and `continue_final_message` need a conversation, got {reprlib.repr(prompt)}."
            )
        (completion,) = self._prepare(
            [Chat(prompt, variables) if is_conversation(prompt) else prompt], checked
        )
        return self._checked_pieces(completion)

    def _prepare(
        self,
        prompts: Sequence[Any],
        options: Options | Sequence[Options],
        name: Callable[[int], str] = "Prompt {}".format,
    ) -> list[Completion]:
        """Checks every prompt, so that a bad one stops a job before it begins.

        `options` are for all prompts, or one for each.
        """
        each = [options] * len(prompts) if isinstance(options, Options) else options
        if self.tokenizer is None and any(own.stop for own in each):
            raise ValueError("`stop` needs text, and the model has no tokenizer.json.")
        completions = []
        for index, (prompt, sampling) in enumerate(zip(prompts, samplings(each, self._devices), strict=True)):
            try:
                completions.append(self._completion(prompt, each[index], sampling))
            except ValueError as error:
                raise ValueError(f"{name(index)}: {error}.") from None
        return completions

    def _completion(self, prompt: Any, options: Options, sampling: Sampling) -> Completion:
        limit, place = min((self._config.context, "model's context"), (self._pool_tokens, "KV cache"))
        tokens = token_ids(prompt, self.tokenizer, self._config.vocabulary, limit)
        if (room := limit - len(tokens)) < 1:
            raise ValueError(f"its {len(tokens)} tokens leave no room for another in the {place} of {limit}")
        new_tokens = room if options.max_new_tokens is None else min(int(options.max_new_tokens), room)
        request = Request(
            tokens, new_tokens, frozenset() if options.ignore_eos else self._end_tokens, sampling
        )
        return Completion(request, self.tokenizer, begins_answer(prompt), options.stop, self._end_tokens)

    def _results(self, completions: Sequence[Completion]) -> list[Result]:
        by_index = dict(self._as_completed(completions))
        results = [by_index[index] for index in range(len(completions))]
        if any(result.error for result in results):
            raise GenerationError(results)
        return results

    def _as_completed(self, completions: Sequence[Completion]) -> Generator[tuple[int, Result], None, None]:
        """Each one's index and result, as it ends. A failed request is a result like any other."""
        requests = [completion.request for completion in completions]
        with self._engine.serving(requests):
            for index in self._engine.as_ended(requests):
                yield index, completions[index].result()

    def _checked_pieces(self, completion: Completion) -> Generator[str, None, None]:
        with closing(self._pieces(completion)) as pieces:
            yield from filter(None, pieces)
        if completion.request.error:
            raise GenerationError([completion.result()])

    def _pieces(self, completion: Completion) -> Generator[str, None, None]:
        """The text that each step adds, which may be none."""
        request, stream = completion.request, completion.watch_text()
        with self._engine.serving([request]):
            while not request.finish_reason:
                self._engine.advance()
                yield stream.read()
        stream.finish()
        yield stream.read()


def _template_variables(
    given: Mapping[str, Any] | None, tools: Sequence[Any] | None, continue_final_message: bool
) -> dict[str, Any]:
    variables = dict(given or {})
    if tools is not None:
        variables["tools"] = tools
    if continue_final_message:
        variables["continue_final_message"] = True
    return variables
