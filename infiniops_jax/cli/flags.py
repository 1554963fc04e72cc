"""Flags that several commands share."""

import argparse
import os
from pathlib import Path
from typing import Any

import jax

from infiniops_jax.checkpoint.json_text import parse_json
from infiniops_jax.cli.interrupts import Interrupts
from infiniops_jax.llama import LLM
from infiniops_jax.llama.loading import DTYPE_NAMES, QUANTIZATIONS
from infiniops_jax.llama.speculative_config import SpeculativeConfig
from infiniops_jax.ops import _fp8
from infiniops_jax.providers import PROVIDERS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub name or a folder that holds a Llama, Qwen2 or 2.5, Qwen3, Mistral, Gemma 3, Phi-3 or 4, "
        "OLMo 2, Granite or MiniCPM4 (default: %(default)s)",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub (default: main)")
    parser.add_argument(
        "--dtype", default="auto", choices=list(DTYPE_NAMES), help="default: the checkpoint's"
    )
    parser.add_argument(
        "--quantization",
        choices=QUANTIZATIONS,
        help="quantise a 16-bit checkpoint's layers as it loads (a quantised checkpoint needs no flag)",
    )
    parser.add_argument(
        "--max-model-len",
        type=positive,
        metavar="N",
        help="the most tokens of a prompt and its answer together (default: the model's context)",
    )
    parser.add_argument("--implementation", choices=list(PROVIDERS), help="default: the best for the device")
    parser.add_argument(
        "--kv-cache-dtype", default="auto", choices=["auto", *_fp8.FORMATS], help="default: the model's dtype"
    )
    parser.add_argument(
        "--kv-cache-tokens", type=positive, metavar="N", help="default: grows as far as memory allows"
    )
    parser.add_argument(
        "--max-num-seqs",
        type=positive,
        metavar="N",
        help="the most requests in a step (default: up to 512 on a GPU, 32 on a CPU)",
    )
    parser.add_argument(
        "--max-num-batched-tokens",
        type=positive,
        metavar="N",
        help="the most tokens in a step (default: up to 8192 on a GPU, 256 on a CPU)",
    )
    parser.add_argument(
        "--tensor-parallel-size",
        type=positive,
        default=1,
        metavar="N",
        help="devices to shard the model over",
    )
    parser.add_argument(
        "--speculative-config",
        type=_speculative_config,
        metavar="JSON",
        help='draft tokens ahead, as in {"method": "ngram"} or {"model": "a draft\'s hub name or folder"}',
    )


def add_load_format_flag(parser: argparse.ArgumentParser) -> None:
    """Not for `generate`, whose results file does not record it."""
    parser.add_argument(
        "--load-format", default="auto", choices=["auto", "dummy"], help="dummy: random weights"
    )


def load_model(flags: argparse.Namespace, **settings: Any) -> LLM:
    _keep_compiled_steps()
    with Interrupts() as interrupts, interrupts.allowed():  # So that a download removes its partial file.
        return LLM(
            flags.model,
            revision=flags.revision,
            dtype=flags.dtype,
            quantization=flags.quantization,
            max_model_len=flags.max_model_len,
            tensor_parallel_size=flags.tensor_parallel_size,
            kv_cache_tokens=flags.kv_cache_tokens,
            kv_cache_dtype=flags.kv_cache_dtype,
            max_num_seqs=flags.max_num_seqs,
            max_num_batched_tokens=flags.max_num_batched_tokens,
            implementation=flags.implementation,
            speculative_config=flags.speculative_config,
            **settings,
        )


def _keep_compiled_steps() -> None:
    """Turns JAX's compilation cache on, unless the user has set it up or off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "infiniops_jax")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home is no reason to stop.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _speculative_config(text: str) -> dict[str, Any]:
    expected = """must be a JSON object such as '{"method": "ngram"}'"""
    try:
        config = parse_json(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{expected}, got {text!r:.200}: {error}") from None
    if not isinstance(config, dict):
        raise argparse.ArgumentTypeError(f"{expected}, got {text!r:.200}")
    try:
        SpeculativeConfig.of(config)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return config


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)
