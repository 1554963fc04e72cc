import jax

from infiniops_jax._primitive import Operand
from infiniops_jax.ops._gated_activation import apply_gated, gated_operator


def gelu_tanh_and_mul(input: Operand, *, implementation: str | None = None) -> jax.Array:
    """Gate the second half of each row by the first, as vLLM's `gelu_tanh_and_mul` does.

    Computes `gate * (1 + tanh(sqrt(2 / pi) * (gate + 0.044715 * gate**3))) / 2 * up` in float32, and
    rounds once. This is the activation that Hugging Face configs call `gelu_pytorch_tanh`.

    Args:
        input: `[..., 2 * width]`: the gate, then `up`. In float32, float16 or bfloat16.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `[..., width]`, in the dtype of `input`.
    """
    return apply_gated(_OPERATOR, input, implementation)


_OPERATOR = gated_operator("gelu_tanh")
