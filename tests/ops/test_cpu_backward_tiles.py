"""The CPU's backward pass of attention, which has tiles of 192 rows and blocks of 64 keys.

Run as a script, this prints the digests of some gradients, and how many helper threads each asked for.
"""

import hashlib
import json
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

from infiniops_jax import flash_attn_varlen_func, providers
from support import FLOATS
from support.attention_gradients import GradientCase, gradients_of

pytestmark = pytest.mark.providers("cpu")

gradients = partial(gradients_of, flash_attn_varlen_func)
one_kv_head = partial(GradientCase, dtype="float32", heads=1, kv_heads=1, head_size=24, lse=True)


@pytest.mark.smoke
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (0, 0), (1, 0), (7, 8), (63, 1), (64, 0), (200, 65)])
def test_masks_at_the_edges_of_bands_tiles_and_blocks(run, window):
    """Narrow windows have tiles that share no block with the next one, and wide ones many."""
    queries = (15, 17, 49, 191, 192, 193, 384, 385, 600)
    keys = (63, 9, 65, 191, 192, 128, 449, 385, 601)
    case = one_kv_head(queries, keys, window_size=window)
    case.check(run(gradients, **case.arguments()))


@pytest.mark.parametrize(("heads", "queries"), [(7, 83), (200, 3)])
def test_a_token_whose_heads_lie_in_two_tiles(run, heads, queries):
    case = one_kv_head((queries,), (130,), heads=heads, window_size=(64, 0), alibi="heads", softcap=4.0)
    case.check(run(gradients, **case.arguments()))


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("head_size", [1, 23, 255])
def test_odd_head_sizes(run, dtype, head_size):
    case = one_kv_head((1, 131), (70, 140), dtype=dtype, heads=2, head_size=head_size, causal=True)
    case.check(run(gradients, **case.arguments()))


def report_on(threads):
    # XLA sizes its pool by PJRT_NPROC, but has a thread for each device that the flags ask for.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    environment |= {"PJRT_NPROC": str(threads), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment, timeout=300))


def test_threads_share_one_head_and_give_the_same_bits(implementation):
    one, seven = report_on(1), report_on(7)
    assert one["digests"] == seven["digests"]
    assert (max(one["helpers"]), min(seven["helpers"])) == (0, 6)


if __name__ == "__main__":
    report = {"digests": [], "helpers": []}
    for case in (
        one_kv_head((1500,), (1500,), heads=4, causal=True),
        one_kv_head((3000,), (3000,), window_size=(300, 100)),
        one_kv_head((5000,), (100,)),
        one_kv_head((400, 30, 700) * 3, (500, 30, 700) * 3, heads=4, kv_heads=2, causal=True),
    ):
        arguments = case.arguments()
        *operands, dout, _ = (arguments.pop(name) for name in ("q", "k", "v", "dout", "dlse"))
        forward = partial(flash_attn_varlen_func, **arguments, implementation="cpu")
        _, backward = jax.block_until_ready(jax.vjp(forward, *operands))
        before = providers.CPU.module.helpers_scheduled()
        report["digests"].append(hashlib.sha256(np.concatenate(backward(dout), None)).hexdigest())
        report["helpers"].append(providers.CPU.module.helpers_scheduled() - before)
    print(json.dumps(report))
