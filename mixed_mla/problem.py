"""One decode call, as every backend receives it.

Each backend has two functions:

    unsupported_reason(problem, row) -> str | None    depends on problem.device and on what is installed
    bind(problem, row) -> Launch

A Launch keeps none of the problem's tensors, and takes its workspace from torch's allocator on each call. A warm call
hands it the caller's own tensors, with no views made. So it may assume only that each has the memory layout of the
problem's: the shape and dtype may be spelled differently.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from mixed_mla.device import DeviceInfo


class Widths(NamedTuple):
    latent: int = 512  # columns that are both key and value
    rope: int = 64  # key only

    @property
    def columns(self) -> int:
        return self.latent + self.rope


MODEL_WIDTHS = (Widths(512, 64), Widths(512, 0), Widths(256, 64), Widths(256, 32))  # no two have as many columns

# The competition's.
VALUE_WIDTH, ROPE_WIDTH = Widths()
KEY_WIDTH = VALUE_WIDTH + ROPE_WIDTH


class Shape(NamedTuple):
    """What the host knows of a call's size. The lengths are hints: they choose a row and never decide a result."""

    batch: int  # sequences; in the top-k layout each query token is one
    kv_len: int  # ragged and page list: the mean (or config's); paged and top-k: the most that a table row spans
    heads: int = 16
    q_len: int = 1  # exact without qo_indptr; with it, max_q_len or else the mean rounded up. At least 1


class Tensors(NamedTuple):
    """A call's tensors by role. Each index tensor is int32 or int64, and its values are unchecked."""

    # (total_q, heads, columns), or (batch, q_len, heads, columns) when there is no qo_indptr; always 3-D for top-k.
    # bf16, fp16 or e4m3fn. Rows are dense and start on 16-byte boundaries; the other strides are free.
    q: Tensor
    q_rope: Tensor | None  # likewise, with q's dtype. None if q holds the rope columns too, or there are none
    q_scale: Tensor | None  # one float32 that multiplies the scores, whatever q's dtype
    kv: Tensor  # (pages, page_size, stored width), in the format's own dtype; a ragged cache has pages of one token
    kv_rope: Tensor | None  # (pages, page_size, rope), with strides of its own, for bf16 and fp8. None if kv holds them
    kv_scale: Tensor | None  # fp8: one float32. mxfp4: (at least slots, at least columns / 32) uint8, rows dense
    qo_indptr: Tensor | None  # contiguous (batch + 1,). None: every sequence has total_q / batch queries
    kv_indptr: Tensor | None  # contiguous (batch + 1,). ragged: into the slots. page_list: into kv_indices
    kv_lens: Tensor | None  # contiguous (batch,). paged; page_list, unless page_size is 1; topk: topk_lens, if any
    # paged: (batch, pages), rows dense. page_list: contiguous (entries,). topk: slots (total_q, k), rows dense
    kv_indices: Tensor | None
    sinks: Tensor | None  # contiguous float32 (heads,)
    # contiguous, 16-byte aligned, total_q x heads x latent elements; q's dtype, or for FP8 Q bf16 (or out='s fp16)
    out: Tensor
    lse: Tensor | None  # contiguous float32, total_q x heads elements


@dataclass(frozen=True, slots=True)
class Problem:
    """Checked inputs and the tensors to fill. They may be meta tensors, to choose and compile for an absent GPU."""

    tensors: Tensors  # views in the forms above
    device: DeviceInfo
    kv_format: str  # "bf16" (covers fp16), "fp8" (e4m3fn or e4m3fnuz), "fp8_ds_mla" (uint8) or "mxfp4" (uint8)
    kv_layout: str  # "ragged", "paged", "page_list" or "topk"
    widths: Widths
    shape: Shape
    sm_scale: float  # times q_scale if that was given as a number
    kv_scale: float  # an FP8 cache's scale if it was given as a number, or else 1.0
    causal: bool
    math: str  # "16-bit", or "fp8" if the caller passed math="fp8", which allows a 5% row
    like_flash_mla: bool = False  # the LSE of no keys is +inf, and any top-k slot outside the cache means no token

    @property
    def total_q(self) -> int:
        return self.tensors.q.shape[:-2].numel()

    @property
    def query_rows(self) -> int:
        """Tokens x heads of a typical sequence.

        That is the mean, and not `max_q_len`: one sequence with many queries takes further passes, which costs far less
        than giving every other sequence as many rows.
        """
        return max(round(self.total_q / max(self.shape.batch, 1)), 1) * self.shape.heads


Launch = Callable[[Tensors], None]
