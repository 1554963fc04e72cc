"""`fuse`: finds runs of operators in a jaxpr, and lowers each run to one custom call.

function      traces the user's function, and evaluates the rewritten jaxpr
rewrite       rewrites a jaxpr and those that it calls
runs          sorts equations into runs, and the rest
primitive     what stands for a run in a jaxpr, and cuts it again at lowering
steps         a run's operators, with views for their operands, and which of them may fold
memory        gives each value its place
custom_call   what `csrc/ffi/run.h` reads
"""

from infiniops_jax.fusion.function import fuse

__all__ = ["fuse"]
