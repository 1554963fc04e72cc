"""The public face of the models: prompts in, results out."""

import numbers
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from infiniops_jax.engine.devices import pick_devices
from infiniops_jax.engine.protocol import Model, check_members
from infiniops_jax.engine.shapes import StepKind
from infiniops_jax.engine.thread import EngineThread, Ticket
from infiniops_jax.engine.weights import device_of
from infiniops_jax.llama.checks import require_count
from infiniops_jax.llama.completion import Completion
from infiniops_jax.llama.drafts import DraftLoader
from infiniops_jax.llama.engine_options import EngineOptions, build_engine
from infiniops_jax.llama.handles import CompletedRequests, RequestHandle, all_results, stream_text
from infiniops_jax.llama.loading import LoadedModel, load_checkpoint, load_tokenizer, save_checkpoint
from infiniops_jax.llama.prompts import Chat, as_list, is_conversation, template_variables
from infiniops_jax.llama.requests import RequestMaker
from infiniops_jax.llama.results import Result, Stats
from infiniops_jax.llama.sampling_params import SamplingParams
from infiniops_jax.text.tokenizer import Conversation, Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any] | Conversation | Chat
_WARM_UP_AHEAD = 8  # Steps that compile at a time.


class LLM:
    """A language model on the engine, on the GPU if JAX has one. `from_model` takes a model of your own.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        tokenizer: A name on the hub, a folder, or another `LLM`'s `tokenizer`, in place of the model's own.
        revision: A branch, tag or commit of a model on the hub.
        dtype: `"float32"` (or `"float"`), `"float16"` (or `"half"`) or `"bfloat16"`. `"auto"` is the
            config's, else the tensors'.
        load_format: `"dummy"` draws random weights on the device, and needs only `config.json`.
        quantization: `"fp8"` or `"int4"` quantises the layers of a 16- or 32-bit checkpoint as it loads.
            A checkpoint that is already quantised needs no option.
        max_model_len: The most tokens of a prompt and its answer together. By default the model's context.
        tensor_parallel_size: How many devices the heads, the MLP and the KV cache are sharded over.
        kv_cache_tokens: The size of the page pool. By default it grows with the requests, as far
            as the device's memory allows.
        kv_cache_dtype: `"auto"` is the dtype of the model's keys. `"fp8"` (e4m3) and `"fp8_e5m2"` take a
            byte a value.
        max_num_seqs: The most requests in a step. By default 512 on a GPU, or fewer where memory is
            short, and 32 on a CPU.
        max_num_batched_tokens: The most tokens in a step, and no fewer than `max_num_seqs`. By default
            8,192 on a GPU, or fewer where memory is short, and 256 on a CPU.
        prefix_caching: Prompts share the full pages of a common prefix, within a call and between calls.
        logprobs_mode: `"raw_logprobs"` are the model's own. `"processed_logprobs"` are those of the
            distribution that a token was drawn from, after the penalties, the temperature and the filters.
        implementation: The provider for the operators that it has. The rest, or with `None` all, get
            the best one for the device.
        speculative_config: Turns on speculative decoding, with vLLM's keys, such as `{"method": "ngram"}` or
            `{"method": "eagle3", "model": name, "num_speculative_tokens": 3}`. The answers stay the same.

    Attributes:
        model: The object with `forward` and `logits`. It holds no parameters.
        tokenizer: Turns text and conversations into token ids, and ids into text. `None` if the model
            has no `tokenizer.json`.
        max_model_len: The context in use.
        kv_cache_tokens: How many tokens the page pool holds at its largest.
        max_num_seqs: The limit in use.
        max_num_batched_tokens: The limit in use.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
        revision: str | None = None,
        dtype: Any = "auto",
        load_format: str = "auto",
        quantization: str | None = None,
        max_model_len: int | None = None,
        tensor_parallel_size: int = 1,
        kv_cache_tokens: int | None = None,
        kv_cache_dtype: str = "auto",
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        prefix_caching: bool = True,
        logprobs_mode: str = "raw_logprobs",
        implementation: str | None = None,
        speculative_config: Mapping[str, Any] | None = None,
    ) -> None:
        options = EngineOptions(
            max_model_len=max_model_len,
            tensor_parallel_size=tensor_parallel_size,
            kv_cache_tokens=kv_cache_tokens,
            kv_cache_dtype=kv_cache_dtype,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            prefix_caching=prefix_caching,
            logprobs_mode=logprobs_mode,
            implementation=implementation,
            speculative_config=speculative_config,
        )
        tokenizer = load_tokenizer(tokenizer)
        draft_loader = DraftLoader.of(options, load_format)
        check = draft_loader.check if draft_loader else None
        loaded = load_checkpoint(model, revision, dtype, load_format, quantization, tokenizer, options, check)
        self._start(loaded, options, draft_loader)

    @classmethod
    def from_model(
        cls,
        model: Model,
        weights: Any,
        tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
        eos_token_ids: Iterable[int] = (),
        **engine_options: Any,
    ) -> Self:
        """Serve any JAX model.

        Args:
            model: An object with `vocab_size`, `context_length`, `kv_layers`, `forward` and `logits`.
            weights: Any pytree. The engine shares its buffers, and never donates them.
            tokenizer: A name on the hub, a folder, or another `LLM`'s `tokenizer`. Without one, prompts
                are token ids.
            eos_token_ids: The tokens that end an answer, beside the tokenizer's `eos_token`.
            **engine_options: The options of `LLM` from `max_model_len` on.
        """
        options = EngineOptions(**engine_options)
        check_members(model)
        end_tokens = _checked_end_tokens(eos_token_ids, model.vocab_size)
        tokenizer = load_tokenizer(tokenizer)
        devices = pick_devices(options.implementation, options.tensor_parallel_size, device_of(weights))
        self = cls.__new__(cls)
        self._start(
            LoadedModel(model, weights, devices, tokenizer, end_tokens), options, DraftLoader.of(options)
        )
        return self

    def _start(self, loaded: LoadedModel, options: EngineOptions, draft_loader: DraftLoader | None) -> None:
        self.model, self.tokenizer, self._devices = loaded.model, loaded.tokenizer, loaded.devices
        self._round_weights = loaded.round_weights
        self.max_model_len = options.context_within(self.model.context_length)
        self._end_tokens = loaded.end_tokens.union(self.tokenizer.end_tokens if self.tokenizer else ())
        draft = draft_loader.load(loaded) if draft_loader else None
        self._engine, self._runner, self._limits, self.kv_cache_tokens = build_engine(
            self.model, loaded.weights, self._devices, options, draft
        )
        self.max_num_seqs, self.max_num_batched_tokens = self._limits.max_rows, self._limits.max_tokens
        self._requests = RequestMaker(
            tokenizer=self.tokenizer,
            vocab_size=self.model.vocab_size,
            end_tokens=self._end_tokens,
            defaults=loaded.sampling_defaults,
            processed_logprobs=options.processed_logprobs,
            max_model_len=self.max_model_len,
            kv_cache_tokens=self.kv_cache_tokens,
            devices=self._devices,
        )
        self._thread = EngineThread(self._engine, in_lockstep=self._devices.is_multi_process)

    def warm_up(self, sequence_length: int | None = None) -> None:
        """Give the KV cache its full size, and compile the steps for all options, so that no call waits.

        Args:
            sequence_length: The most tokens of a prompt and its answer together to compile for. By default
                4,096 on a GPU and 1,024 on a CPU. A longer sequence compiles its steps when it comes.
        """
        if sequence_length is not None:
            require_count("sequence_length", sequence_length, least=1)
        shapes = self._limits.all_shapes(int(sequence_length or 1))
        endings = (False, False), (True, False), (False, True)  # Greedy, sampled, and for the sampler.
        engine, runner = self._engine, self._runner
        plain = [StepKind(shape, *ending) for shape in shapes for ending in endings]
        kinds = [*dict.fromkeys(form for kind in plain for form in engine.scheduler.forms_of(kind, True))]

        def compile_from(index: int) -> None:
            engine.fill_pool()
            runner.compile(kinds[index : index + _WARM_UP_AHEAD])

        # A step at a time, so that open requests go on, and Ctrl-C leaves little to finish.
        for index in range(len(kinds)):
            self._thread.run(partial(compile_from, index))

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Sequence[Prompt],
        *,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Any,
    ) -> list[Result]:
        """Continue each prompt.

        Args:
            prompts: One text, or a list of texts or of token-id lists. Text gets the tokenizer's
                own special tokens and no chat template. Ids are untouched. A prompt may also be
                `{"prompt": text}` or `{"prompt_token_ids": ids}`, as in vLLM.
            sampling_params: One `SamplingParams`, or a list with one for each prompt.
            **options: In its place, any fields of `SamplingParams`, such as `max_new_tokens`.

        Returns:
            One result a prompt, in order. With `n`, each prompt has that many, side by side.

        Raises:
            GenerationError: A request failed. The others have run to their ends.
        """
        return all_results(*self._prepare(as_list(prompts), None, sampling_params, options))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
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
        variables = template_variables(tools, continue_final_message, chat_template_kwargs)
        return all_results(*self._prepare(conversations, variables, sampling_params, options))

    def as_completed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Any,
    ) -> CompletedRequests:
        """Yield `(index, result)` as each request ends. It takes prompts and conversations, in any mix.

        Every prompt is checked before this returns. A request that fails gives a result like any other.
        `index` is the result's place in the list that `generate` would give.
        """
        variables = template_variables(tools, continue_final_message, chat_template_kwargs)
        each = [prompts] if is_conversation(prompts) else as_list(prompts)
        return CompletedRequests(*self._prepare(each, variables, sampling_params, options))

    def submit(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> RequestHandle:
        """Start one prompt or conversation, with the options of `chat`, and return at once."""
        variables = template_variables(tools, continue_final_message, chat_template_kwargs)
        ticket, completions = self._prepare([prompt], variables, sampling_params, options)
        try:
            ticket.open(until_closed=False)
            return RequestHandle(ticket, completions)
        except BaseException:
            ticket.close()
            raise

    def stream(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the text for one prompt or conversation as it is made, with the options of `chat`.

        A piece never holds half a character, or a part of a stop string.
        """
        if self.tokenizer is None:
            raise ValueError("`stream` yields text, and the model has no tokenizer.json.")
        variables = template_variables(tools, continue_final_message, chat_template_kwargs)
        ticket, completions = self._prepare([prompt], variables, sampling_params, options)
        if len(completions) > 1:
            raise ValueError(f"`stream` yields one answer, got n={len(completions)}. Use `submit` for more.")
        return stream_text(ticket, completions[0])

    def sampling_defaults(self, params: SamplingParams | None = None) -> dict[str, float]:
        """What a request takes from the model's `generation_config.json`, by option.

        It has the options that `params` leaves at `None`, and that apply: a greedy request has no filters.

        Raises:
            ValueError: The file has a bad value for one of them.
        """
        return self._requests.defaults.taken_by(params or SamplingParams())

    def stats(self) -> Stats:
        """Counts for metrics. It never waits for the engine, so they may be a step apart from each other."""
        scheduler, totals = self._engine.scheduler, self._engine.totals
        waiting = scheduler.waiting.count_all()
        unfinished = sum(len(call.requests) - len(call.ended) for call in list(self._engine.calls))
        return Stats(
            running_requests=max(unfinished - waiting, 0),
            waiting_requests=waiting,
            kv_cache_pages_in_use=scheduler.pool.limit - scheduler.pool.available,
            kv_cache_pages=scheduler.pool.limit,
            prefix_cache_queries=totals.queried_tokens,
            prefix_cache_hits=totals.cached_tokens,
            preemptions=totals.preemptions,
            draft_tokens=totals.draft_tokens,
            accepted_tokens=totals.accepted_tokens,
        )

    @property
    def weights(self) -> Any:
        """The pytree that `model.forward` takes. It holds each parameter once, and nothing else."""
        return self._runner.weights.tree.join(self._runner.weights.arrays)

    def update_weights(self, weights: Any) -> None:
        """Run on new weights from now on. It compiles no step, and empties the prefix cache.

        `weights` has the structure and shapes of `llm.weights`. Floats are cast to the dtypes in use.
        Under `quantization=`, a plain matrix may stand for a `QuantizedWeight`, and is quantised.
        """
        placed, engine = self._runner.weights, self._engine
        arrays = placed.converted(self._round_weights(weights) if self._round_weights else weights)

        def swap() -> None:
            placed.arrays = arrays
            engine.reset_prefix_cache()

        self._with_no_request_open("update_weights", swap)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a built-in family's current weights, config and tokenizer, for transformers and `LLM`.

        They replace any checkpoint in `folder`. If the call fails or is interrupted, that one stays.
        """
        self._runner.weights.require_alive()
        model = LoadedModel(self.model, self.weights, self._devices, self.tokenizer, self._end_tokens)
        save_checkpoint(folder, model)

    def reset_prefix_cache(self) -> bool:
        """Empty the prefix cache. As in vLLM, it does nothing and returns `False` while requests are open."""

        def reset() -> bool:
            if self._thread.count_open_requests():
                return False
            self._engine.reset_prefix_cache()
            return True

        return self._thread.run(reset)

    def sleep(self) -> None:
        """Free the KV cache. The next call allocates it again, and compiles nothing."""
        self._with_no_request_open("sleep", self._engine.free_cache)

    def _with_no_request_open(self, name: str, action: Callable[[], None]) -> None:
        def checked() -> None:
            if count := self._thread.count_open_requests():
                raise RuntimeError(
                    f"`{name}` needs all requests to have ended, and {count} {'is' if count == 1 else 'are'} "
                    "open. Read each stream to its end or close it, and wait for each handle or abort it."
                )
            action()

        self._thread.run(checked)

    def _prepare(
        self,
        prompts: Sequence[Any],
        variables: Mapping[str, Any] | None,
        params: Any,
        keywords: Mapping[str, Any],
    ) -> tuple[Ticket, list[Completion]]:
        completions = self._requests.completions(prompts, variables, params, keywords)
        return Ticket(self._thread, [completion.request for completion in completions]), completions


def _checked_end_tokens(given: Any, vocab_size: int) -> frozenset[int]:
    tokens = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(token, numbers.Integral) and 0 <= int(token) < vocab_size for token in tokens):
        raise ValueError(
            f"`eos_token_ids` must be integers from 0 to {vocab_size - 1}, got {reprlib.repr(given)}."
        )
    return frozenset(map(int, tokens))
