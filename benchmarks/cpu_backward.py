"""Time causal attention's backward pass on the CPU beside PyTorch's, and print a Markdown table."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax.cli.flags import positive

Backward = Callable[[], Any]  # Gives `dq`, `dk` and `dv`, when they are ready.
DTYPES = ("float32", "bfloat16")


class Case(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def flops(self) -> float:
        """Five products, of which the mask leaves half."""
        return 5 * self.batch * self.tokens**2 * self.heads * self.head_size

    def operands(self) -> list[np.ndarray]:
        """`q`, `k`, `v` and the output's cotangent."""
        rng, counts = np.random.default_rng(0), (self.heads, self.kv_heads, self.kv_heads, self.heads)
        return [rng.standard_normal((self.batch, self.tokens, n, self.head_size), np.float32) for n in counts]


CASES = [
    Case(16, 128, 9, 3, 64),  # SmolLM2-135M's heads.
    Case(4, 1024, 9, 3, 64),
    Case(1, 2048, 32, 8, 128),  # Llama-3-8B's.
    Case(1, 2048, 8, 4, 256),
    Case(1, 8192, 1, 1, 128),
]


def ours(operands: list[np.ndarray], dtype: str) -> Backward:
    *inputs, dout = jax.device_put([x.astype(dtype) for x in operands], jax.devices("cpu")[0])
    _, pull_back = jax.vjp(partial(ops.flash_attn_func, causal=True, implementation="cpu"), *inputs)
    backward = jax.jit(lambda function, cotangent: function(cotangent))
    return lambda: jax.block_until_ready(backward(pull_back, dout))


def pytorch(operands: list[np.ndarray], dtype: str) -> Backward:
    *inputs, dout = (torch.from_numpy(x).to(getattr(torch, dtype)) for x in operands)
    by_head = [x.requires_grad_().transpose(1, 2) for x in inputs]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return partial(torch.autograd.grad, out.transpose(1, 2), inputs, dout, retain_graph=True)


def require_agreement(our_gradients: Any, their_gradients: Any) -> None:
    for name, own, other in zip(("dq", "dk", "dv"), our_gradients, their_gradients, strict=True):
        expected = other.float().numpy()
        error = np.linalg.norm(np.asarray(own, np.float32) - expected) / np.linalg.norm(expected)
        if not error < 0.05:
            raise ValueError(f"Our `{name}` differs from PyTorch's by {error:.0%}.")


def seconds_of(backward: Backward) -> float:
    time.sleep(0.02)  # The other library's threads spin for a while before they sleep.
    start = time.perf_counter()
    backward()
    return time.perf_counter() - start


def row(case: Case, dtype: str, rounds: int) -> str:
    contenders = [prepare(case.operands(), dtype) for prepare in (ours, pytorch)]
    require_agreement(*(backward() for backward in contenders))
    times = [[seconds_of(backward) for backward in contenders] for _ in range(rounds)]
    own, other = map(statistics.median, zip(*times, strict=True))
    rates = (f"{case.flops / seconds / 1e9:.0f} ({seconds * 1e3:,.1f} ms)" for seconds in (own, other))
    return f"| {' | '.join([*(f'{size:,}' for size in case), dtype, *rates, f'{other / own:.2f}'])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    flags = parser.parse_args()
    os.environ["PJRT_NPROC"] = str(flags.threads)  # The size of XLA's pool.
    torch.set_num_threads(flags.threads)
    print(
        f"{flags.threads} threads, {providers.CPU.instruction_set}, PyTorch {torch.__version__}. GFLOP/s:\n"
    )
    print("| Batch | Tokens | Heads | KV heads | Head size | Type | Ours | PyTorch | Ratio |")
    print(f"{'|---' * 9}|")
    for case in CASES:
        for dtype in DTYPES:
            print(row(case, dtype, flags.rounds), flush=True)


if __name__ == "__main__":
    main()
