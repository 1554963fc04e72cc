"""Flags that several commands share."""

import argparse

from infiniops_jax.llama.weights import DTYPES
from infiniops_jax.providers import PROVIDERS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)"
    )
    parser.add_argument(
        "--dtype", default="auto", choices=["auto", *DTYPES], help="default: the checkpoint's"
    )
    parser.add_argument("--implementation", choices=list(PROVIDERS), help="default: the best for the device")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)
