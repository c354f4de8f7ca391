"""The launch that follows aiter's, which answered for a uniform batch. It redoes any other with the portable loop."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import offsets_are_uniform
from mixed_mla.kernels.portable.loop import SCAN, portable_kernel
from mixed_mla.kernels.portable.variant import PortableVariant


@triton.jit
def guard_kernel(params: KernelParams, V: tl.constexpr) -> None:
    if not offsets_are_uniform(params, tl.arange(0, SCAN), V):
        portable_kernel(params, V)


@dataclass(frozen=True, kw_only=True)
class GuardVariant(PortableVariant):
    def kernel(self) -> Any:
        return guard_kernel
