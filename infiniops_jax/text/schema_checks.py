"""Refuses the JSON schemas that llguidance would take, and then not keep to or take minutes over."""

from collections.abc import Iterator, Mapping
from typing import Any

_NUMERIC = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MOST_PATTERNS = 64  # It compares every pair of them.
_MOST_REMAINDERS = 100_000  # It makes a state for each remainder of each `multipleOf`.


def check_schema(schema: Mapping[str, Any]) -> None:
    """An error's message is a clause about the schema."""
    if "x-guidance" in schema:
        raise ValueError("'x-guidance' is not supported, since its options can make an answer invalid")
    patterns, steps = 0, set()
    for part in _values(schema):
        if not isinstance(part, Mapping):
            continue
        for keyword in _NUMERIC:
            for number in _values(part.get(keyword)):
                # llguidance rounds numbers to float64.
                if isinstance(number, int) and not (abs(number) < 2**63 and float(number) == number):
                    raise ValueError(f"{keyword!r} has an integer past 2^53, which would be rounded")
        if isinstance(step := part.get("multipleOf"), int | float):
            steps.add(abs(step))
        if isinstance(named := part.get("patternProperties"), Mapping):
            patterns += len(named)
    if patterns > _MOST_PATTERNS:
        raise ValueError(f"it has {patterns:,} 'patternProperties', and the limit is {_MOST_PATTERNS}")
    if sum(map(_remainders, steps)) > _MOST_REMAINDERS:
        raise ValueError(
            f"its values of 'multipleOf', without their decimal points, add up to over {_MOST_REMAINDERS:,}"
        )


def _values(root: Any) -> Iterator[Any]:
    """A JSON value, and all that it holds."""
    pending = [root]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, Mapping | list):
            pending += value.values() if isinstance(value, Mapping) else value


def _remainders(step: float) -> float:
    return step if step % 1 == 0 else float(repr(step).partition("e")[0].replace(".", ""))
