"""vLLM with Marlin as its int4 kernel. On Hopper its default is Machete, which is slower on few rows."""

import os

os.environ["VLLM_DISABLED_KERNELS"] = "MacheteLinearKernel"

from engine_vllm import started, versions

__all__ = ["started", "versions"]
