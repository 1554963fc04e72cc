"""How one module's weight is quantised, and what a `quantization_config` says about all of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.ops._packing import GROUP_SIZES

Role = Literal["linear", "head", "embedding"]


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The format of one module's weight."""

    # GPTQ's first version stores each zero point less one. "gptq_borrowing" subtracted from whole words.
    layout: Literal["awq", "gptq", "gptq_borrowing", "gptq_v2", "packed", "fp8"]
    group_size: int | None = None  # The inputs that share a scale. `None` is all.
    block_rows: int | None = 1  # The outputs that do.
    is_symmetric: bool = True
    is_reordered: bool = False  # A tensor gives each input's group.
    activations: str | None = None

    @property
    def format(self) -> str:
        return "fp8" if self.layout == "fp8" else "int4"


# What a config allows for a module, the likeliest first. `None` is a plain weight. There are two where the
# libraries that read the format disagree, and then the checkpoint's tensors decide. There are none if
# the config does not mention the module, which is then plain.
Readings = tuple[Scheme | None, ...]


class QuantizationConfig(ABC):
    """A checked `quantization_config`. Making one refuses any scheme that is not supported."""

    has_kv_scales = False  # Whether it promises scales for an fp8 KV cache.

    @abstractmethod
    def readings(self, modules: Mapping[str, Role]) -> dict[str, Readings]:
        """For each of these modules, by its name."""


def read_group_size(raw: Settings, key: str, default: int | None = None) -> int | None:
    size = raw.value(key, default)
    if type(size) is not int or not (size == -1 or is_group_size(size)):
        raw.refuse(key, "a multiple of 32, or -1 for a whole row")
    return None if size == -1 else size


def read_block(raw: Settings, key: str) -> tuple[int, int]:
    block = raw.get(key)
    is_pair = isinstance(block, list) and len(block) == 2 and all(type(size) is int for size in block)
    if not (is_pair and 0 < raw[key][0] < 2**31 and is_group_size(raw[key][1])):
        raw.refuse(key, "two positive integers such as [128, 128], the second a multiple of 32")
    return raw[key][0], raw[key][1]


def is_group_size(size: int) -> bool:
    """A multiple of one of `QuantizedWeight`'s sizes has its scales repeated."""
    return 0 < size < 2**31 and math.gcd(size, max(GROUP_SIZES)) in GROUP_SIZES


def read_choice(raw: Settings, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
    value = (raw.text(key) or default or "").lower()
    if value not in choices:
        raw.refuse(key, " or ".join(map(repr, choices)))
    return value


def require_absent(raw: Settings, *keys: str) -> None:
    for key in keys:
        if raw.get(key):
            raw.refuse(key, "absent, because it is not supported")
