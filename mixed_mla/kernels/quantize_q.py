"""Q in FP8 with one scale, as aiter's FP8 kernels take it: one launch for a small Q, and two for a large one."""

import torch
import triton
import triton.language as tl

from mixed_mla.kernels.portable.dequantize import round_for_fp8

_Q_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_Q_BLOCK = 8192  # elements a step
_Q_ONE_LAUNCH = 8 * _Q_BLOCK  # up to this size (a batch of 7), each program finds the peak of all Q by itself


@triton.jit
def _finite_magnitudes(x_ptr: tl.tensor, offs: tl.tensor, count: tl.tensor) -> tl.tensor:
    """NaN and infinity count as zero, so that they spoil their own row and not the scale of all."""
    magnitudes = tl.abs(tl.load(x_ptr + offs, mask=offs < count, other=0.0).to(tl.float32))
    return tl.where(magnitudes < float("inf"), magnitudes, 0.0)


@triton.jit
def q_peaks_kernel(q_ptr: tl.tensor, peaks_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(peaks_ptr + tl.program_id(0), tl.max(_finite_magnitudes(q_ptr, offs, count)).to(tl.bfloat16))


@triton.jit
def q_to_fp8_kernel(
    q_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    count: tl.tensor,
    peak_count: tl.tensor,
    largest: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`peaks_ptr` holds the peak of each block, or is Q itself."""
    peaks = tl.full((BLOCK,), 1e-30, tl.float32)  # the floor gives an all-zero Q a scale above zero
    for start in range(0, peak_count, BLOCK):
        peaks = tl.maximum(peaks, _finite_magnitudes(peaks_ptr, start + tl.arange(0, BLOCK), peak_count))
    scale = tl.max(peaks) / largest
    if tl.program_id(0) == 0:
        tl.store(scale_ptr, scale)
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(q_ptr + offs, mask=offs < count, other=0.0).to(tl.float32)
    scaled = tl.where(tl.abs(q) < float("inf"), q * (1.0 / scale), float("nan"))  # the cast would saturate infinity
    if _Q_INTERPRETED:
        scaled = round_for_fp8(scaled)
    tl.store(values_ptr + offs, scaled.to(values_ptr.dtype.element_ty), mask=offs < count)


def quantize_queries(q: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The FP8 values and the scale of a contiguous bf16 tensor."""
    count, peaks = q.numel(), q
    blocks = -(-count // _Q_BLOCK)
    if count > _Q_ONE_LAUNCH:
        peaks = q.new_empty(-(-blocks // 16) * 16)  # a multiple of 16, as Q is, so that one variant reads both
        q_peaks_kernel[(len(peaks),)](q, peaks, count, _Q_BLOCK)
    values, scale = q.new_empty(q.shape, dtype=dtype), q.new_empty(1, dtype=torch.float32)
    q_to_fp8_kernel[(blocks,)](q, peaks, values, scale, count, peaks.numel(), torch.finfo(dtype).max, _Q_BLOCK)
    return values, scale
