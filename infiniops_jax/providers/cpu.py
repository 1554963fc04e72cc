"""Our CPU kernels, built once for each instruction set."""

import os
from pathlib import Path
from typing import Any

from infiniops_jax.providers.native import NativeProvider, import_extension, install_command, is_built


class CpuProvider(NativeProvider):
    """The `cpu` provider. It loads the module for this machine's best instruction set."""

    name = "cpu"
    platform = "cpu"

    def __init__(self) -> None:
        if not is_built("_cpu_baseline"):
            raise ImportError(
                f"{Path(__file__).parents[1]} is a source tree with no compiled kernels. "
                f"Build it with `{install_command()}` and import it from another folder, "
                "or with `pip install -e .` to import it from here."
            )
        on_machine = import_extension("_cpu_baseline").instruction_sets()
        self.instruction_sets = [name for name in on_machine if is_built(f"_cpu_{name}")]
        self.instruction_set = os.environ.get("INFINIOPS_CPU_ISA") or self.instruction_sets[-1]
        if self.instruction_set not in self.instruction_sets:
            raise ImportError(
                f"INFINIOPS_CPU_ISA must be one of {', '.join(self.instruction_sets)} on this machine, "
                f"got {self.instruction_set!r}."
            )
        self.register(import_extension(f"_cpu_{self.instruction_set}"), "cpu")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"instruction_set": self.instruction_set}
