"""The workloads of attention's backward pass, all in bfloat16, and who is compared with whom on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from workloads import MAIN_PREFILLS, USUAL_HEADS, HeadShape, causal_flops

OURS, DETERMINISTIC = "ours", "deterministic"
TORCH_CUDNN, JAX_CUDNN, TORCH_FA2 = "torch-cudnn", "jax-cudnn", "torch-fa2"
OUR_CONTENDERS, TORCH_CONTENDERS = (OURS, DETERMINISTIC), (TORCH_CUDNN, TORCH_FA2)
CONTENDERS = *OUR_CONTENDERS, TORCH_CUDNN, JAX_CUDNN, TORCH_FA2


class Case(NamedTuple):
    """Sequences that attend to themselves. They are a dense batch unless they are packed."""

    lengths: tuple[int, ...]
    heads: HeadShape = USUAL_HEADS
    is_causal: bool = True
    is_packed: bool = False
    has_forward: bool = False  # Whether the forward pass is timed too.

    @property
    def flops(self) -> float:
        """The backward pass has five products to the forward pass's two."""
        forward = causal_flops(self.lengths, self.lengths, self.heads) * (1 if self.is_causal else 2)
        return forward * (3.5 if self.has_forward else 2.5)

    @property
    def layers(self) -> int:
        """Calls in a launch, each on arrays of its own: 1 ms or more of a GPU's work, to hide the host's."""
        return min(math.ceil(1e12 / self.flops), 8)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of `q`, `k`, `v` and the output's cotangent."""
        tokens = (sum(self.lengths),) if self.is_packed else (len(self.lengths), self.lengths[0])
        q, kv = (*tokens, *self.heads.q_shape), (*tokens, *self.heads.kv_shape)
        return [q, kv, kv, q]


class Entry(NamedTuple):
    who: str
    case: Case


class Prepared(NamedTuple):
    """An entry that is ready to be timed."""

    mean_seconds: Callable[[], float]  # Of a launch.
    gradients: Sequence[Any]  # Those of the first layer, as flat JAX arrays.


class Ratio(NamedTuple):
    """One column's rate over the best of some others'."""

    column: str
    others: tuple[str, ...]


class Part(NamedTuple):
    """A table. The entries of a row, which are keyed by their columns, take turns."""

    title: str
    rows: Mapping[str, Mapping[str, Entry]]
    ratios: Mapping[str, Ratio]


def _beside_peers(title: str, cases: Mapping[str, Case], contenders: Sequence[str] = CONTENDERS) -> Part:
    rows = {name: {who: Entry(who, case) for who in contenders} for name, case in cases.items()}
    ratios = {
        "Ours to the faster cuDNN": Ratio(OURS, (TORCH_CUDNN, JAX_CUDNN)),
        "Ours to FlashAttention-2": Ratio(OURS, (TORCH_FA2,)),
        "Deterministic to ours": Ratio(DETERMINISTIC, (OURS,)),
    }
    return Part(title, rows, ratios)


def mixed_and_equal(count: int, shortest: int, longest: int) -> tuple[str, dict[str, Entry]]:
    """A row. As in text, each doubling of the length is about as common as the next."""
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(shortest), np.log(longest), count)).round()
    mean = round(lengths.mean())
    cases = {"mixed": tuple(map(int, lengths)), "equal": (mean,) * count}
    name = f"{count} of {shortest:,} to {longest:,} tokens, mean {mean:,}"
    return name, {column: Entry(OURS, Case(each, is_packed=True)) for column, each in cases.items()}


_MAIN = {work.name.removeprefix("prefill "): Case(tuple(work.lengths)) for work in MAIN_PREFILLS}
_LONG = _MAIN["1x8k"]
PARTS = {
    "backward": _beside_peers("The backward pass", _MAIN),
    "packed": Part(
        "The backward pass of packed sequences",
        dict([mixed_and_equal(24, 128, 4096), mixed_and_equal(128, 32, 512)]),
        {"Mixed to equal": Ratio("mixed", ("equal",))},
    ),
    "both": _beside_peers(
        "Forward plus backward under `jax.jit`",
        {name: case._replace(has_forward=True) for name, case in _MAIN.items()},
        (OURS, JAX_CUDNN),
    ),
    "shapes": _beside_peers(
        "The backward pass of other shapes",
        {
            "1x8k not causal": _LONG._replace(is_causal=False),
            "1x8k 32 KV heads": _LONG._replace(heads=HeadShape(kv=32)),
            **{f"1x8k head size {size}": _LONG._replace(heads=HeadShape(size=size)) for size in (64, 256)},
        },
    ),
}
