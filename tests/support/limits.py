"""Moves a shared attention test to the nearest call that a provider takes."""

from dataclasses import replace
from functools import cache, partial

from support.attention_cases import KvcacheCase
from support.kvcache import check_kvcache
from support.varlen import check_varlen

# flash-attn's softcap uses the instruction tanh.approx. This is its largest error on an H200.
TANH_APPROX_ERROR = 8e-6


class ProviderLimits:
    """The limits of a provider that has none."""

    check_kvcache, check_varlen = staticmethod(check_kvcache), staticmethod(check_varlen)

    def page(self, size):
        return size

    def head_size(self, size):
        return size

    def fit(self, case):
        return case

    def fit_gradients(self, case):
        return case


class FlashAttnLimits(ProviderLimits):
    """The limits that docs/flash-attn.md lists."""

    check_kvcache = staticmethod(
        partial(check_kvcache, tanh_error=TANH_APPROX_ERROR, drops_whole_append=True)
    )
    check_varlen = staticmethod(partial(check_varlen, tanh_error=TANH_APPROX_ERROR))

    def page(self, size):
        return size and (512 if size % 2 else 256)

    def head_size(self, size):
        built = _built_head_sizes()
        return next((larger for larger in built if larger >= size), built[-1])

    def fit(self, case):
        changes = {
            "dtype": "float16" if case.dtype == "float32" else case.dtype,
            "fp8": None,
            "head_size": self.head_size(case.head_size),
            "page_size": self.page(case.page_size),
        }
        if case.window_size[0] >= 0:  # It multiplies values that are just left of the window by 0.
            changes["junk"] = 40.0
        if not isinstance(case, KvcacheCase):
            return replace(case, **changes, lse=case.lse and not case.page_size)
        if case.lengths_as == "absent" and case.page_size:
            changes["lengths"] = tuple(n + -n % changes["page_size"] for n in case.lengths)
        pairs = min(case.rotary_pairs + -case.rotary_pairs % 8, changes["head_size"] // 16 * 8)
        return replace(case, **changes, rotary_pairs=pairs)

    def fit_gradients(self, case):
        junk = 40.0 if case.window_size[0] >= 0 else case.junk
        dtype = "float16" if case.dtype == "float32" else case.dtype
        return replace(case, dtype=dtype, head_size=self.head_size(case.head_size), junk=junk)


@cache
def _built_head_sizes():
    """A build of flash-attn may leave some out, so PyTorch tries the largest of each kernel."""
    import flash_attn
    import torch

    sizes = []
    for after, largest in ((0, 32), (32, 64), (64, 96), (96, 128), (128, 192), (192, 256)):
        try:
            flash_attn.flash_attn_with_kvcache(*torch.zeros(3, 1, 1, 1, largest).half().cuda())
        except RuntimeError:
            continue
        sizes += range(after + 8, largest + 1, 8)
    return sizes


def limits_of(implementation):
    return FlashAttnLimits() if implementation == "flash_attn" else ProviderLimits()
