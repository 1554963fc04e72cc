"""vLLM as an engine of engines.py: its defaults, but no prefix cache and no tokenizer, as ours is run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from engine_work import MODELS, VLLM_VARIABLES, Engine, config_folder, require_lengths
from routes_vllm import WORKER_EXTENSION, routes

for name, value in VLLM_VARIABLES.items():
    os.environ.setdefault(name, value)

from vllm import LLM, SamplingParams, __version__  # noqa: E402


def versions() -> str:
    return f"vLLM {__version__}"


@contextmanager
def started(model: str, prefix_caching: bool = False, **options: Any) -> Iterator[Engine]:
    def generate(prompts: list[list[int]], count: int, temperature: float = 0.0, **sampling: Any) -> Any:
        params = SamplingParams(max_tokens=count, ignore_eos=True, temperature=temperature, **sampling)
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        require_lengths(answers := [result.outputs[0].token_ids for result in results], len(prompts), count)
        return answers

    if MODELS[model].has_experts:
        options["worker_extension_cls"] = WORKER_EXTENSION
    with config_folder(model) as folder:
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=prefix_caching,
            kv_cache_memory_bytes=MODELS[model].cache_gib << 30,
            # With the cache's size given, this is only how much of the card must be free at the start.
            gpu_memory_utilization=0.05,
            **options,
        )
        try:
            yield Engine(generate, partial(routes, llm, generate))
        finally:
            llm.llm_engine.engine_core.shutdown()
