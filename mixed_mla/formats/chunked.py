"""Quantising and dequantising whole tensors in torch, with bounded working memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixed_mla.formats.descriptor import Cache, CacheFormat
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


def append_in_torch(latent: Tensor, rope: Tensor | None, cache: Cache, slots: Tensor) -> None:
    """Store (tokens, columns) floats in their slots, but for those out of range."""
    cache_format, kv, kv_rope, scale, number = cache
    page_size = kv.shape[1]
    if cache_format.has_tensor_scale and scale is None:
        scale = kv.new_full((1,), number, dtype=torch.float32)
    for chunk in ((slots >= 0) & (slots < len(kv) * page_size)).nonzero()[:, 0].split(_CPU_CHUNK_SLOTS):
        parts, chosen = [part[chunk] for part in (latent, rope) if part is not None], slots[chunk].long()
        rows, block_scales = cache_format.quantize(torch.cat(parts, -1), scale, kv.dtype)
        where = chosen // page_size, chosen % page_size
        kv.view(torch.uint8)[where] = rows[:, : kv.shape[2]].view(torch.uint8)
        if kv_rope is not None:
            kv_rope.view(torch.uint8)[where] = rows[:, kv.shape[2] :].view(torch.uint8)
        if scale is not None and block_scales is not None:
            scale[chosen, : block_scales.shape[1]] = block_scales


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
