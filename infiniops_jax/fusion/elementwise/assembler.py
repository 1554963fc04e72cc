"""Writes operations as a program for the accumulator machine of `csrc/common/elementwise_program.h`."""

import itertools
import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Var

from infiniops_jax.fusion.elementwise.operations import Operation, Term, dtype_of

_MAX_INPUTS, _MAX_OUTPUTS, _MAX_TEMPORARIES, _MAX_INSTRUCTIONS = 6, 4, 4, 48

# What each binary operation is called with its operands exchanged.
_EXCHANGED = {
    **{name: name for name in ("add", "mul", "max", "min", "eq", "ne")},
    **{"sub": "sub_from", "div": "div_into", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"},
}


class Program(NamedTuple):
    """A program's text, with the arrays that it reads and those that it writes, each in its order."""

    text: str
    inputs: list[Var]
    outputs: list[Var]


def assemble(operations: Sequence[Operation], outputs: Sequence[Var]) -> Program | None:
    """`None` if it would pass one of the machine's limits."""
    operations, same_as = _without_moves(operations)
    unread = Counter(term for operation in operations for term in operation.operands)
    lines: list[str] = []
    inputs: dict[Var, int] = {}
    temporaries: dict[Term, int] = {}
    stored: list[Var] = []

    def read(term: Term) -> str:
        if isinstance(term, float):
            return f"#{struct.pack('>f', term).hex()}"
        if term not in temporaries:
            return f"i{inputs.setdefault(term, len(inputs))}"
        unread[term] -= 1
        return f"t{temporaries[term] if unread[term] else temporaries.pop(term)}"

    def store(output: Var) -> None:
        lines.append("store")
        stored.append(output)

    previous = None
    for operation, following in itertools.zip_longest(operations, operations[1:]):
        name, first, others = _with_accumulator(operation, previous)
        if first is not previous:
            lines.append(f"load {read(first)}")
        if name == "select":
            lines += [f"test {read(others[0])}", f"select {read(others[1])}"]
        else:
            lines.append(" ".join([name, *map(read, others)]))
        previous = operation.result
        for output in outputs:
            if same_as[output] is previous:
                store(output)
        unread[previous] -= bool(following and _with_accumulator(following, previous)[1] is previous)
        if unread[previous]:
            free = [slot for slot in range(_MAX_TEMPORARIES) if slot not in temporaries.values()]
            if not free:
                return None
            temporaries[previous] = free[0]
            lines.append(f"keep t{free[0]}")
    for output in [output for output in outputs if output not in stored]:  # An input or a constant.
        lines.append(f"load {read(same_as[output])}")
        store(output)
    fits = len(inputs) <= _MAX_INPUTS and len(stored) <= _MAX_OUTPUTS and len(lines) <= _MAX_INSTRUCTIONS
    return Program(";".join(lines), list(inputs), stored) if fits else None


def _without_moves(operations: Sequence[Operation]) -> tuple[list[Operation], dict[Term, Term]]:
    """The operations that change a value, and the term that stands for each other one's result."""
    kept: dict[Term, Operation] = {}
    same_as: dict[Term, Term] = {}

    def is_rounded(term: Term, rounding: str) -> bool:
        if term in kept:
            return kept[term].name == rounding
        return isinstance(term, Var) and f"round_{dtype_of(term).name}" == rounding

    for result, name, given in operations:
        operands = tuple(same_as.get(term, term) for term in given)
        if name == "move" or (name.startswith("round_") and is_rounded(operands[0], name)):
            same_as[result] = operands[0]
        else:
            kept[result] = Operation(result, name, operands)
    return list(kept.values()), same_as


def _with_accumulator(operation: Operation, held: Var | None) -> tuple[str, Term, Sequence[Term]]:
    """Its instruction, the operand for the accumulator, and the others. It prefers the one `held` there."""
    _, name, operands = operation
    if name == "select":
        condition, if_false, if_true = operands
        return name, if_false, (condition, if_true)
    if len(operands) == 2 and operands[1] is held:
        return _EXCHANGED[name], operands[1], operands[:1]
    return name, operands[0], operands[1:]
