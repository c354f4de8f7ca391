"""From a caller's arguments to a Problem. Only what the host knows is checked: nothing here syncs or copies."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import torch

from mixed_mla.formats.codecs import bad_argument, checked_format
from mixed_mla.problem import KEY_WIDTH, ROPE_WIDTH, VALUE_WIDTH, Problem, Shape

MAX_HEADS = 128
MAX_SEQUENCES = 2**20
MAX_ROWS = 2**31 - 2**16 - 1  # of cache slots, and of queries x heads: a tile past the last still fits in an int32

_DEFAULT_SM_SCALE = KEY_WIDTH**-0.5
_CONFIG_SIZE_KEYS = (
    "batch_size",
    "num_heads",
    "num_kv_heads",
    "qk_head_dim",
    "kv_lora_rank",
    "qk_rope_head_dim",
    "v_head_dim",
)
_config_sizes = operator.itemgetter(*_CONFIG_SIZE_KEYS)
config_values = operator.itemgetter(*_CONFIG_SIZE_KEYS, "q_seq_len", "kv_seq_len", "sm_scale")  # all that is read


def ragged_shape(q: torch.Tensor, qo_indptr: torch.Tensor, kv_indptr: torch.Tensor) -> tuple[int, int, int]:
    """Check the queries and offsets of a ragged call, and return (batch, total_q, heads)."""
    total_q, heads, _ = _checked_q_shape(q, 3, "total_q, heads")
    device = q.device
    if not _is_index_vector(qo_indptr, device) or (entries := qo_indptr.numel()) == 0:
        raise bad_argument("qo_indptr", f"a contiguous int32 tensor (batch + 1,) on {device}", qo_indptr)
    if not _is_index_vector(kv_indptr, device) or kv_indptr.numel() != entries:
        raise bad_argument("kv_indptr", f"a contiguous int32 tensor ({entries},) on {device}", kv_indptr)
    if entries - 1 > MAX_SEQUENCES:
        raise ValueError(f"qo_indptr must describe at most {MAX_SEQUENCES} sequences, got {entries - 1}")
    return entries - 1, total_q, heads


def ragged_problem(
    q: torch.Tensor,
    kv: torch.Tensor,
    kv_scale: torch.Tensor | None,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    out: torch.Tensor | None = None,
    sm_scale: float | None = None,
    max_q_len: int | None = None,
    return_lse: bool = False,
) -> Problem:
    batch, total_q, heads = ragged_shape(q, qo_indptr, kv_indptr)
    kv_format, total_kv = _checked_cache(kv, kv_scale, "kv", q.device)
    if max_q_len is None:
        max_q_len = -(-total_q // (batch or 1))
    elif type(max_q_len) is not int or max_q_len < 0:
        raise ValueError(f"max_q_len must be None or an int of at least 0, got {max_q_len!r}")
    shape = Shape(batch, total_kv // (batch or 1), heads, min(max_q_len, total_q) or 1)
    sm_scale = _checked_sm_scale(sm_scale)
    out, lse = _outputs(q, (total_q, heads), out, return_lse)
    return Problem(q, kv, kv_scale, kv_format, sm_scale, shape, out, lse, qo_indptr, kv_indptr)


def paged_problem(
    q: torch.Tensor,
    kv_pages: torch.Tensor,
    kv_scale: torch.Tensor | None,
    block_table: torch.Tensor,
    kv_lens: torch.Tensor,
    out: torch.Tensor | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
) -> Problem:
    batch, q_len, heads, _ = _checked_q_shape(q, 4, "batch, q_len, heads")
    device = q.device
    if batch > MAX_SEQUENCES:
        raise bad_argument("q", f"a batch of at most {MAX_SEQUENCES} sequences", q)
    kv_format, _ = _checked_cache(kv_pages, kv_scale, "kv_pages", device)
    if not (
        isinstance(block_table, torch.Tensor)
        and block_table.dtype is torch.int32
        and len(size := block_table.shape) == 2
        and size[0] == batch
        and (block_table.is_contiguous() or size[1] == 1 or block_table.stride(1) == 1)
        and block_table.device == device
    ):
        raise bad_argument("block_table", f"an int32 tensor ({batch}, pages) with dense rows on {device}", block_table)
    longest = size[1] * kv_pages.shape[1]
    if longest > MAX_ROWS:
        raise ValueError(f"block_table must span at most {MAX_ROWS} tokens a sequence, got {longest}")
    if not _is_index_vector(kv_lens, device) or kv_lens.numel() != batch:
        raise bad_argument("kv_lens", f"a contiguous int32 tensor ({batch},) on {device}", kv_lens)
    shape = Shape(batch, longest, heads, q_len or 1)
    sm_scale = _checked_sm_scale(sm_scale)
    out, lse = _outputs(q, (batch, q_len, heads), out, return_lse)
    return Problem(q, kv_pages, kv_scale, kv_format, sm_scale, shape, out, lse, None, None, block_table, kv_lens)


def competition_shape(data: Any) -> Shape:
    """Check all of the competition's input but its cache. The shape's lengths are the hints in `config`."""
    if not isinstance(data, (tuple, list)) or len(data) != 5:
        got = f"{len(data)} items" if isinstance(data, (tuple, list)) else type(data).__name__
        raise TypeError(f"data must be (q, kv_data, qo_indptr, kv_indptr, config), got {got}")
    q, _, qo_indptr, kv_indptr, config = data
    batch, total_q, heads = ragged_shape(q, qo_indptr, kv_indptr)
    try:
        sizes = _config_sizes(config)
        q_len, kv_len, _ = config["q_seq_len"], config["kv_seq_len"], config["sm_scale"]
    except KeyError as missing:
        raise ValueError(f"config must have the key {missing}, got only {list(config)}") from None
    except (TypeError, IndexError):
        raise TypeError(f"config must be a dict, got {type(config).__name__}") from None
    expected = (batch, heads, 1, KEY_WIDTH, VALUE_WIDTH, ROPE_WIDTH, VALUE_WIDTH)
    if sizes != expected:
        for key, wanted in zip(_CONFIG_SIZE_KEYS, expected, strict=True):
            if config[key] != wanted:
                raise ValueError(f"config[{key!r}] must be {wanted} for these tensors, got {config[key]!r}")
    for key, length in (("q_seq_len", q_len), ("kv_seq_len", kv_len)):
        if type(length) is not int or not 0 <= length <= MAX_ROWS:
            raise ValueError(f"config[{key!r}] must be an int from 0 to {MAX_ROWS}, got {length!r}")
    return Shape(batch, kv_len, heads, min(q_len, total_q) or 1)


def competition_problem(data: Any, shape: Shape, kv_format: str) -> Problem:
    """The problem on one of the competition's caches. `shape` is what `competition_shape` returned for `data`."""
    q, kv_data, qo_indptr, kv_indptr, config = data
    name = f"kv_data[{kv_format!r}]"
    try:
        cache = kv_data[kv_format]
    except (KeyError, TypeError, IndexError):
        got = f"only {list(kv_data)}" if isinstance(kv_data, Mapping) else type(kv_data).__name__
        raise ValueError(f"kv_data must be a dict with the key {kv_format!r}, got {got}") from None
    if kv_format == "bf16":
        kv, kv_scale = cache, None
    elif isinstance(cache, (tuple, list)) and len(cache) == 2:
        kv, kv_scale = cache
    else:
        raise bad_argument(name, "a pair (values, scale)", cache)
    if _checked_cache(kv, kv_scale, name, q.device)[0] != kv_format:
        raise bad_argument(name, f"in the {kv_format} format", kv)
    sm_scale = _checked_sm_scale(config["sm_scale"])
    out = q.new_empty(q.shape[0], shape.heads, VALUE_WIDTH)
    return Problem(q, kv, kv_scale, kv_format, sm_scale, shape, out, None, qo_indptr, kv_indptr)


def _checked_q_shape(q: torch.Tensor, axes: int, leading_axes: str) -> torch.Size:
    if not (
        isinstance(q, torch.Tensor)
        and q.dtype in (torch.bfloat16, torch.float16)
        and len(size := q.shape) == axes
        and size[-1] == KEY_WIDTH
        and (q.is_cuda or q.is_cpu)
    ):
        raise bad_argument("q", f"a bfloat16 or float16 tensor ({leading_axes}, {KEY_WIDTH}) on a GPU or CPU", q)
    if not 1 <= size[-2] <= MAX_HEADS or q.numel() > MAX_ROWS * KEY_WIDTH:
        raise bad_argument("q", f"of 1 to {MAX_HEADS} heads, with queries x heads at most {MAX_ROWS}", q)
    return size


def _is_index_vector(vector: torch.Tensor, device: torch.device) -> bool:
    return (
        isinstance(vector, torch.Tensor)
        and vector.dtype is torch.int32
        and vector.ndim == 1
        and vector.is_contiguous()
        and vector.device == device
    )


def _checked_cache(kv: torch.Tensor, kv_scale: torch.Tensor | None, name: str, device: torch.device) -> tuple[str, int]:
    """The cache's format and number of slots. The argument called "kv_pages" is the paged one."""
    if isinstance(kv, torch.Tensor) and kv.device != device:
        raise bad_argument(name, f"on {device}, like q", kv)
    kv_format = checked_format(kv, kv_scale, name)
    size = kv.shape
    if name == "kv_pages":
        if len(size) != 4 or size[1] == 0 or size[2] != 1:
            raise bad_argument(name, f"(pages, page_size, 1, {size[-1]}) with a page_size of at least 1", kv)
    elif len(size) != 3 or size[1] != 1:
        raise bad_argument(name, f"(total_kv, 1, {size[-1]})", kv)
    slots = size[0] * size[1]
    if slots > MAX_ROWS:
        raise bad_argument(name, f"of at most {MAX_ROWS} tokens", kv)
    if not kv.is_contiguous():
        strides = kv.stride()
        if strides[-1] != 1 or any(size[axis] > 1 and strides[axis] * kv.itemsize % 16 for axis in (0, 1)):
            raise bad_argument(name, "of dense rows that are a multiple of 16 bytes apart (it is never copied)", kv)
        if size[-3] > 1 and strides[-3] * kv.itemsize >= 2**31:
            raise bad_argument(name, "of tokens that are under 2 GiB apart", kv)
    if kv.data_ptr() % 16:
        raise ValueError(f"{name} must be 16-byte aligned (it is never copied), got the address {kv.data_ptr():#x}")
    return kv_format, slots


def _checked_sm_scale(sm_scale: float | None) -> float:
    if sm_scale is None:
        return _DEFAULT_SM_SCALE
    if type(sm_scale) is not float and (isinstance(sm_scale, bool) or not isinstance(sm_scale, numbers.Real)):
        raise TypeError(f"sm_scale must be a Python number, got {type(sm_scale).__name__}")
    if not math.fabs(sm_scale) < 1e38:
        raise ValueError(f"sm_scale must be finite and under 1e38 in magnitude, got {sm_scale}")
    return float(sm_scale)


def _outputs(
    q: torch.Tensor, rows: tuple[int, ...], out: torch.Tensor | None, return_lse: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    size = (*rows, VALUE_WIDTH)
    if out is None:
        out = q.new_empty(*size)
    else:
        check_out(out, q, size)
        if out.data_ptr() % 16:
            raise ValueError(f"out must be 16-byte aligned, got the address {out.data_ptr():#x}")
    return out, q.new_empty(rows, dtype=torch.float32) if return_lse else None


def check_out(out: torch.Tensor, q: torch.Tensor, size: tuple[int, ...]) -> None:
    if not (
        isinstance(out, torch.Tensor)
        and out.dtype == q.dtype
        and out.shape == size
        and out.is_contiguous()
        and out.device == q.device
    ):
        raise bad_argument("out", f"a contiguous {q.dtype} tensor {size} on {q.device}", out)
