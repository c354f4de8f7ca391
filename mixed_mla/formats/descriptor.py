"""What describes a cache format, and a cache in one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mixed_mla.problem import MODEL_WIDTHS, Widths


@dataclass(frozen=True, kw_only=True)
class CacheFormat:
    """A cache is a tensor with one row for each token. Its leading axes, counted in order, number the slots."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # that a caller's tensor may have; a new cache gets the first
    row_bytes: Callable[[Widths], int]
    # (floats (..., columns), the cache's scale if it has one, stored dtype) -> (rows, block scales if it has them)
    quantize: Callable[[Tensor, Tensor | None, torch.dtype], tuple[Tensor, Tensor | None]]
    # (rows, the cache's scale or the rows' block scales, float32 or float64) -> (..., columns)
    dequantize: Callable[[Tensor, Tensor | None, torch.dtype], Tensor]
    widths: tuple[Widths, ...] = MODEL_WIDTHS
    is_packed: bool = False  # a row is not one element a column: it is read as uint8, and keeps its rope columns
    has_tensor_scale: bool = False  # kv_scale is one float32
    scale_block: int = 0  # if not 0, kv_scale has a row for each slot, with one byte for this many columns

    def scale_bytes(self, widths: Widths) -> int:
        """Of one token's block scales."""
        return widths.columns // self.scale_block if self.scale_block else 0

    def token_bytes(self, widths: Widths) -> int:
        """What a kernel must read for one token."""
        return self.row_bytes(widths) + self.scale_bytes(widths)

    def padded_scale_shape(self, slots: int, widths: Widths) -> tuple[int, int]:
        """As the competition pads block scales."""
        return -(-slots // 256) * 256, -(-self.scale_bytes(widths) // 8) * 8


class Cache(NamedTuple):
    """A checked cache. The tensors are views in the forms that `Tensors` describes."""

    cache_format: CacheFormat
    kv: Tensor
    kv_rope: Tensor | None
    kv_scale: Tensor | None
    scale_number: float  # an FP8 cache's scale if it is no tensor, or else 1.0
