"""Kernels that convert tokens between floats and a cache's rows.

A program takes a few tokens. Their latent and rope columns are two tiles, since each has a power of two as its width
and either may lie in a tensor of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.formats.fp8_ds_mla import DS_GROUP, DS_MIN_SCALE, DS_SCALES_AT
from mixed_mla.formats.mxfp4 import MX_BLOCK
from mixed_mla.kernels.cache.convert import (
    INFINITY,
    decode_e4m3,
    decode_mxfp4,
    divide,
    encode_e4m3,
    encode_mxfp4,
    finite_magnitudes,
    nan_unless,
    to_float,
    to_float32,
)

TOKENS = tl.constexpr(8)  # a program; with 4 warps, 32 latent columns a thread
PEAK_TOKENS = tl.constexpr(32)
_BLOCK = tl.constexpr(MX_BLOCK)
_GROUP = tl.constexpr(DS_GROUP)
_SCALES_AT = tl.constexpr(DS_SCALES_AT)
_MIN_SCALE = tl.constexpr(DS_MIN_SCALE)


@dataclass(frozen=True)
class Codec:
    """What a kernel is compiled for, besides its pointers' types."""

    latent: int
    rope: int
    latent_type: str  # "bf16", "fp16", "e4m3fn", "e4m3fnuz", "mxfp4", or "grouped" for fp8_ds_mla's latent columns
    rope_type: str
    native: bool  # see convert.py


class Strided(NamedTuple):
    """Where the latent or the rope columns lie. The numbers are bytes, and multiples of 16. Floats have no pages."""

    ptr: Any
    start: Any
    page_stride: Any
    token_stride: Any


class Scale(NamedTuple):
    ptr: Any  # None if there is no tensor
    row_stride: Any  # of block scales
    number: Any  # an FP8 cache's scale, if there is no tensor


@triton.jit
def _row_starts(where: Strided, page: tl.tensor, offset: tl.tensor) -> tl.tensor:
    first_byte = where.ptr.to(tl.pointer_type(tl.uint8)) + where.start
    return first_byte + page.to(tl.int64) * where.page_stride + offset.to(tl.int64) * where.token_stride


@triton.jit
def _tile(starts: tl.tensor, DTYPE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return starts.to(tl.pointer_type(DTYPE))[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _float_tile(where: Strided, token: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return _tile(_row_starts(where, token * 0, token), where.ptr.dtype.element_ty, WIDTH)


@triton.jit
def _block_scale_starts(scale: Scale, slot: tl.tensor, FIRST_COLUMN: tl.constexpr) -> tl.tensor:
    return scale.ptr + slot.to(tl.int64) * scale.row_stride + FIRST_COLUMN // _BLOCK


@triton.jit
def _tensor_scale(scale: Scale) -> tl.tensor:
    if scale.ptr is None:
        return tl.cast(scale.number, tl.float32)
    else:
        return tl.load(scale.ptr)


@triton.jit
def _store_columns(
    x: tl.tensor,
    starts: tl.tensor,
    slot: tl.tensor,
    mask: tl.tensor,
    scale: Scale,
    FIRST_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = C.rope_type if FIRST_COLUMN else C.latent_type
    wide = to_float32(x)
    if TYPE == "bf16":
        tl.store(_tile(starts, tl.bfloat16, WIDTH), to_float(x, tl.bfloat16, C.native), mask)
    elif TYPE == "fp16":
        tl.store(_tile(starts, tl.float16, WIDTH), to_float(x, tl.float16, C.native), mask)
    elif TYPE == "mxfp4":
        pairs, scales = encode_mxfp4(tl.reshape(wide, (TOKENS, WIDTH // _BLOCK, _BLOCK)))
        tl.store(_tile(starts, tl.uint8, WIDTH // 2), tl.reshape(pairs, (TOKENS, WIDTH // 2)), mask)
        tl.store(_tile(_block_scale_starts(scale, slot, FIRST_COLUMN), tl.uint8, WIDTH // _BLOCK), scales, mask)
    else:
        if TYPE == "grouped":
            groups = tl.reshape(wide, (TOKENS, WIDTH // _GROUP, _GROUP))
            scales = tl.maximum(tl.max(finite_magnitudes(groups), 2) * (1 / 448), _MIN_SCALE)
            tl.store(_tile(starts + _SCALES_AT, tl.float32, WIDTH // _GROUP), scales, mask)
            scaled = tl.reshape(divide(groups, scales[:, :, None]), (TOKENS, WIDTH))
        else:
            scaled = divide(wide, _tensor_scale(scale))
            if x.dtype == tl.bfloat16:  # the competition divides in bf16, which decides the last bit
                scaled = to_float32(to_float(scaled, tl.bfloat16, C.native))
        codes = encode_e4m3(nan_unless(tl.abs(wide) < INFINITY, scaled), TYPE == "e4m3fnuz", C.native)
        tl.store(_tile(starts, tl.uint8, WIDTH), codes, mask)


@triton.jit
def _load_columns(
    starts: tl.tensor,
    slot: tl.tensor,
    mask: tl.tensor,
    scale: Scale,
    FIRST_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    TYPE: tl.constexpr = C.rope_type if FIRST_COLUMN else C.latent_type
    if TYPE == "bf16":
        return tl.load(_tile(starts, tl.bfloat16, WIDTH), mask)
    elif TYPE == "mxfp4":
        pairs = tl.reshape(tl.load(_tile(starts, tl.uint8, WIDTH // 2), mask), (TOKENS, WIDTH // _BLOCK, _BLOCK // 2))
        scales = tl.load(_tile(_block_scale_starts(scale, slot, FIRST_COLUMN), tl.uint8, WIDTH // _BLOCK), mask)
        return tl.reshape(decode_mxfp4(pairs, scales), (TOKENS, WIDTH))
    elif TYPE == "fp16":
        return tl.load(_tile(starts, tl.float16, WIDTH), mask)
    else:
        values = decode_e4m3(tl.load(_tile(starts, tl.uint8, WIDTH), mask), TYPE == "e4m3fnuz")
        if TYPE == "grouped":
            scales = tl.load(_tile(starts + _SCALES_AT, tl.float32, WIDTH // _GROUP), mask)
            groups = tl.reshape(values, (TOKENS, WIDTH // _GROUP, _GROUP))
            return tl.reshape(groups * scales[:, :, None], (TOKENS, WIDTH))
        else:
            return values * _tensor_scale(scale)


# The sizes, and where a step's slots start, must not cause a compilation while serving.
@triton.jit(do_not_specialize=["slots_ptr", "tokens", "capacity", "page_size"])
def store_kernel(
    latent: Strided,
    rope: Strided,
    kv: Strided,
    kv_rope: Strided,
    scale: Scale,
    slots_ptr: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    page_size: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Token i goes to slot `slots_ptr[i]`, or to slot i if that is None. A slot out of range is skipped."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    is_token = token < tokens
    # No load waits for another, since a decode step's few tokens are bound by latency.
    x_latent = tl.load(_float_tile(latent, token, C.latent), is_token[:, None], 1.0)
    if C.rope:
        x_rope = tl.load(_float_tile(rope, token, C.rope), is_token[:, None], 1.0)
    if slots_ptr is None:
        slot = token
    else:
        slot = tl.load(slots_ptr + token, is_token, -1)
    mask = ((slot >= 0) & (slot < capacity))[:, None]
    slot = slot.to(tl.uint32)
    page = slot // page_size.to(tl.uint32)
    offset = slot - page * page_size.to(tl.uint32)
    _store_columns(x_latent, _row_starts(kv, page, offset), slot, mask, scale, 0, C.latent, C)
    if C.rope:
        _store_columns(x_rope, _row_starts(kv_rope, page, offset), slot, mask, scale, C.latent, C.rope, C)


@triton.jit(do_not_specialize=["tokens", "page_size"])
def load_kernel(
    latent: Strided,
    rope: Strided,
    kv: Strided,
    kv_rope: Strided,
    scale: Scale,
    tokens: tl.tensor,
    page_size: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Slot i goes to token i."""
    slot = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    mask = (slot < tokens)[:, None]
    page, offset = slot // page_size, slot % page_size
    DTYPE: tl.constexpr = latent.ptr.dtype.element_ty
    x_latent = _load_columns(_row_starts(kv, page, offset), slot, mask, scale, 0, C.latent, C)
    if C.rope:
        x_rope = _load_columns(_row_starts(kv_rope, page, offset), slot, mask, scale, C.latent, C.rope, C)
        tl.store(_float_tile(rope, slot, C.rope), to_float(x_rope, DTYPE, C.native), mask)
    tl.store(_float_tile(latent, slot, C.latent), to_float(x_latent, DTYPE, C.native), mask)


@triton.jit
def _peak_of(where: Strided, token: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    x = tl.load(_float_tile(where, token, WIDTH), (token < tokens)[:, None], 0.0)
    return tl.max(finite_magnitudes(to_float32(x)))


@triton.jit(do_not_specialize=["tokens"])
def peaks_kernel(
    latent: Strided, rope: Strided, peaks_ptr: tl.tensor, tokens: tl.tensor, LATENT: tl.constexpr, ROPE: tl.constexpr
) -> None:
    """Each program's largest finite magnitude."""
    token = tl.program_id(0) * PEAK_TOKENS + tl.arange(0, PEAK_TOKENS)
    peak = _peak_of(latent, token, tokens, LATENT)
    if ROPE:
        peak = tl.maximum(peak, _peak_of(rope, token, tokens, ROPE))
    tl.store(peaks_ptr + tl.program_id(0), peak)
