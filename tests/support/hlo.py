"""Reads a compiled program."""

import math
import re
from collections import Counter


def custom_calls(compiled):
    return Counter(re.findall(r'custom_call_target="(\w+)"', compiled.as_text()))


def makers_of(compiled, shapes):
    """The instructions that make a new array as large as one of these shapes."""
    sizes = {math.prod(shape) for shape in shapes}
    moves_nothing = {"parameter", "get-tuple-element", "bitcast"}
    return [
        match.group()
        for match in re.finditer(r"%\S+ = \w+\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
        if math.prod(map(int, match[1].split(","))) in sizes and match[2] not in moves_nothing
    ]
