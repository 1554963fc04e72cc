"""The models that whole engines run, and the work that is timed through each engine's `generate`."""

import json
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# generate(prompts, count, **sampling) makes `count` tokens for each list of ids, greedily by default.
Generate = Callable[..., Any]
Record = dict[str, Any]
START_UP, FIRST_JOB, MEMORY = "start-up", "first job", "memory"
_SEED, _DECODE_STEPS = 3, 128
# vLLM needs no network, and neither DeepGEMM nor FlashInfer. To let it use those two, set theirs to 1.
VLLM_VARIABLES = {
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}


class Engine(NamedTuple):
    """An engine that has loaded a model."""

    generate: Generate  # It returns each answer's ids.
    # From ids [sequences, positions], the experts that the model picks: [layers, sequences, positions, topk].
    routes: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Work:
    """A call of `generate`. With `baseline_tokens`, the work is what it adds to a call for that many."""

    name: str
    lengths: Sequence[int]
    new_tokens: int
    size: int  # The work's rate is this many tokens over its seconds.
    baseline_tokens: int = 0
    sampling: dict[str, float] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """What the work's time is divided by: the added decode steps, or 1 for a whole call."""
        return self.new_tokens - self.baseline_tokens if self.baseline_tokens else 1


def _job(requests: int, new_tokens: int) -> Work:
    lengths = np.random.default_rng(_SEED).integers(100, 1025, requests).tolist()
    sampling = {"temperature": 0.7, "top_p": 0.9}
    return Work("job", lengths, new_tokens, requests * new_tokens, sampling=sampling)


def _decode(name: str, batch: int, mean_context: int, baseline_tokens: int) -> Work:
    length = mean_context - baseline_tokens - _DECODE_STEPS // 2
    return Work(name, [length] * batch, baseline_tokens + _DECODE_STEPS, batch, baseline_tokens)


def _batches(*sizes: int) -> list[Work]:
    return [_decode(f"batch {size}", size, mean_context=96, baseline_tokens=16) for size in sizes]


JOB = _job(requests=400, new_tokens=256)
_ONE_PROMPT = Work("one prompt", [2048], 1, 2048)
# The baseline outlasts the prefill's 32 chunks of 2,048 tokens, so every added step has the whole batch.
_LONG_CONTEXT = _decode("long context", 16, mean_context=4096, baseline_tokens=48)


@dataclass(frozen=True)
class Model:
    """A `config.json`, and its work in the order of timing.

    A job comes first, so that its first run pays for whatever is left to compile.
    """

    config: dict[str, Any]
    works: Sequence[Work]
    weights_gib: float
    cache_gib: int  # vLLM's KV cache. It has room for all the requests of any work at once.
    peers: Sequence[str] = ("vllm",)  # The ways to run vLLM. For each work, the fastest counts.
    weight_bytes: float = 2  # For each weight of a layer's projections, with its share of a scale.

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config


def _sizes(
    layers: int, hidden: int, mlp: int, heads: int = 32, kv_heads: int = 8, head_size: int = 128
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": 8192,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "torch_dtype": "bfloat16",
    }


_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_act": "silu",
}
_GEMMA = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "vocab_size": 262208,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 1024,
    "tie_word_embeddings": True,
}
_QWEN3_30B = _sizes(48, 2048, 6144, kv_heads=4) | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_act": "silu",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
}


def _compressed(form: str, weights: dict[str, Any], activations: dict[str, Any] | None) -> dict[str, Any]:
    weights = weights | {"symmetric": True, "dynamic": False}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    head_and_routers = ["lm_head", r"re:.*\.mlp\.gate$"]
    scheme = {"format": form, "ignore": head_and_routers, "config_groups": {"group_0": group}}
    method = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return {"quantization_config": method | scheme}


_FP8 = _compressed(
    "float-quantized",
    {"num_bits": 8, "type": "float", "strategy": "channel"},
    {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True},
)
_INT4 = _compressed(
    "pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}, None
)
MODELS = {
    "8B": Model(
        _LLAMA | _sizes(32, 4096, 14336),
        [JOB, *_batches(1, 16, 64, 128, 256), _ONE_PROMPT, _LONG_CONTEXT],
        weights_gib=15,
        cache_gib=40,
    ),
    "1B": Model(
        _LLAMA | _sizes(16, 2048, 8192, head_size=64),
        [JOB, *_batches(1, 64), _ONE_PROMPT],
        weights_gib=2.8,
        cache_gib=10,
    ),
    "gemma-4B": Model(
        _GEMMA | _sizes(34, 2560, 10240, heads=8, kv_heads=4, head_size=256),
        [*_batches(1, 16, 64), _ONE_PROMPT],
        weights_gib=7.3,
        cache_gib=4,
    ),
    "8B-fp8": Model(
        _LLAMA | _sizes(32, 4096, 14336) | _FP8,
        [JOB, *_batches(1, 16, 64, 256), _ONE_PROMPT],
        weights_gib=8.5,
        cache_gib=40,
    ),
    "8B-int4": Model(
        _LLAMA | _sizes(32, 4096, 14336) | _INT4,
        [*_batches(1, 16, 64, 256), _ONE_PROMPT],
        weights_gib=5.4,
        cache_gib=5,
        peers=("vllm", "marlin"),
    ),
    "70B-int4": Model(
        _LLAMA | _sizes(80, 8192, 28672, heads=64) | _INT4,
        [*_batches(1, 16, 64), _ONE_PROMPT],
        weights_gib=37,
        cache_gib=4,
        peers=("vllm", "marlin"),
    ),
    "30B-A3B": Model(_QWEN3_30B, [*_batches(1, 16, 64), _ONE_PROMPT], weights_gib=57, cache_gib=2),
    "30B-A3B-fp8": Model(
        _QWEN3_30B | _FP8, [*_batches(1, 16, 64), _ONE_PROMPT], weights_gib=29.2, cache_gib=2, weight_bytes=1
    ),
    "30B-A3B-int4": Model(
        _QWEN3_30B | _INT4,
        [*_batches(1, 16, 64), _ONE_PROMPT],
        weights_gib=15.6,
        cache_gib=2,
        peers=("vllm", "marlin"),
        weight_bytes=1 / 2 + 2 / 128,
    ),
}
WORK_NAMES = list(dict.fromkeys(work.name for model in MODELS.values() for work in model.works))


def selected(model: str, names: Sequence[str]) -> list[Work]:
    return [work for work in MODELS[model].works if work.name in names]


@contextmanager
def config_folder(model: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model].config))
        yield folder


_rng = np.random.default_rng(_SEED)


def new_prompts(work: Work) -> list[list[int]]:
    return [_rng.integers(100, 100_000, length).tolist() for length in work.lengths]


def require_lengths(answers: Sequence[Sequence[int]], prompts: int, count: int) -> None:
    """An engine that stops early would look fast."""
    if (lengths := [len(answer) for answer in answers]) != [count] * prompts:
        raise ValueError(
            f"Expected {prompts} answers of {count} tokens, got {len(lengths)} of {sorted(set(lengths))}."
        )


def _call_seconds(generate: Generate, work: Work, count: int) -> float:
    prompts = new_prompts(work)
    start = time.perf_counter()
    generate(prompts, count, **work.sampling)
    return time.perf_counter() - start


def _seconds(generate: Generate, work: Work) -> float:
    def best(count: int) -> float:
        _warm_up, *times = (_call_seconds(generate, work, count) for _ in range(3))
        return min(times)

    if work is JOB:
        return _call_seconds(generate, work, work.new_tokens)
    seconds = best(work.new_tokens) - (best(work.baseline_tokens) if work.baseline_tokens else 0)
    if seconds <= 0:
        raise ValueError(f"{work.new_tokens} tokens took no longer than {work.baseline_tokens}.")
    return seconds / work.steps


def failure(name: str, error: Exception) -> Record:
    traceback.print_exception(error)
    return {"work": name, "error": f"{type(error).__name__}: {error}"[:300]}


def measure(generate: Generate, works: Sequence[Work]) -> Iterator[Record]:
    """Yields each figure as soon as it is known. A work that fails is reported, and the rest go on."""
    for work in works:
        for name in (FIRST_JOB, work.name) if work is JOB else (work.name,):
            try:
                seconds = _seconds(generate, work)
            except Exception as error:
                yield failure(name, error)
                break
            yield {"work": name, "seconds": seconds, "tokens_per_s": work.size / seconds}
