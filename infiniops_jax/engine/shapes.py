"""The sizes that a step is padded to. Each combination compiles once, so there are few."""

from dataclasses import dataclass
from typing import NamedTuple


def bucket(size: int, least: int = 1, factor: int = 2) -> int:
    while least < size:
        least *= factor
    return least


class StepShape(NamedTuple):
    """The padded sizes of a step."""

    rows: int
    tokens: int  # 0 for a decode step, which has one a row.
    table_width: int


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

    @classmethod
    def of_cpu(cls, page_size: int) -> "Limits":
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
    def of_accelerator(cls, page_size: int) -> "Limits":
        return cls(
            page_size,
            max_rows=256,
            max_tokens=2048,
            least_tokens=128,
            least_pool_tokens=16384,
            steps_in_flight=6,
            steps_per_report=4,
        )

    def padded_tokens(self, tokens: int) -> int:
        return bucket(tokens, self.least_tokens)

    def table_reach(self, longest: int) -> int:
        """How many tokens a row of the block table holds, when it must hold `longest`."""
        return bucket(longest, max(1024, self.page_size), factor=4)

    def shape(self, rows: int, tokens: int, longest: int) -> StepShape:
        """For a step of `tokens` in all, whose table must have room for `longest` tokens a row."""
        table_width = self.table_reach(longest) // self.page_size
        if rows == tokens:
            return StepShape(bucket(rows), 0, table_width)
        # Beside a prompt's tokens, a spare row costs only its logits.
        return StepShape(
            min(bucket(rows, 4, factor=8), self.max_rows), self.padded_tokens(tokens), table_width
        )
