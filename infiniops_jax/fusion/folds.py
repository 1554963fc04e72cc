"""The table of folds, and the ordering of a run's steps that puts each fold's steps side by side.

A provider may still run such steps apart. `csrc/folds/` checks the operands, by the roles given here.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from infiniops_jax.fusion.plan import RunStep, Value

# The operators that can take each role.
ROLES = {
    "branch_norm": ("rms_norm",),
    "add_norm": ("fused_add_rms_norm",),
    "norm": ("rms_norm",),
    "gemm": ("gemm", "quantized_gemm"),
    "gate": ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"),
    "q_norm": ("rms_norm",),
    "k_norm": ("rms_norm",),
    "rotary": ("rotary_embedding",),
    "attention": ("flash_attn_with_kvcache",),
    "cache_write": ("reshape_and_cache_flash",),
    "router": ("topk_softmax",),
    "experts": ("fused_experts",),
}


class Link(NamedTuple):
    """Two steps that can share a kernel. A fold is all the steps that links connect."""

    producer: str
    consumer: str
    passes: Mapping[int, str]  # For some of the producer's results, the consumer's operand that reads it.
    is_stored: bool = False  # Whether the kernel still writes those results, so that others may read them.


LINKS = (
    Link("branch_norm", "add_norm", {0: "input"}),
    Link("branch_norm", "add_norm", {0: "residual"}),
    Link("add_norm", "gemm", {0: "a"}, is_stored=True),
    Link("norm", "gemm", {0: "a"}, is_stored=True),
    Link("gemm", "gate", {0: "input"}),
    Link("q_norm", "rotary", {0: "query"}),
    Link("k_norm", "rotary", {0: "key"}),
    Link("rotary", "attention", {0: "q", 1: "k"}),
    Link("rotary", "cache_write", {1: "key"}),
    Link("router", "experts", {1: "topk_ids"}, is_stored=True),
)

# A step looks no further back than this for its producer, so that the time to plan a run stays linear.
_MOST_KERNELS_BETWEEN = 64

Kernel = list[RunStep]


def order_for_folds(steps: Sequence[RunStep]) -> list[RunStep]:
    """The same steps, with each fold's in a row and marked."""
    makers = {value: step for step in steps for value in step.results}
    kernels: list[Kernel] = []
    for step in steps:
        kernels.append([step])
        for link in LINKS:
            producer = _producer(link, step, makers)
            if producer and not producer.folds and _join(kernels, producer, step, link.producer):
                producer.folds, producer.role, step.role = True, link.producer, link.consumer

    ordered = [step for kernel in kernels for step in kernel]
    positions = {step: index for index, step in enumerate(ordered)}
    for value in _read(ordered):
        value.readers.sort(key=positions.__getitem__)
    return ordered


def _producer(link: Link, step: RunStep, makers: Mapping[Value, RunStep]) -> RunStep | None:
    if step.operator not in ROLES[link.consumer] or not step.arguments.keys() >= set(link.passes.values()):
        return None
    passed = {index: step.arguments[name].value for index, name in link.passes.items()}
    producer = makers.get(passed[min(passed)])
    if not producer or producer.operator not in ROLES[link.producer]:
        return None
    if any(producer.results[index : index + 1] != [value] for index, value in passed.items()):
        return None
    is_private = all(value.is_only_for(step) for value in passed.values())
    return producer if link.is_stored or is_private else None


def _join(kernels: list[Kernel], producer: RunStep, consumer: RunStep, role: str) -> bool:
    """Makes their kernels one, if each kernel between them can go before it or after it."""
    recent = range(max(len(kernels) - _MOST_KERNELS_BETWEEN - 2, 0), len(kernels))
    places = {step: index for index in recent for step in kernels[index]}
    if producer not in places or consumer not in places:
        return False
    first, last = places[producer], places[consumer]
    if first == last or any(step.role == role for step in kernels[last]):
        return False
    before: list[Kernel] = []
    after: list[Kernel] = []
    for kernel in kernels[first + 1 : last]:
        (after if any(_must_follow(kernel, each) for each in (kernels[first], *after)) else before).append(
            kernel
        )
    if any(_must_follow(kernels[last], each) for each in after):
        return False
    kernels[first : last + 1] = [*before, kernels[first] + kernels[last], *after]
    return True


def _must_follow(later: Kernel, earlier: Kernel) -> bool:
    """Whether it reads a result of the earlier one, or overwrites an operand, which would need a copy."""
    made = {value for step in earlier for value in step.results}
    overwritten = {old.value for step in later for old in step.replaces.values()}
    return not made.isdisjoint(_read(later)) or not overwritten.isdisjoint(_read(earlier))


def _read(steps: Sequence[RunStep]) -> set[Value]:
    return {operand.value for step in steps for operand in step.arguments.values()}
