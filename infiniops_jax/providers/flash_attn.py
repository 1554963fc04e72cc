"""The place of the provider that calls an installed FlashAttention-2."""

from infiniops_jax.providers.base import Provider


class FlashAttnProvider(Provider):
    name = "flash_attn"
    platform = "cuda"
    missing = "this version of infiniops_jax does not include it"
