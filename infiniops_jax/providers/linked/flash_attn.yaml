# FlashAttention-2, as 2.7.4 to 2.8.3 export it. csrc/providers/flash_attn declares the same functions.
distribution: flash-attn
library: flash_attn_2_cuda*.so

# Whose C++ types the functions take. Only its CUDA builds have this library.
runtime:
  distribution: torch
  library: torch/lib/libc10_cuda.so

operators:
  flash_attn_varlen_func: >-
    flash::mha_varlen_fwd(at::Tensor&, at::Tensor const&, at::Tensor const&,
    std::optional<at::Tensor>&, at::Tensor const&, at::Tensor const&, std::optional<at::Tensor>&,
    std::optional<at::Tensor const>&, std::optional<at::Tensor>&, std::optional<at::Tensor>&,
    int, int, float, float, bool, bool, int, int, float, bool, std::optional<at::Generator>)
  flash_attn_with_kvcache: >-
    flash::mha_fwd_kvcache(at::Tensor&, at::Tensor const&, at::Tensor const&,
    std::optional<at::Tensor const>&, std::optional<at::Tensor const>&,
    std::optional<at::Tensor const>&, std::optional<at::Tensor const>&,
    std::optional<at::Tensor const>&, std::optional<at::Tensor const>&,
    std::optional<at::Tensor const>&, std::optional<at::Tensor>&, std::optional<at::Tensor>&,
    std::optional<at::Tensor>&, float, bool, int, int, float, bool, int)
