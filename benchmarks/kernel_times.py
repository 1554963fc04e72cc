"""Sum a GPU trace's events by kernel and by kind of kernel."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

Event = tuple[float, float, str]  # Its end and its start in microseconds, and its name.
Part = tuple[str, str]  # A kind, and a kernel or a sort of idle time.
IDLE = "idle"
_LONG_GAP_US = 20  # Launches that are already queued follow each other sooner than this.
# The first pattern that is found in a kernel's qualified name gives its kind.
_KINDS = {
    r"^infiniops.*::grouped::": "experts' products",
    r"^infiniops.*::experts::": "routing and combining",
    r"^infiniops.*::gemm::": "gemm",
    r"^infiniops.*::Decode\w*Kernel": "decode attention",
    r"^infiniops.*::attention::": "prefill attention",
    r"^infiniops.*::NormKernel": "norms",
    r"^infiniops.*::(Search|Pick|Summary|Draw)Kernel": "sampling",
    r"^infiniops.*(::ForEachKernel|::Rotary|[eE]lementwise)": "elementwise",
    r"^infiniops|^Mem(cpy|set)": "other",
    r"nvjet|cublas|cutlass|gemm|gemv": "XLA's dot",
    r"": "XLA's own",
}


def _without_parameters(signature: str) -> str:
    depth = 0
    for index, character in enumerate(signature):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0:
            return signature[:index]
    return signature


@functools.cache  # A job has 100,000 events, but few names.
def part_of(event_name: str) -> Part:
    name = _without_parameters(re.sub(r"^void |\(anonymous namespace\)::", "", event_name))
    kind = next(kind for pattern, kind in _KINDS.items() if re.search(pattern, name.partition("<")[0]))
    # XLA numbers its fusions, and each layer has its own.
    return kind, re.sub(r"\b[a-z_]+::|__nv_|([_.]\d+)+$", "", name)[:100]


@dataclass
class Split:
    """Microseconds and counts, by part."""

    times: defaultdict[Part, float] = field(default_factory=lambda: defaultdict(float))
    counts: defaultdict[Part, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, events: Sequence[Event], call_us: float, weight: float) -> None:
        """Adds `weight` times one call. Where kernels overlap, one's time begins when the one before ends."""
        if not events:
            raise ValueError("The trace has no event on a GPU.")
        events = sorted(events)
        now = first = events[0][1]
        for end, start, name in events:
            if (gap := start - now) > 0:
                self._count(
                    (IDLE, f"gaps {'over' if gap > _LONG_GAP_US else 'up to'} {_LONG_GAP_US} µs"), gap, weight
                )
            self._count(part_of(name), end - max(start, now), weight)
            now = end
        self.times[IDLE, "before the first kernel and after the last"] += weight * (call_us - (now - first))

    def _count(self, part: Part, microseconds: float, weight: float) -> None:
        self.times[part] += weight * microseconds
        self.counts[part] += weight

    def table(self, kernels: bool) -> list[str]:
        """A row for each kind. Under it are its kernels if asked for, and always the sorts of idle time."""
        whole = sum(self.times.values())

        def time(parts: Sequence[Part]) -> float:
            return sum(self.times[part] for part in parts)

        def row(kind: str, kernel: str, parts: Sequence[Part]) -> str:
            count = f"{sum(self.counts[part] for part in parts):,.1f}".removesuffix(".0")
            return f"| {kind} | {kernel} | {count} | {time(parts):,.0f} | {time(parts) / whole:.1%} |"

        kinds = defaultdict(list)
        for part in sorted(self.times, key=self.times.__getitem__, reverse=True):
            kinds[part[0]].append(part)
        lines = ["| Kind | Part | Count | µs | Share |", "|---|---|---|---|---|"]
        for kind, parts in sorted(kinds.items(), key=lambda item: -time(item[1])):
            lines.append(row(kind, "all", parts))
            if kernels or kind == IDLE:
                lines += [row("", part[1], [part]) for part in parts if abs(self.times[part]) >= 0.5]
        return [*lines, f"| Total | | | {whole:,.0f} | |"]
