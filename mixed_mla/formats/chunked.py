"""Quantising and dequantising whole tensors in torch, with bounded working memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixed_mla.formats.descriptor import CacheFormat
from mixed_mla.formats.fp8 import finite_magnitudes

# Slots converted at a time: 72 MiB of float32 on a GPU, where launches cost; on a CPU, little enough to stay in cache.
_GPU_CHUNK_SLOTS = 32768
_CPU_CHUNK_SLOTS = 1024


def peak_in_torch(x: Tensor) -> Tensor:
    """The largest finite magnitude."""
    peak = x.new_zeros(())
    for (chunk,) in _slot_chunks(x):
        peak = torch.maximum(peak, finite_magnitudes(chunk).amax())
    return peak


def quantize_in_torch(cache_format: CacheFormat, x: Tensor, rows: Tensor, scale: Tensor | None) -> None:
    """Fill `rows`, which has x's leading axes, as `scale` has if it holds block scales, which are then filled too."""
    by_slot = [scale] if scale is not None and cache_format.scale_block else []
    for chunk, *targets in _slot_chunks(x, rows, *by_slot):
        for target, result in zip(targets, cache_format.quantize(chunk, scale, rows.dtype), strict=False):
            target.copy_(result)  # type: ignore[arg-type]


def dequantize_in_torch(cache_format: CacheFormat, rows: Tensor, scale: Tensor | None, values: Tensor) -> None:
    """Fill `values`. The axes are as in `quantize_in_torch`."""
    by_slot = [scale] if scale is not None and cache_format.scale_block else []
    working = torch.promote_types(values.dtype, torch.float32)
    for target, chunk, *scales in _slot_chunks(values, rows, *by_slot):
        target.copy_(cache_format.dequantize(chunk, scales[0] if scales else scale, working))


def _slot_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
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
