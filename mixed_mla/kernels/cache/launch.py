"""Launches the cache's kernels. Every tensor has dense rows on 16-byte boundaries, and none is empty."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from mixed_mla.device import describe_device
from mixed_mla.formats.descriptor import Cache
from mixed_mla.formats.fp8_ds_mla import DS_ROPE_AT
from mixed_mla.kernels.cache.merge import MERGE_ROWS, merge_states_kernel
from mixed_mla.kernels.cache.rows import (
    PEAK_TOKENS,
    TOKENS,
    Codec,
    Scale,
    Strided,
    load_kernel,
    peaks_kernel,
    store_kernel,
)
from mixed_mla.problem import Widths

KERNEL_FORMATS = ("bf16", "fp8", "fp8_ds_mla", "mxfp4")
_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
}


def _has_native_casts(device: torch.device) -> bool:
    """Before sm90, Triton casts float32 to FP8 by way of fp16."""
    arch = describe_device(device).arch
    return arch.startswith("sm") and int(arch[2:]) >= 90


def _on(device: torch.device) -> Any:
    """Triton launches on the current device."""
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return contextlib.nullcontext() if is_current else torch.cuda.device(device)


def _pointer(tensor: Any) -> Any:
    """Triton knows only some of the one-byte types, and each on only some GPUs."""
    return tensor if tensor is None or tensor.itemsize > 1 or tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


def _float_layouts(latent: Tensor, rope: Tensor | None, widths: Widths) -> tuple[tuple[int, ...], ...]:
    """The numbers of Strided for floats (tokens, columns). Without `rope`, its columns follow in `latent`."""
    stride = latent.stride(0) * latent.itemsize
    if rope is None:
        return (0, 0, stride), (widths.latent * latent.itemsize, 0, stride)
    return (0, 0, stride), (0, 0, rope.stride(0) * rope.itemsize)


def _cache_layouts(cache: Cache, widths: Widths) -> tuple[Codec, tuple[int, ...], tuple[int, ...]]:
    kv, name = cache.kv, cache.cache_format.name
    if name == "fp8_ds_mla":
        latent_type, rope_type, rope_at = "grouped", "bf16", DS_ROPE_AT
    else:
        latent_type = rope_type = _TYPE_NAMES.get(kv.dtype, name)
        rope_at = cache.cache_format.row_bytes(Widths(widths.latent, 0))
    rope, rope_at = (kv, rope_at) if cache.kv_rope is None else (cache.kv_rope, 0)
    return (
        Codec(*widths, latent_type, rope_type, _has_native_casts(kv.device)),
        (0, kv.stride(0) * kv.itemsize, kv.stride(1) * kv.itemsize),
        (rope_at, rope.stride(0) * kv.itemsize, rope.stride(1) * kv.itemsize),
    )


def _scale_numbers(cache: Cache) -> tuple[int, float]:
    has_rows = cache.kv_scale is not None and cache.cache_format.scale_block
    return cache.kv_scale.stride(0) if has_rows and cache.kv_scale is not None else 0, cache.scale_number


def bind_store(latent: Tensor, rope: Tensor | None, cache: Cache, widths: Widths) -> Callable[..., None]:
    """A function of (latent, rope, kv, kv_rope, kv_scale, slots), for tensors laid out in memory as these are."""
    tokens, device, (pages, page_size, _) = len(latent), latent.device, cache.kv.shape
    latent_at, rope_at = _float_layouts(latent, rope, widths)
    codec, kv_at, kv_rope_at = _cache_layouts(cache, widths)
    scale_numbers, kernel = _scale_numbers(cache), store_kernel[(triton.cdiv(tokens, TOKENS.value),)]

    def store(latent: Tensor, rope: Any, kv: Tensor, kv_rope: Any, kv_scale: Any, slots: Tensor | None) -> None:
        kv = _pointer(kv)
        with _on(device):
            kernel(
                Strided(latent, *latent_at),
                Strided(latent if rope is None else rope, *rope_at),
                Strided(kv, *kv_at),
                Strided(kv if kv_rope is None else _pointer(kv_rope), *kv_rope_at),
                Scale(_pointer(kv_scale), *scale_numbers),
                slots,
                tokens,
                pages * page_size,
                page_size,
                codec,
            )

    return store


def launch_load(cache: Cache, widths: Widths, values: Tensor) -> None:
    """Fill (slots, columns) floats from a cache that holds its rope columns."""
    codec, *cache_layouts = _cache_layouts(cache, widths)
    with _on(values.device):
        load_kernel[(triton.cdiv(len(values), TOKENS.value),)](
            *(Strided(values, *layout) for layout in _float_layouts(values, None, widths)),
            *(Strided(_pointer(cache.kv), *layout) for layout in cache_layouts),
            Scale(cache.kv_scale, *_scale_numbers(cache)),
            len(values),
            cache.kv.shape[1],
            codec,
        )


def launch_peak(x: Tensor, widths: Widths) -> Tensor:
    """The largest finite magnitude in (tokens, columns) floats, as a float32."""
    peaks = x.new_empty(triton.cdiv(len(x), PEAK_TOKENS.value), dtype=torch.float32)
    parts = (Strided(x, *layout) for layout in _float_layouts(x, None, widths))
    with _on(x.device):
        peaks_kernel[(len(peaks),)](*parts, peaks, len(x), *widths, num_warps=8)
    return peaks.amax()


def launch_merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    """All are contiguous. Each of `outs` holds the same number of states, one after another."""
    rows, width = lse.numel(), out.shape[-1]
    constants = width, triton.next_power_of_2(width), _has_native_casts(out.device)
    with _on(out.device):
        merge_states_kernel[(triton.cdiv(rows, MERGE_ROWS.value),)](
            tuple(outs), tuple(lses), out, lse, rows, lses[0].numel() // rows, *constants
        )
