"""Chooses how many tokens a step drafts. It goes by counts alone, so that a run repeats."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax

from infiniops_jax.engine.expert_calls import ExpertCall

_HOPED_ACCEPTANCE = 0.8  # Before there are counts.
_DECAY = 0.9  # Of the counts, at each step.
_LEAST_GAIN = 1.02
# A paused engine spends this share of its time on single steps that try drafts again.
_PROBING_SHARE = 0.007
_LEAST_STEPS_BETWEEN_PROBES = 16


class DeviceCosts(NamedTuple):
    """What a kind of device takes for other work, as the bytes of weights that it reads in that time."""

    step_bytes: float
    layer_bytes: float  # For starting a layer's kernels.
    product_bytes: float  # For multiplying one weight with one token.


# A 16-bit model's time on an H200 bends at 160 tokens a step, and on two CPU cores with AVX-512 at 9 to 12.
GPU_COSTS = DeviceCosts(step_bytes=1e8, layer_bytes=5e7, product_bytes=2 / 160)
CPU_COSTS = DeviceCosts(step_bytes=4e6, layer_bytes=3e5, product_bytes=2 / 10)


class PassCost(NamedTuple):
    """The cost of running a model once, in the unit of `DeviceCosts`."""

    fixed: float = 0.0
    per_token: float = 0.0
    routed: float = 0.0  # For reading every expert.
    share: float = 0.0  # The part of the experts that one token uses.

    @classmethod
    def of(
        cls, matrices: list[Any], experts: Sequence[ExpertCall], layers: int, shards: int, device: DeviceCosts
    ) -> Self:
        """`matrices` are the weights that a pass may read, over all devices, with those of `experts`."""
        read = sum(leaf.nbytes for leaf in jax.tree.leaves(matrices)) / shards
        products = sum(math.prod(matrix.shape) for matrix in matrices) / shards
        routed = min(sum(call.nbytes for call in experts), read)  # Calls may share their weights.
        share = sum(call.share for call in experts) / max(len(experts), 1)
        products -= min(sum(call.weights for call in experts), products) * (1 - share)
        fixed = read - routed + layers * device.layer_bytes
        return cls(fixed, products * device.product_bytes, routed, share)

    def at(self, tokens: int) -> float:
        """Reading the weights and multiplying overlap in part. Tokens are taken to be routed at random."""
        chosen = 1 - (1 - self.share) ** tokens
        return math.hypot(self.fixed + chosen * self.routed, tokens * self.per_token)


class StepCosts(NamedTuple):
    """An estimate of a decode step's time."""

    overhead: float
    target: PassCost
    draft: PassCost

    def over_plain(self, rows: int, drafts: int) -> float:
        drafting = self.target.at(rows * (1 + drafts)) + drafts * self.draft.at(rows)
        return (self.overhead + drafting) / (self.overhead + self.target.at(rows))


class FixedPolicy:
    """It always drafts the full count."""

    def __init__(self, most_drafts: int) -> None:
        self._most_drafts = most_drafts

    def reset(self) -> None:
        """Forget all steps so far."""

    def possible_counts(self, rows: int) -> list[int]:
        """All that `choose` may give for so many rows, beside 0. The likeliest is first."""
        return [self._most_drafts]

    def choose(self, rows: int) -> tuple[int, bool]:
        """For the next decode step: the count, and whether the step only probes the acceptance."""
        return self._most_drafts, False

    def observe(self, drafts: int, accepted: list[int]) -> None:
        """Take how many of its `drafts` held in each row that might draft."""


class AdaptivePolicy(FixedPolicy):
    """It drafts the count that should give the most tokens for the time, which may be none."""

    def __init__(self, most_drafts: int, costs: StepCosts, probes: bool) -> None:
        """Without `probes`, the caller observes what would have held in the steps that draft nothing."""
        super().__init__(most_drafts)
        self._costs, self._probes = costs, probes
        self._possible: dict[int, list[int]] = {}
        # Each count compiles steps of its own, so there are few: for 7 they are 7, 3 and 1.
        self._counts = [most_drafts >> halvings for halvings in range(most_drafts.bit_length())]
        self.reset()

    def reset(self) -> None:
        # For each place in a chain: how often all drafts before it held, and how often it held too.
        self._reached = [1.0] + [0.0] * (self._most_drafts - 1)
        self._held = [_HOPED_ACCEPTANCE] + [0.0] * (self._most_drafts - 1)
        self._plain_steps = 0

    def possible_counts(self, rows: int) -> list[int]:
        if rows not in self._possible:
            hoped, most = (self._gains(rows, [rate] * self._most_drafts) for rate in (_HOPED_ACCEPTANCE, 1.0))
            counts = [count for count in sorted(hoped, key=lambda n: -hoped[n]) if most[count] >= _LEAST_GAIN]
            self._possible[rows] = counts if max(hoped.values()) >= _LEAST_GAIN else []
        return self._possible[rows]

    def choose(self, rows: int) -> tuple[int, bool]:
        if not (possible := self.possible_counts(rows)):
            return 0, False
        gains = self._gains(rows, self._acceptance())
        if gains[best := max(possible, key=gains.__getitem__)] >= _LEAST_GAIN:
            self._plain_steps = 0
            return best, False
        self._plain_steps += 1
        probe = min(possible)
        loss = 2 * (self._costs.over_plain(rows, probe) - 1)  # As much again for catching up or switching.
        if not self._probes or self._plain_steps <= max(_LEAST_STEPS_BETWEEN_PROBES, loss / _PROBING_SHARE):
            return 0, False
        self._decay(_DECAY**self._plain_steps)
        self._plain_steps = 0
        return probe, True

    def observe(self, drafts: int, accepted: list[int]) -> None:
        self._decay(_DECAY)
        for place in range(drafts):
            self._reached[place] += len(accepted)
            accepted = [count for count in accepted if count > place]
            self._held[place] += len(accepted)

    def _decay(self, factor: float) -> None:
        factor = max(factor, 0.01)  # So that the counts never reach 0.
        self._reached = [count * factor for count in self._reached]
        self._held = [count * factor for count in self._held]

    def _acceptance(self) -> list[float]:
        """The chance of each place, once it is reached. With few counts it is that of the place before."""
        rates = [self._held[0] / self._reached[0]]
        for held, reached in zip(self._held[1:], self._reached[1:], strict=True):
            rates.append((held + rates[-1]) / (reached + 1))
        return rates

    def _gains(self, rows: int, acceptance: list[float]) -> dict[int, float]:
        """The rate of tokens at each count, over that of plain steps."""
        tokens, chance = [1.0], 1.0
        for rate in acceptance:
            chance *= rate
            tokens.append(tokens[-1] + chance)
        return {count: tokens[count] / self._costs.over_plain(rows, count) for count in self._counts}
