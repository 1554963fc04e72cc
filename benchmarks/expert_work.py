"""The shapes of experts that the kernels are timed on, and how rows are spread over them."""

from typing import NamedTuple

import numpy as np


class ExpertLayer(NamedTuple):
    experts: int
    topk: int
    hidden: int
    width: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.width


LAYERS = {"Mixtral": ExpertLayer(8, 2, 4096, 14336), "Qwen3-30B": ExpertLayer(128, 8, 2048, 768)}


class Grouped(NamedTuple):
    """A grouped product: [rows, k] by [groups, k, n]."""

    projection: str
    groups: int
    rows: int
    k: int
    n: int
    spread: str

    @property
    def name(self) -> str:
        return f"{self.projection} {self.groups}x{self.k}x{self.n}, {self.rows} rows, {self.spread}"

    @property
    def sizes(self) -> np.ndarray:
        """Skewed groups follow Zipf's law, in a shuffled order."""
        if self.spread == "even":
            return np.diff(np.arange(self.groups + 1) * self.rows // self.groups)
        rng = np.random.default_rng(0)
        shares = 1 / (1 + rng.permutation(self.groups))
        return rng.multinomial(self.rows, shares / shares.sum())

    @property
    def bytes(self) -> int:
        """An empty group's weights need not be read."""
        return 2 * (int(np.count_nonzero(self.sizes)) * self.k * self.n + self.rows * (self.k + self.n))

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.k * self.n


GROUPED = [
    Grouped(f"{model} {projection}", layer.experts, tokens * layer.topk, k, n, spread)
    for model, layer in LAYERS.items()
    for projection, k, n, tokens in [
        ("gate and up", layer.hidden, 2 * layer.width, 64),
        ("gate and up", layer.hidden, 2 * layer.width, 2048),
        ("down", layer.width, layer.hidden, 2048),
    ]
    for spread in ("even", "skewed")
]


def randomly_chosen(experts: int, topk: int, tokens: int) -> float:
    """The expected number of distinct experts, if each token picks its own at random."""
    return experts * (1 - (1 - topk / experts) ** tokens)
