"""The launch that follows aiter's, which answered for a uniform batch.

If the batch is that, this combines aiter's partials. It redoes any other with the portable loop.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import offsets_are_uniform
from mixed_mla.kernels.common.softmax import INFINITY, LOG2_E, LOWEST
from mixed_mla.kernels.portable.loop import SCAN, portable_kernel
from mixed_mla.kernels.portable.variant import PortableVariant

_PARTIAL = tl.constexpr(16 * 512)  # floats


@triton.jit
def _reduce_slice(pointers: tl.tuple, start: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> None:
    """The pointers are to a sequence's first. Its output is cut into SIZE slices, so a thread holds 32 floats."""
    out, means, lses = pointers
    RUNS: tl.constexpr = 64 // SIZE  # of 128 columns
    # Values are loaded with two axes, since Triton's releases differ in how they lay out three.
    place, head = start + tl.arange(0, RUNS * 128)[None, :], (start + tl.arange(0, RUNS)[None, :, None] * 128) >> 9
    row_max, row_sum = tl.full([1, RUNS, 1], LOWEST, tl.float32), tl.zeros([1, RUNS, 1], tl.float32)
    acc = tl.zeros([1, RUNS, 128], tl.float32)
    for first in range(0, count, SIZE):
        partial = first + tl.arange(0, SIZE)[:, None]
        source = tl.minimum(partial, count - 1)  # one past the last repeats it, unweighted
        values = tl.load(means + (source * _PARTIAL + place)).reshape(SIZE, RUNS, 128)
        lse = tl.where(partial[:, None] < count, tl.load(lses + (source[:, None] * 16 + head)) * LOG2_E, -INFINITY)
        new_max = tl.maximum(row_max, tl.max(lse, 0, keep_dims=True))
        alpha, weights = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
        acc = acc * alpha + tl.sum(values * weights, 0, keep_dims=True)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(weights, 0, keep_dims=True)
    tl.store(out + place, (acc * (1.0 / row_sum)).reshape(place.shape))


@triton.jit
def guard_kernel(
    params: KernelParams, V: tl.constexpr, means: tl.tensor, lses: tl.tensor, spans: tl.tensor, bits: tl.tensor
) -> None:
    """`spans` has each sequence's first partial and their count. aiter itself writes out a sequence that has one.

    2 ** `bits` partials are taken at once, which is 4, 8 or 64, and any more in further rounds.
    """
    slices = params.batch << bits
    each = tl.cdiv(slices, tl.num_programs(1))
    begin = tl.program_id(1) * each
    span = spans + (tl.minimum(begin, slices - 1) >> bits) * 2
    first, count = tl.load(span), tl.load(span + 1)  # beside the offsets, since both come from cold memory
    if offsets_are_uniform(params, tl.arange(0, SCAN), V):
        for piece in tl.range(begin, tl.minimum(begin + each, slices), disable_licm=True):
            sequence, start = piece >> bits, (piece << 6 - bits & 63) * 128
            if (start == 0) & (piece > begin):
                first, count = tl.load(spans + 2 * sequence), tl.load(spans + 2 * sequence + 1)
            pointers = params.out + sequence * _PARTIAL, means + first * _PARTIAL, lses + first * 16
            if count > 1:
                if bits == 2:
                    _reduce_slice(pointers, start, count, 4)
                elif bits == 3:
                    _reduce_slice(pointers, start, count, 8)
                else:
                    _reduce_slice(pointers, start, count, 64)
    else:
        portable_kernel(params, V)


@dataclass(frozen=True, kw_only=True)
class GuardVariant(PortableVariant):
    more_arguments: ClassVar[dict[str, str]] = {"means": "*fp32", "lses": "*fp32", "spans": "*i32", "bits": "i32"}

    def kernel(self) -> Any:
        return guard_kernel
