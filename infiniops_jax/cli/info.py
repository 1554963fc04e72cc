"""Show the devices, the providers and the operators that were built, and why any provider is missing."""

import argparse
import importlib.metadata
import json
from typing import Any

import jax

from infiniops_jax import providers
from infiniops_jax.cli.self_check import check_devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--check", action="store_true", help="compare each device's kernels with the xla provider"
    )


def run(flags: argparse.Namespace) -> int:
    devices = list(dict.fromkeys([*jax.local_devices(), *_cpu_devices()]))
    facts: dict[str, Any] = {
        "version": importlib.metadata.version("infiniops-jax"),
        "jax": jax.__version__,
        "devices": [{"name": str(device), "kind": device.device_kind} for device in devices],
        "providers": {name: provider.describe() for name, provider in providers.PROVIDERS.items()},
        "operators": {"built": list(providers.CPU.module.handlers), "pruned": providers.CPU.module.pruned},
    }
    if flags.check:
        facts["problems"] = check_devices(devices)
    print(json.dumps(facts) if flags.json else _as_text(facts))
    return 1 if facts.get("problems") else 0


def _cpu_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return []


def _as_text(facts: dict[str, Any]) -> str:
    lines = [f"infiniops-jax {facts['version']} on jax {facts['jax']}", "Devices:"]
    lines += [f"  {device['name']:12}{device['kind']}" for device in facts["devices"]]
    lines.append("Providers:")
    for name, provider in facts["providers"].items():
        architectures = ", ".join(provider.get("architectures", ()))
        built_for = provider.get("instruction_set") or provider.get("library") or architectures
        state = "available" if provider["available"] else f"missing: {provider['reason']}"
        lines.append(f"  {name:12}{state}{f' ({built_for})' if built_for else ''}")
        lines += [f"  {'':12}without {op}: {why}" for op, why in provider.get("unresolved", {}).items()]
    lines.append("Operators:")
    lines += [f"  {state:12}{', '.join(names)}" for state, names in facts["operators"].items() if names]
    if "problems" in facts:
        lines.append("Check:")
        lines += [f"  {line}" for line in facts["problems"] or ["every kernel agrees with the xla provider"]]
    return "\n".join(lines)
