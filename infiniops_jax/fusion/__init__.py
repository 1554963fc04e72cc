"""`fuse`: finds runs of operators in a jaxpr, and lowers each run to one custom call.

function      traces the user's function, and evaluates the rewritten jaxpr
trees         takes the arrays out of its arguments and results, and puts others in
mutation      finds what it changes in Python objects, which `objects` reads and writes
eager         outside `jit`, compiles each `structure` of jaxpr once
rewrite       rewrites a jaxpr and those that it calls
inlining      puts the bodies of some calls in their place
logprobs      gives `argmax` a neighbour's work, as `weight_offsets` does for the norms
runs          sorts equations into runs, and the rest
primitive     what stands for a run in a jaxpr
lowering      splits a run again, once the provider is known
elementwise   turns a run's elementwise equations into programs for one private operator
steps         lists a run's operators as a `plan`, with views for their operands
folds         which steps may share a kernel
memory        gives each value its place
custom_call   what `csrc/ffi/run.h` reads
"""

from infiniops_jax.fusion.function import fuse

__all__ = ["fuse"]
