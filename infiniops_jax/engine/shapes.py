"""The sizes that a step is padded to. Each combination compiles once, so there are few."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from infiniops_jax.engine.pool import pages_for

# If every row ends within this many steps, the sizes on the way down do not pay for their compiles.
_LAST_STEPS, _VERY_LAST_STEPS = 64, 4
_LONG_STEP_TOKENS = 4096


def bucket(size: int, least: int = 1, factor: int = 2) -> int:
    while least < size:
        least *= factor
    return least


class StepShape(NamedTuple):
    """The padded sizes of a step."""

    rows: int
    tokens: int  # 0 for a decode step, which has one a row.
    table_width: int


class StepKind(NamedTuple):
    """What a step is compiled for, beside the size of the pool."""

    shape: StepShape
    samples: bool
    gives_logits: bool = False  # It leaves them to the sampler, and so does not sample.
    drafts: int = 0  # The tokens that a decode step drafts and verifies for each row.
    is_catch_up: bool = False  # It runs only a draft model, on tokens that this has missed.


@dataclass(frozen=True)
class Limits:
    """The sizes that suit one kind of device."""

    page_size: int
    max_rows: int
    max_tokens: int  # Of a step. No fewer than `max_rows`.
    least_tokens: int  # Fewer would be no faster.
    least_pool_tokens: int  # Where a pool that grows begins.
    # Waiting for each step before sending the next would leave a GPU idle for a millisecond.
    steps_in_flight: int
    # While the rows stay the same. Fetching every step's results would cost the host half a launch each.
    steps_per_report: int = 1
    # Where a launch may run the step itself, sending the next one first would hold a first token back.
    awaits_prompts: bool = False
    pads_finely: bool = False  # Between the powers of two, where a step's time follows its tokens.
    # Beside a prompt's tokens, a step has this many rows, or else a power of the factor times as many.
    prompt_rows: int = 4
    prompt_rows_factor: int = 8
    least_reach: int = 1024  # The tokens that a row of the narrowest block table holds.
    max_length: int = 2**31  # Of a sequence.
    pool_growth: int = 2  # Each size of the pool compiles every step again.
    busy_pool_growth: int = 2  # While calls overlap. More are then likely to come.
    compiles_ahead: bool = False  # That pays where the host's cores are idle during a step.
    max_drafts: int = 0  # Of a row in one step.

    @classmethod
    def of_cpu(cls, page_size: int) -> Self:
        return cls(
            page_size,
            max_rows=32,
            max_tokens=256,
            least_tokens=32,
            least_pool_tokens=2048,
            steps_in_flight=2,
            awaits_prompts=True,
        )

    @classmethod
    def of_accelerator(cls, page_size: int) -> Self:
        """For attention that takes time and memory for its padding too."""
        return cls(
            page_size,
            max_rows=256,
            max_tokens=2048,
            least_tokens=128,
            least_pool_tokens=16384,
            steps_in_flight=6,
            steps_per_report=4,
            pool_growth=4,
            busy_pool_growth=16,
            compiles_ahead=True,
        )

    @classmethod
    def of_cuda_kernels(cls, page_size: int) -> Self:
        """Their work follows the real lengths, so a spare row costs only its logits."""
        return replace(
            cls.of_accelerator(page_size),
            max_rows=512,
            max_tokens=8192,
            pads_finely=True,
            prompt_rows=32,
            prompt_rows_factor=16,
            least_reach=4096,
        )

    @property
    def saturating_tokens(self) -> int:
        """A step with fewer is bound by reading the weights."""
        return 2 * self.least_tokens

    @property
    def results_shape(self) -> tuple[int, int, int]:
        """Of `DeviceState.results`."""
        return self.steps_per_report, 2, self.max_rows * (1 + self.max_drafts)

    @property
    def spare_pages(self) -> int:
        """Past a sequence's end, for drafts. The device verifies as many in every row, whatever its limit."""
        return pages_for(1 + self.max_drafts, self.page_size) if self.max_drafts else 0

    @property
    def scored_tokens(self) -> int:
        """How many of a prompt's tokens are scored at a time. Their logits are about as large as a step's."""
        return max(self.max_rows, self.least_tokens)

    @cached_property
    def token_sizes(self) -> list[int]:
        return self._sizes(self.least_tokens, self.max_tokens, {self.saturating_tokens: 2})

    @cached_property
    def row_sizes(self) -> list[int]:
        """Of decode steps. They are finer, since one size may last for hundreds of steps."""
        return self._sizes(1, self.max_rows, {self.least_tokens: 2, self.saturating_tokens: 8})

    def padded_tokens(self, tokens: int) -> int:
        return self.token_sizes[bisect_left(self.token_sizes, tokens)]

    def table_reach(self, longest: int) -> int:
        """How many tokens a row of the block table holds, when it must hold `longest`."""
        reach = min(bucket(longest, max(self.least_reach, self.page_size), factor=4), self.max_length)
        return pages_for(reach, self.page_size) * self.page_size

    def shape(self, rows: int, tokens: int, longest: int, may_decode: bool = True) -> StepShape:
        """For a step of `tokens` in all, whose table must have room for `longest` tokens a row."""
        table_width = self.table_reach(longest) // self.page_size + self.spare_pages
        if rows == tokens and may_decode:
            return StepShape(self.row_sizes[bisect_left(self.row_sizes, rows)], 0, table_width)
        tokens = self.padded_tokens(tokens)
        # In a long step, the logits of spare rows are too small a part to be worth another shape.
        rows = self.max_rows if tokens > _LONG_STEP_TOKENS else rows
        padded_rows = bucket(rows, self.prompt_rows, self.prompt_rows_factor)
        return StepShape(min(padded_rows, self.max_rows, tokens), tokens, table_width)

    def draining(self, shape: StepShape, rows_before: int, steps_left: int) -> StepShape:
        """A decode step that follows one of `rows_before`. Near a job's end, it skips some sizes."""
        if steps_left > _LAST_STEPS or not self.pads_finely:
            return shape
        if steps_left <= _VERY_LAST_STEPS and rows_before <= self.least_tokens:
            return shape._replace(rows=rows_before)
        return shape._replace(rows=min(rows_before, bucket(shape.rows)))

    def overhang(self, rows: int, tokens: int, last_chunk: int) -> int:
        """How many tokens to leave to the next step, to spare much padding in one that has decoding rows."""
        index = bisect_left(self.token_sizes, tokens)
        padded = self.token_sizes[index]
        if padded <= self.saturating_tokens:
            return 0
        smaller = self.token_sizes[index - 1]
        # The rows that decode need that next step anyway. They must leave the prompt room to get on.
        pays = 2 * rows <= smaller and 8 * tokens < 7 * padded
        return tokens - smaller if pays and tokens - smaller < last_chunk else 0

    def all_shapes(self, longest: int) -> list[StepShape]:
        """Every shape that sequences of up to `longest` tokens can take."""
        lengths = {self.table_reach(min(2**power, longest)) for power in range(longest.bit_length() + 1)}
        counts = [(rows, rows) for rows in self.row_sizes]
        counts += [
            (min(2**power, self.max_rows, tokens - 1), tokens)
            for tokens in self.token_sizes
            for power in range(self.max_rows.bit_length() + 1)
            if tokens > 1
        ]
        return [*dict.fromkeys(self.shape(*each, length) for length in sorted(lengths) for each in counts)]

    def _sizes(self, least: int, most: int, parts_from: dict[int, int]) -> list[int]:
        """Powers of two. From each key of `parts_from` on, the way to the next has that many steps."""
        sizes: list[int] = []
        power = least
        while power < most:
            parts = max([1, *(n for start, n in parts_from.items() if self.pads_finely and power >= start)])
            sizes += range(power, min(2 * power, most), max(power // parts, 1))
            power *= 2
        return [*sizes, most]
