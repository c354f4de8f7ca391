"""The three cache formats: recognising, making and reading them.

A cache has any leading axes, usually (total_kv, 1) or (pages, page_size, 1). Counted in order, they number its slots.

    bf16     576 bfloat16 or float16 values a slot, and no scale
    fp8      576 E4M3 values a slot, and one float32 scale for the whole cache
    mxfp4    288 bytes a slot, of two E2M1 values each with the even column in the low four bits, and a row of
             E8M0 scales a slot, whose first 18 bytes each scale 32 columns
"""

import functools
import math
from collections.abc import Iterator

import torch

from mixed_mla.device import describe_device
from mixed_mla.problem import KEY_WIDTH

_MX_BLOCK = 32  # columns that share a scale
MX_SCALES = KEY_WIDTH // _MX_BLOCK
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FORMAT_OF_DTYPE = {
    torch.bfloat16: "bf16",
    torch.float16: "bf16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e4m3fnuz: "fp8",
    torch.float4_e2m1fn_x2: "mxfp4",
    torch.uint8: "mxfp4",
}
# Slots converted at a time: 72 MiB of float32 on a GPU, where launches cost; on a CPU, little enough to stay in cache.
_GPU_CHUNK_SLOTS = 32768
_CPU_CHUNK_SLOTS = 1024


def bad_argument(name: str, wanted: str, got: object) -> Exception:
    """The error for an argument that should have been the tensor that `wanted` describes."""
    if not isinstance(got, torch.Tensor):
        return TypeError(f"{name} must be {wanted}, got {'None' if got is None else type(got).__name__}")
    layout = "" if got.is_contiguous() else f" with strides {got.stride()}"
    return ValueError(f"{name} must be {wanted}, got {got.dtype} {tuple(got.shape)}{layout} on {got.device}")


def checked_format(kv: torch.Tensor, kv_scale: torch.Tensor | None, name: str = "kv") -> str:
    """The format of a cache, whose width and scale must suit its dtype."""
    kv_format = _FORMAT_OF_DTYPE.get(kv.dtype) if isinstance(kv, torch.Tensor) else None
    if kv_format is None:
        raise bad_argument(name, f"a tensor of {', '.join(map(str, _FORMAT_OF_DTYPE))}", kv)
    width = KEY_WIDTH // 2 if kv_format == "mxfp4" else KEY_WIDTH
    if len(size := kv.shape) < 2 or size[-1] != width:
        raise bad_argument(name, f"(..., {width}) in the {kv_format} format", kv)
    if kv_format == "bf16":
        if kv_scale is not None:
            raise bad_argument("kv_scale", "None for a 16-bit cache", kv_scale)
    elif kv_format == "fp8":
        if not (
            isinstance(kv_scale, torch.Tensor)
            and kv_scale.dtype is torch.float32
            and kv_scale.numel() == 1
            and kv_scale.device == kv.device
        ):
            raise bad_argument("kv_scale", f"a tensor of one float32 on {kv.device} for an FP8 cache", kv_scale)
    elif not (
        isinstance(kv_scale, torch.Tensor)
        and kv_scale.dtype in (torch.float8_e8m0fnu, torch.uint8)
        and len(size := kv_scale.shape) == 2
        and size[0] * width >= kv.numel()
        and size[1] >= MX_SCALES
        and kv_scale.stride(1) == 1
        and kv_scale.device == kv.device
    ):
        wanted = f"float8_e8m0fnu or uint8, at least ({kv.numel() // width}, {MX_SCALES}) with dense rows"
        raise bad_argument("kv_scale", f"{wanted}, on {kv.device} for an MXFP4 cache", kv_scale)
    return kv_format


def native_fp8_dtype(arch: str) -> torch.dtype:
    return torch.float8_e4m3fnuz if arch == "gfx942" else torch.float8_e4m3fn


@torch.no_grad()
def quantize_fp8(x: torch.Tensor, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise (..., 576) floats to FP8 values of the same shape and a float32 scale of shape (1,).

    The largest magnitude becomes the largest FP8 value. `dtype` defaults to float8_e4m3fnuz on an MI300 and to
    float8_e4m3fn elsewhere. A NaN or infinity in `x` spoils the scale, and so the whole cache.
    """
    _check_unquantised(x)
    dtype = dtype or native_fp8_dtype(describe_device(x.device).arch)
    if dtype not in _FP8_DTYPES:
        raise ValueError(f"dtype must be one of {_FP8_DTYPES}, got {dtype}")
    # The competition divides in bf16, which decides the last bit. float16 lacks the range for small scales.
    working = torch.float32 if x.dtype is torch.float16 else x.dtype
    peak = torch.full((), 1e-12, dtype=working, device=x.device)
    for (chunk,) in _slot_chunks(x):
        peak = torch.maximum(peak, chunk.abs().amax())
    largest = torch.finfo(dtype).max
    scale = peak / largest
    values = torch.empty(x.shape, dtype=dtype, device=x.device)
    for chunk, target in _slot_chunks(x, values):
        target.copy_((chunk.to(working) / scale).clamp_(-largest, largest))
    return values, scale.float().reshape(1)


@torch.no_grad()
def quantize_mxfp4(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise (..., 576) floats to float4_e2m1fn_x2 values (..., 288) and float8_e8m0fnu scales.

    The scales are padded as the competition's are, to 24 columns and a multiple of 256 rows. Ties round away from
    zero. A block that holds a NaN or an infinity gets the NaN scale.
    """
    _check_unquantised(x)
    slots = x.numel() // KEY_WIDTH
    values = torch.empty((*x.shape[:-1], KEY_WIDTH // 2), dtype=torch.uint8, device=x.device)
    scales = torch.zeros((-(-slots // 256) * 256, 24), dtype=torch.uint8, device=x.device)
    e2m1 = torch.tensor(_E2M1_VALUES, dtype=torch.float32, device=x.device)
    midpoints = (e2m1[1:] + e2m1[:-1]) / 2
    for chunk, packed, exponents in _slot_chunks(x, values, _scales_by_slot(scales, x)):
        blocks = chunk.unflatten(-1, (MX_SCALES, _MX_BLOCK))
        magnitudes = blocks.float().abs().contiguous()
        peak = magnitudes.amax(-1)
        # The scale puts the peak in [3.5, 7): a quarter added to its mantissa carries from 1.75 up.
        exponent = (((peak.view(torch.int32) + (1 << 21)) >> 23) - 2).clamp_(0, 253)
        magnitudes *= ((254 - exponent) << 23).view(torch.float32).unsqueeze(-1)
        codes = torch.bucketize(magnitudes, midpoints, right=True, out_int32=True).to(torch.uint8)
        codes = codes.add_(blocks.signbit(), alpha=8).flatten(-2)
        packed.copy_(codes[..., ::2] | codes[..., 1::2] << 4)
        exponents.copy_(exponent.where(peak.isfinite(), 255))
    return values.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)


@torch.no_grad()
def dequantize(
    kv: torch.Tensor, kv_scale: torch.Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """The values that a cache of any format stands for, as a new (..., 576) tensor of `dtype`."""
    kv_format = checked_format(kv, kv_scale)
    if dtype not in _FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {_FLOAT_DTYPES}, got {dtype}")
    result = torch.empty((*kv.shape[:-1], KEY_WIDTH), dtype=dtype, device=kv.device)
    working = torch.promote_types(dtype, torch.float32)
    if kv_format == "mxfp4" and kv_scale is not None:
        for target, chunk, scales in _slot_chunks(result, kv, _scales_by_slot(kv_scale, kv)):
            target.copy_(dequantize_slots(chunk, scales, working))
    else:
        for target, chunk in _slot_chunks(result, kv):
            target.copy_(dequantize_slots(chunk, kv_scale, working))
    return result


def dequantize_slots(stored: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Dequantise a few slots at once, to float32 or float64. MXFP4's `scale` is (..., 18), beside its values."""
    if scale is None:
        return stored.to(dtype)
    if stored.dtype in _FP8_DTYPES:
        return stored.to(dtype).mul_(scale.reshape(()))
    pair_of_byte, scale_of_byte = _mxfp4_tables(stored.device)
    codes = stored.view(torch.uint8).int()
    values = pair_of_byte.index_select(0, codes.flatten()).view(torch.float32).to(dtype)
    blocks = values.view(*scale.shape, _MX_BLOCK)
    return blocks.mul_(scale_of_byte[scale.view(torch.uint8).int()].unsqueeze(-1)).flatten(-2)


@functools.cache
def _mxfp4_tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """What each byte means as a pair of values (two float32 in an int64, for a single look-up) and as a scale."""
    signed = [*_E2M1_VALUES, *(-value for value in _E2M1_VALUES)]
    pairs = torch.tensor([(low, high) for high in signed for low in signed], dtype=torch.float32, device=device)
    scales = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], dtype=torch.float32, device=device)
    return pairs.view(torch.int64).flatten(), scales


def _check_unquantised(x: torch.Tensor) -> None:
    if not (isinstance(x, torch.Tensor) and x.dtype in _FLOAT_DTYPES[:3] and x.ndim >= 2 and x.size(-1) == KEY_WIDTH):
        raise bad_argument("x", f"a bfloat16, float16 or float32 tensor (..., {KEY_WIDTH})", x)


def _scales_by_slot(scales: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """A view of MXFP4 scales without their padding, with the cache's leading axes."""
    slots = cache.shape[:-1]
    return scales.view(torch.uint8)[: slots.numel(), :MX_SCALES].view(*slots, MX_SCALES)


def _slot_chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors with the same leading axes, a bounded number of slots at a time."""
    first = tensors[0]
    if first.numel() == 0:
        return
    limit = _GPU_CHUNK_SLOTS if first.is_cuda else _CPU_CHUNK_SLOTS
    slots_each = first.shape[1:-1].numel()
    if slots_each <= limit:
        yield from zip(*(tensor.split(limit // slots_each) for tensor in tensors), strict=True)
    else:
        for pages in zip(*tensors, strict=True):
            yield from _slot_chunks(*pages)
