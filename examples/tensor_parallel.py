"""One model sharded over several devices, in one process or in several.

    JAX_NUM_CPU_DEVICES=3 python examples/tensor_parallel.py --size 3

For several processes, run the same command in each, with its own --process-id:

    python examples/tensor_parallel.py --size 3 --coordinator 127.0.0.1:9876 --processes 3 --process-id 0
"""

import argparse

import jax

from infiniops_jax.llama import LLM

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--size", type=int, required=True, help="how many devices to shard the model over")
parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)
flags = parser.parse_args()

if flags.coordinator:  # Before anything else uses JAX.
    jax.distributed.initialize(
        flags.coordinator, flags.processes, flags.process_id, coordinator_bind_address=flags.coordinator
    )

# Every process makes the same calls, and gets the same results.
llm = LLM(flags.model, tensor_parallel_size=flags.size)
results = llm.generate(["The capital of France is", "Water boils at"], max_new_tokens=16, temperature=0)
if jax.process_index() == 0:
    for result in results:
        print(result.text)
