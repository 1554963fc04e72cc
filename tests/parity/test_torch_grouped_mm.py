"""`grouped_mm`, against PyTorch's."""

import numpy as np
import torch

import infiniops_jax as ops
from support import assert_rounded


def test_it_reads_its_arguments_as_torch_does(run, rng):
    """Small integers make both results exact. torch leaves the rows past the last end undefined."""
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in [(40, 16), (4, 16, 24)])
    offs = np.int32([3, 3, 22, 37])
    expected = torch.nn.functional.grouped_mm(torch.tensor(a), torch.tensor(b), offs=torch.tensor(offs))
    out = run(ops.grouped_mm, a.astype("float16"), b.astype("float16"), offs=offs)
    assert_rounded(out[:37], expected[:37].double().numpy(), "float16")
