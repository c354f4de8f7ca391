"""The second launch of merge="launch": each program combines the slice that its namesake in the first described."""

from dataclasses import dataclass
from typing import Any, Self

import triton
import triton.language as tl

from mixed_mla.kernels.common.combine import Slice, combine, merge_descriptor
from mixed_mla.kernels.common.indexing import load_tensor_scales
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.tiling import Tiling, keep_one_group, plain_box, store_plain_rows
from mixed_mla.kernels.common.variant import Variant


@triton.jit
def combine_described(params: KernelParams, tiling: Tiling, V: tl.constexpr) -> None:
    at = merge_descriptor(params)
    piece = Slice(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))
    combine(params, piece, load_tensor_scales(params, V)[1], tiling, V)


@triton.jit
def combine_kernel(params: KernelParams, V: tl.constexpr) -> None:
    combine_described(params, Tiling(store_plain_rows, plain_box, keep_one_group), V)


@dataclass(frozen=True, kw_only=True)
class CombineVariant(Variant):
    @classmethod
    def after(cls, first: Variant) -> Self:
        """Main loops that differ only in their settings share one."""
        return cls(**first.inputs(), block_m=first.block_m)

    def kernel(self) -> Any:
        return combine_kernel
