"""infiniops_jax: the attention operators under `jax.jit`, and the models through `LLM.generate`."""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax_timing import time_decode, time_prefill
from workloads import HEAD_SIZE, HEADS, KV_HEADS, PAGE_SIZE, VOCABULARY, Model, Work, block_table, serve

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax.cli.bench import measure
from infiniops_jax.llama import LLM

_OUTPUT, _WINDOW = 256, 1024
_FP8_SCALES = {"k_scale": np.full(KV_HEADS, 0.5, np.float32), "v_scale": np.full(KV_HEADS, 2, np.float32)}
# The dtype of the keys and values, and the arguments.
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "": ("bfloat16", {}),
    "softcap": ("bfloat16", {"softcap": 50.0}),
    "ALiBi": ("bfloat16", {"alibi_slopes": np.exp2(-8 * np.arange(1, HEADS + 1, dtype=np.float32) / HEADS)}),
    "fp8 e4m3": ("float8_e4m3fn", _FP8_SCALES),
    "fp8 e5m2": ("float8_e5m2", _FP8_SCALES),
    "1k window": ("bfloat16", {"window_size": (_WINDOW - 1, 0)}),
}


def decode(work: Work, implementation: str = "cuda") -> float:
    page_size = max(PAGE_SIZE, providers.page_multiple(implementation))
    table, counts = block_table(work.lengths, page_size)
    lengths, (dtype, options) = np.array(work.lengths), OPTIONS[work.option]

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return ops.flash_attn_with_kvcache(
            q[:, None],
            k,
            v,
            cache_seqlens=lengths,
            block_table=table,
            implementation=implementation,
            **options,
        )[:, 0]

    read = [min(length, _WINDOW) for length in work.lengths] if "window_size" in options else work.lengths
    return time_decode(attend, read, (sum(counts), page_size, KV_HEADS, HEAD_SIZE), dtype)


def prefill(work: Work, implementation: str = "cuda") -> float:
    bounds, longest = np.cumsum([0, *work.lengths]), max(work.lengths)
    dtype, options = OPTIONS[work.option]

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return ops.flash_attn_varlen_func(
            q, k, v, bounds, bounds, longest, longest, causal=True, implementation=implementation, **options
        )

    return time_prefill(attend, sum(work.lengths), dtype=dtype)


@functools.lru_cache(maxsize=1)
def load(model: Model) -> LLM:
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": model.hidden,
        "intermediate_size": model.mlp,
        "num_hidden_layers": model.layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": model.head_size,
        "max_position_embeddings": 8192,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(folder, load_format="dummy", dtype="bfloat16", prefix_caching=False, implementation="cuda")


def step(work: Work) -> tuple[float, str]:
    llm, batch, input_len = load(work.model), len(work.lengths), work.lengths[0] - _OUTPUT // 2
    # A call on long prompts takes several seconds, so once is enough.
    rate = measure(llm, batch, input_len, _OUTPUT, repeats=1 if input_len > 1024 else 3)[
        "decode_tokens_per_s"
    ]
    assert rate is not None

    def handler_calls(steps: int) -> int:
        before = providers.CUDA.module.handler_calls()
        llm.generate([[0]] * batch, max_new_tokens=steps, ignore_eos=True)
        return providers.CUDA.module.handler_calls() - before

    _, few, many = map(handler_calls, (8, 8, 40))
    return batch / rate, f"{max(many - few, 0) / 32:g} handler calls a step"


def prompt(work: Work) -> float:
    rate = measure(load(work.model), 1, work.lengths[0], 1)["prefill_tokens_per_s"]
    assert rate is not None
    return work.size / rate


_BY_KIND: dict[str, Callable[..., Any]] = {
    "decode": decode,
    "prefill": prefill,
    "step": step,
    "prompt": prompt,
}


def contenders(work: Work) -> Iterator[tuple[str, Callable[[], Any]]]:
    if function := _BY_KIND.get(work.kind):
        yield "ours", functools.partial(function, work)


if __name__ == "__main__":
    serve(contenders, options=True)
