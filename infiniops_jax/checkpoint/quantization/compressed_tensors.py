"""The `quantization_config` of compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterable, Mapping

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

_FORMATS = {"int4": ("pack-quantized",), "fp8": ("float-quantized", "naive-quantized")}
_CLASSES = {"linear": "Linear", "head": "Linear", "embedding": "Embedding"}


class CompressedTensors(QuantizationConfig):
    """Each group has a scheme and its `targets`. A module in `ignore` is plain whatever they say."""

    def __init__(self, raw: Settings) -> None:
        require_absent(raw, "transform_config", "moe_sparsity_config")
        if raw.section("sparsity_config").value("format", "dense") != "dense":
            raw.refuse("sparsity_config", "absent or 'dense', because sparse weights are not supported")
        self._ignore = raw.texts("ignore")
        self._targets: dict[str, Scheme] = {}
        for name in (groups := raw.section("config_groups")):
            group = groups.section(name)
            try:
                self._targets |= dict.fromkeys(group.texts("targets"), _read_group(group, raw))
            except ValueError as error:
                raise ValueError(f"in the group {name!r:.200}, {error}") from None
        if cache := raw.section("kv_cache_scheme"):
            if not _is_fp8(cache) or cache.get("strategy") not in (None, "tensor", "attn_head"):
                raw.refuse("kv_cache_scheme", "symmetric 8-bit floats, by 'tensor' or 'attn_head'")
            self.has_kv_scales = not cache.get("dynamic")

    def readings(self, modules: Mapping[str, Role]) -> dict[str, Readings]:
        ignored, targeted = (
            _matches("ignore", self._ignore, modules),
            _matches("targets", self._targets, modules),
        )

        def of(name: str, role: Role) -> Readings:
            if name in ignored:
                return (None,)
            if name not in targeted:
                return ()
            scheme = self._targets[targeted[name]]
            return (scheme, None) if role == "head" else (scheme,)  # vLLM's head is no `Linear`.

        return {name: of(name, role) for name, role in modules.items()}


def _matches(key: str, entries: Iterable[str], modules: Mapping[str, Role]) -> dict[str, str]:
    """Each module's entry, if it has one: its name, else the first pattern when sorted, else its class."""
    given = set(entries)
    patterns = sorted(entry for entry in given if entry.startswith("re:"))
    found = first_matches(key, [entry.removeprefix("re:") for entry in patterns], list(modules))
    by_class = {name: _CLASSES[role] for name, role in modules.items() if _CLASSES[role] in given}
    by_pattern = {name: patterns[index] for name, index in found.items()}
    return by_class | by_pattern | {name: name for name in modules if name in given}


def _read_group(group: Settings, whole: Settings) -> Scheme:
    require_absent(group, "output_activations")
    weights, inputs = group.section("weights"), group.section("input_activations")
    is_int4 = (weights.value("type", "int"), weights.get("num_bits")) == ("int", 4)
    if not (is_int4 or _is_fp8(weights)):
        got = _described(weights)
        raise ValueError(f"`weights` must be 4-bit integers or symmetric 8-bit floats, got {got}")
    if inputs and (is_int4 or not _is_fp8(inputs)):
        need = "absent for 4-bit weights" if is_int4 else "absent or symmetric 8-bit floats"
        raise ValueError(f"`input_activations` must be {need}, got {_described(inputs)}")
    require_absent(weights, "dynamic")
    read_choice(group if group.get("format") else whole, "format", _FORMATS["int4" if is_int4 else "fp8"])

    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = ("group", "channel") if is_int4 else ("tensor", "channel", "group", "block")
    strategy = read_choice(weights, "strategy", strategies, implied)
    rows, size = None if strategy == "tensor" else 1, None
    if strategy == "group":
        size = read_group_size(weights, "group_size")
    elif strategy == "block":
        rows, size = read_block(weights, "block_structure")
    return Scheme(
        layout="packed" if is_int4 else "fp8",
        group_size=size,
        block_rows=rows,
        is_symmetric=weights.get("symmetric") is None or weights.flag("symmetric"),
        is_reordered=weights.get("actorder") in (True, "group", "dynamic"),
        activations="fp8" if inputs else None,
    )


def _is_fp8(arguments: Settings) -> bool:
    is_symmetric = arguments.value("symmetric", True) is True
    return arguments.get("type") == "float" and arguments.value("num_bits", 8) == 8 and is_symmetric


def _described(arguments: Settings) -> str:
    if not arguments:
        return "none"
    kind = f"{arguments.value('type', 'int')!s:.20}{arguments.value('num_bits', 8)!s:.20}"
    return kind if arguments.value("symmetric", True) else f"asymmetric {kind}"
