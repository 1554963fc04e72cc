import jax

from infiniops_jax._primitive import Operand
from infiniops_jax.ops._gated_activation import apply_gated, gated_operator


def gelu_and_mul(input: Operand, *, implementation: str | None = None) -> jax.Array:
    """Gate the second half of each row by the first, as vLLM's `gelu_and_mul` does.

    Computes the exact GELU, `gate * (1 + erf(gate / sqrt(2))) / 2 * up`, in float32, and rounds once.

    Args:
        input: `[..., 2 * width]`: the gate, then `up`. In float32, float16 or bfloat16.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `[..., width]`, in the dtype of `input`.
    """
    return apply_gated(_OPERATOR, input, implementation)


_OPERATOR = gated_operator("gelu")
