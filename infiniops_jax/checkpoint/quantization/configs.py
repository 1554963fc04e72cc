"""Reads a `quantization_config`: AWQ's, GPTQ's and FP8's here, and compressed-tensors' in its own file."""

import re
from collections.abc import Callable, Mapping

from infiniops_jax.checkpoint.quantization.compressed_tensors import CompressedTensors
from infiniops_jax.checkpoint.quantization.patterns import first_matches
from infiniops_jax.checkpoint.quantization.scheme import (
    QuantizationConfig,
    Readings,
    Role,
    Scheme,
    read_block,
    read_choice,
    read_group_size,
    require_absent,
)
from infiniops_jax.checkpoint.settings import Settings

# Up to this version, GPTQModel subtracted 0x11111111 from each word of zero points.
_LAST_BORROWING_GPTQMODEL = (7, 7, 0)


class _WithExclusions(QuantizationConfig):
    """One scheme for the layers' projections, but for those that a list names."""

    def __init__(self, scheme: Scheme, raw: Settings, *keys: str) -> None:
        self._scheme, self._lists = scheme, {key: raw.texts(key) for key in keys}

    def readings(self, modules: Mapping[str, Role]) -> dict[str, Readings]:
        # To vLLM an entry is any part of a name. To transformers it is a pattern for its start, or its end.
        listed: set[str] = set()
        for key, entries in self._lists.items():
            patterns = [f".*{re.escape(entry)}" for entry in entries]
            patterns += [entry for entry in entries if not re.fullmatch(r"[\w.]*|\*.*", entry)]
            listed.update(first_matches(key, patterns, list(modules)))
        exact = {entry for entries in self._lists.values() for entry in entries}

        def of(name: str, role: Role) -> Readings:
            if role == "embedding" or name in exact:
                return (None,)
            return (None, self._scheme) if role == "head" or name in listed else (self._scheme,)

        return {name: of(name, role) for name, role in modules.items()}


def _read_awq(raw: Settings) -> QuantizationConfig:
    for key in ("version", "format", "checkpoint_format"):
        read_choice(raw, key, ("gemm",), "gemm")
    if (raw.text("backend") or "").lower() == "llm-awq":
        raw.refuse("backend", "'autoawq', because llm-awq packs its weights in another way")
    if raw.get("dynamic"):  # GPTQModel writes AWQ's tensors with its own keys.
        return _Gptq(raw, is_awq=True)
    return _WithExclusions(_awq_scheme(raw), raw, "modules_to_not_convert")


def _awq_scheme(raw: Settings) -> Scheme:
    _require_4_bits(raw, "w_bit" if "w_bit" in raw else "bits")
    _require_plain_linears(raw)
    size = read_group_size(raw, "q_group_size" if "q_group_size" in raw else "group_size", 128)
    has_zeros = raw.get("zero_point") is None or raw.flag("zero_point")
    return Scheme(layout="awq", group_size=size, is_symmetric=not has_zeros)


def _read_fp8(raw: Settings) -> QuantizationConfig:
    read_choice(raw, "activation_scheme", ("dynamic", "static"), "dynamic")
    read_choice(raw, "fmt", ("e4m3",), "e4m3")
    read_choice(raw, "scale_fmt", ("float",), "float")
    # GPTQModel's FP8 has the last two keys, and divides by its scales.
    require_absent(raw, "modules_to_convert", "weight_scale_semantics", "weight_scale_method")
    rows, size = read_block(raw, "weight_block_size") if raw.get("weight_block_size") else (None, None)
    scheme = Scheme(layout="fp8", group_size=size, block_rows=rows, activations="fp8")
    return _WithExclusions(scheme, raw, "ignored_layers", "modules_to_not_convert")


class _Gptq(QuantizationConfig):
    """The first pattern of `dynamic` that matches a module changes its settings, or leaves it plain."""

    def __init__(self, raw: Settings, is_awq: bool = False) -> None:
        read = _awq_scheme if is_awq else _gptq_scheme
        self._scheme, self._has_head = read(raw), raw.flag("lm_head")
        self._patterns: list[str] = []
        self._overrides: list[Scheme | None] = []
        for pattern in (dynamic := raw.section("dynamic")):
            is_excluded = pattern.startswith("-:")
            self._patterns.append(pattern.removeprefix("-:" if is_excluded else "+:"))
            try:
                scheme = None if is_excluded else read(Settings(raw | dynamic.section(pattern)))
            except ValueError as error:
                raise ValueError(f"for {pattern!r:.200} in `dynamic`, {error}") from None
            self._overrides.append(scheme)
        # These name modules within a block, or parts of names, so they cannot say which layers they mean.
        self._has_list = any(map(raw.get, ("modules_in_block_to_quantize", "modules_to_not_convert")))

    def readings(self, modules: Mapping[str, Role]) -> dict[str, Readings]:
        matches = first_matches("dynamic", self._patterns, list(modules))

        def of(name: str, role: Role) -> Readings:
            scheme = self._overrides[matches[name]] if name in matches else self._scheme
            if role == "linear":
                return (scheme, None) if self._has_list else (scheme,)
            return (scheme if role == "head" and self._has_head else None,)

        return {name: of(name, role) for name, role in modules.items()}


def _gptq_scheme(raw: Settings) -> Scheme:
    _require_4_bits(raw, "bits")
    _require_plain_linears(raw)
    require_absent(raw, "is_marlin_format")
    keys = [key for key in ("checkpoint_format", "format") if raw.get(key) is not None]
    versions = {read_choice(raw, key, ("gptq", "gptq_v2")) for key in keys}
    if len(versions) > 1:
        raw.refuse("format", f"the same as `checkpoint_format`, {raw['checkpoint_format']!r}")
    return Scheme(
        layout="gptq_v2" if "gptq_v2" in versions else "gptq_borrowing" if _borrows(raw) else "gptq",
        group_size=read_group_size(raw, "group_size", -1),
        is_symmetric=raw.get("sym") is None or raw.flag("sym"),
        is_reordered=raw.flag("desc_act"),
    )


def _borrows(raw: Settings) -> bool:
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(raw.section("meta").get("quantizer")))
    return bool(found and tuple(map(int, found.groups())) <= _LAST_BORROWING_GPTQMODEL)


def _require_4_bits(raw: Settings, key: str) -> None:
    if raw.get(key) != 4:
        raw.refuse(key, "4, the only width of integers that is supported")


def _require_plain_linears(raw: Settings) -> None:
    """GPTQModel's options that change what a layer computes, or how its words are packed."""
    read_choice(raw, "pack_dtype", ("int32",), "int32")
    for settings in (raw, raw.section("meta")):
        require_absent(settings, "rotation", "adapter")


_METHODS: dict[str, Callable[[Settings], QuantizationConfig]] = {
    "awq": _read_awq,
    "compressed-tensors": CompressedTensors,
    "fp8": _read_fp8,
    "gptq": _Gptq,
}


def read_quantization(raw: Settings) -> QuantizationConfig:
    """A `ValueError` names the setting that is not supported."""
    read = _METHODS[read_choice(raw, "quant_method", tuple(_METHODS))]
    require_absent(raw, "rotation_config", "hadamard_config", "spinquant_config")  # auto-round's rotations.
    return read(raw)
