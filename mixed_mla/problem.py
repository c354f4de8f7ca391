"""One decode call, as every backend receives it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

VALUE_WIDTH = 512  # the latent columns, which are both key and value
ROPE_WIDTH = 64  # key only
KEY_WIDTH = VALUE_WIDTH + ROPE_WIDTH


class Shape(NamedTuple):
    """What the host knows of a call's size. The lengths are hints: they choose a row and never decide a result."""

    batch: int
    kv_len: int
    heads: int = 16
    q_len: int = 1

    @property
    def block_rows(self) -> int:
        """Query rows (tokens x heads) that one Triton program attends for."""
        return 16 if self.heads * self.q_len <= 16 else 32

    @property
    def m_blocks(self) -> int:
        """Programs that read a tile side by side. With more rows than eight hold, the sequence is read again."""
        return min(max(-(-self.heads * self.q_len // self.block_rows), 1), 8)


@dataclass(slots=True)
class Problem:
    """Checked inputs and the tensors to fill, in the ragged layout or the paged one.

    The values of the index tensors are unchecked, since reading them would need a sync.
    """

    q: torch.Tensor  # (total_q, heads, 576), or paged (batch, q_len, heads, 576); bf16 or fp16; any strides
    kv: torch.Tensor  # (total_kv, 1, width), or paged (pages, page_size, 1, width); rows dense and 16-byte aligned
    kv_scale: torch.Tensor | None  # FP8: one float32. MXFP4: (at least slots, at least 18) bytes, rows dense
    kv_format: str  # "bf16" (which covers fp16), "fp8" (e4m3fn or e4m3fnuz) or "mxfp4"
    sm_scale: float
    shape: Shape
    out: torch.Tensor  # q's shape with 512 columns, q's dtype, contiguous, 16-byte aligned
    lse: torch.Tensor | None = None  # out's shape without its last axis, float32, contiguous
    qo_indptr: torch.Tensor | None = None  # ragged: contiguous int32 (batch + 1,)
    kv_indptr: torch.Tensor | None = None  # ragged: likewise
    block_table: torch.Tensor | None = None  # paged: int32 (batch, pages a sequence), rows dense
    kv_lens: torch.Tensor | None = None  # paged: contiguous int32 (batch,)
