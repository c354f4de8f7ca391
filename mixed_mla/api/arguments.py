"""From the arguments of a library call to its Problem and row."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from mixed_mla.api.cache_checks import checked_cache, recheck_for
from mixed_mla.api.checks import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    MAX_ROWS,
    MAX_SEQUENCES,
    bad_argument,
    checked_batch,
    checked_index,
    checked_number,
    checked_queries,
    checked_scalar,
    is_plain_tensor,
)
from mixed_mla.device import describe_device
from mixed_mla.formats.registry import CACHE_FORMATS
from mixed_mla.problem import Problem, Shape, Tensors, Widths
from mixed_mla.rows import ROW_TYPES, Row, check_row
from mixed_mla.runtime.dispatch import require_row, select_row
from mixed_mla.runtime.launch_cache import Prepared, dense_copy
from mixed_mla.runtime.tables import library_tables, listed_row


class Settings(NamedTuple):
    """The arguments that are not tensors, unchecked."""

    sm_scale: Any
    q_scale: Any  # 1.0 if the caller's is a tensor
    kv_scale: Any  # None if the caller's is a tensor
    kv_layout: str
    causal: Any
    max_q_len: Any
    v_head_dim: Any
    math: Any
    return_lse: Any
    row: Any
    like_flash_mla: Any = False


class _Indexing(NamedTuple):
    """What a layout makes of its index tensors."""

    batch: int
    kv_len: int
    kv_indptr: Tensor | None
    kv_lens: Tensor | None
    kv_indices: Tensor | None


def prepare_library_call(given: Tensors, values: tuple[Any, ...]) -> Prepared:
    settings = Settings(*values)
    problem = _checked_problem(given, settings)
    row = library_row(problem, settings.row)
    return Prepared(problem, row, recheck_for(CACHE_FORMATS[problem.kv_format]))


def library_row(problem: Problem, row: Row | None = None) -> Row:
    """The row that a library call runs. In the caller's own `row`, the cache decides the format."""
    if row is None:
        return select_row(problem, listed_row(library_tables, problem.device, problem.shape), is_serving=True)
    if not isinstance(row, tuple(ROW_TYPES.values())):
        check_row(row)
    return require_row(problem, dataclasses.replace(row, kv_format=problem.kv_format))


def _checked_problem(given: Tensors, settings: Settings) -> Problem:
    q, q_rope, widths = checked_queries(given.q, given.q_rope)
    device, layout, heads = q.device, settings.kv_layout, q.shape[-2]
    _check_options(settings, widths)
    sm_scale, q_scale = _checked_score_scales(given, settings)
    name = "kv_pages" if layout in ("paged", "topk") else "kv"
    kv_scale = settings.kv_scale if given.kv_scale is None else given.kv_scale
    cache = checked_cache(given.kv, given.kv_rope, kv_scale, widths, device, name, is_ragged=layout == "ragged")
    batch, kv_len, *indices = _INDEXING[layout](given, cache.kv)

    qo_indptr, q_len = _checked_query_offsets(given, batch, settings)
    if layout == "topk":
        q, q_rope = q.flatten(0, -3), None if q_rope is None else q_rope.flatten(0, -3)  # views, or dense copies
    out, lse = empty_outputs(given.q, widths.latent, given.out, settings.return_lse)
    if out.data_ptr() % 16:
        raise ValueError(f"out must be 16-byte aligned, got the address {out.data_ptr():#x}")
    kv_indptr, kv_lens, kv_indices = indices
    tensors = Tensors(
        q=q,
        q_rope=q_rope,
        q_scale=q_scale,
        kv=cache.kv,
        kv_rope=cache.kv_rope,
        kv_scale=cache.kv_scale,
        qo_indptr=qo_indptr,
        kv_indptr=kv_indptr,
        kv_lens=kv_lens,
        kv_indices=kv_indices,
        sinks=_checked_sinks(given.sinks, heads, device),
        out=out,
        lse=lse,
    )
    return Problem(
        tensors,
        describe_device(device),
        cache.cache_format.name,
        layout,
        widths,
        Shape(batch, kv_len, heads, q_len),
        sm_scale,
        cache.scale_number,
        bool(settings.causal),
        settings.math,
        bool(settings.like_flash_mla),
    )


def _check_options(settings: Settings, widths: Widths) -> None:
    for name, flag in (("causal", settings.causal), ("return_lse", settings.return_lse)):
        if not isinstance(flag, (int, numpy.bool_)):
            raise TypeError(f"{name} must be True or False, got {type(flag).__name__}")
    if not isinstance(settings.math, str) or settings.math not in ("16-bit", "fp8"):
        raise ValueError(f"math must be '16-bit' or 'fp8', got {settings.math!r}")
    hint, value_width = settings.max_q_len, settings.v_head_dim
    if hint is not None and not (isinstance(hint, numbers.Integral) and int(hint) >= 0):
        raise ValueError(f"max_q_len must be None or an int of at least 0, got {hint!r}")
    if value_width is not None and not (isinstance(value_width, numbers.Integral) and value_width == widths.latent):
        raise ValueError(f"v_head_dim must be {widths.latent} for {widths.columns} columns, got {value_width!r}")


def _checked_score_scales(given: Tensors, settings: Settings) -> tuple[float, Tensor | None]:
    """What multiplies the scores: a number, and a tensor if there is one."""
    if settings.sm_scale is None:
        raise TypeError(
            "sm_scale must be given, got None. It is the model's: (qk_nope_head_dim + qk_rope_head_dim) ** -0.5, times "
            "mscale ** 2 with YaRN. DeepSeek-V3's is 0.1352, and only the competition's is 576 ** -0.5"
        )
    scale = checked_number(settings.sm_scale, "sm_scale")
    if given.q.dtype in HALF_DTYPES:
        if settings.q_scale is not None:
            raise ValueError(f"q_scale must be None for a q of {given.q.dtype}, which is not quantised")
    elif settings.q_scale is None:
        raise TypeError("q_scale must be given for an FP8 q, as a number or a tensor of one float, got None")
    else:
        scale = checked_number(scale * checked_number(settings.q_scale, "q_scale"), "sm_scale x q_scale")
    return scale, None if given.q_scale is None else checked_scalar(given.q_scale, "q_scale", given.q.device)


def _checked_query_offsets(given: Tensors, batch: int, settings: Settings) -> tuple[Tensor | None, int]:
    """qo_indptr, and the queries a sequence."""
    q = given.q
    if settings.kv_layout == "topk":
        return None, 1
    if given.qo_indptr is None:
        if len(q) != batch:
            wanted = f"({batch}, heads, columns) or ({batch}, q_len, heads, columns) for {batch} sequences"
            raise bad_argument("q", f"{wanted}, unless qo_indptr says which queries are whose", q)
        return None, max(q.shape[1:-2].numel(), 1)
    if q.ndim != 3:
        raise bad_argument("q", "(total_q, heads, columns), since qo_indptr is given", q)
    hint = -(-len(q) // max(batch, 1)) if settings.max_q_len is None else int(settings.max_q_len)
    return checked_index(given.qo_indptr, "qo_indptr", (batch + 1,), q.device), min(hint, len(q)) or 1


def _ragged_indexing(given: Tensors, pages: Tensor) -> _Indexing:
    if given.kv_lens is not None:
        raise bad_argument("kv_lens", "None without kv_indices, since kv_indptr gives the lengths", given.kv_lens)
    batch, kv_indptr = _checked_kv_indptr(given, pages.device)
    return _Indexing(batch, len(pages) // max(batch, 1), kv_indptr, None, None)


def _page_list_indexing(given: Tensors, pages: Tensor) -> _Indexing:
    device, page_size = pages.device, pages.shape[1]
    batch, kv_indptr = _checked_kv_indptr(given, device)
    kv_indices = checked_index(given.kv_indices, "kv_indices", ("entries",), device)
    if given.kv_lens is None and page_size > 1:
        raise TypeError(f"kv_lens must be given for pages of {page_size} tokens, which may be part full, got None")
    kv_lens = None if given.kv_lens is None else checked_index(given.kv_lens, "kv_lens", (batch,), device)
    return _Indexing(batch, min(len(kv_indices) * page_size // max(batch, 1), MAX_ROWS), kv_indptr, kv_lens, kv_indices)


def _checked_kv_indptr(given: Tensors, device: torch.device) -> tuple[int, Tensor]:
    name = "kv_indptr" if given.qo_indptr is None else "qo_indptr"
    batch = checked_batch(getattr(given, name), name, device)
    return batch, checked_index(given.kv_indptr, "kv_indptr", (batch + 1,), device)


def _paged_indexing(given: Tensors, pages: Tensor) -> _Indexing:
    device = pages.device
    if given.qo_indptr is not None:
        batch = checked_batch(given.qo_indptr, "qo_indptr", device)
    elif given.q.ndim == 4:
        batch = _checked_sequences(len(given.q), given.q)
    else:
        batch = _checked_sequences(len(checked_index(given.kv_lens, "kv_lens", ("batch",), device)), given.q)
    table = checked_index(given.kv_indices, "block_table", (batch, "pages"), device, MAX_ROWS // pages.shape[1])
    longest = table.shape[1] * pages.shape[1]
    return _Indexing(batch, longest, None, checked_index(given.kv_lens, "kv_lens", (batch,), device), table)


def _topk_indexing(given: Tensors, pages: Tensor) -> _Indexing:
    device, queries = pages.device, given.q.shape[:-2]
    total_q = _checked_sequences(queries.numel(), given.q)

    def by_query(index: Any, name: str, *last: str) -> Tensor:
        """Its leading axes may be those of q, or (total_q,), or (total_q, 1) for the one KV head."""
        leading = index.shape[: index.ndim - len(last)] if is_plain_tensor(index) else ()
        size = leading if leading in ((total_q,), (total_q, 1)) else queries
        index = checked_index(index, name, (*size, *last), device)
        flat = index.flatten(0, len(size) - 1)
        return flat if flat.stride(-1) == 1 else dense_copy(flat, flat.dtype)

    slots = by_query(given.kv_indices, "indices", "k")
    topk_lens = None if given.kv_lens is None else by_query(given.kv_lens, "topk_lens")
    return _Indexing(total_q, slots.shape[1], None, topk_lens, slots)


_INDEXING: dict[str, Callable[[Tensors, Tensor], _Indexing]] = {
    "ragged": _ragged_indexing,
    "page_list": _page_list_indexing,
    "paged": _paged_indexing,
    "topk": _topk_indexing,
}


def _checked_sequences(count: int, q: Tensor) -> int:
    if count > MAX_SEQUENCES:
        raise bad_argument("q", f"a batch of at most {MAX_SEQUENCES} sequences", q)
    return count


def _checked_sinks(sinks: Any, heads: int, device: torch.device) -> Tensor | None:
    if sinks is None:
        return None
    if not (is_plain_tensor(sinks, FLOAT_DTYPES, device) and sinks.shape == (heads,)):
        raise bad_argument("sinks", f"a float tensor ({heads},) on {device}", sinks)
    return sinks if sinks.dtype is torch.float32 and sinks.stride(0) == 1 else dense_copy(sinks, torch.float32)


def empty_outputs(q: Tensor, latent: int, out: Any, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output, which is `out` if that is given and fits, and the LSE."""
    size = (*q.shape[:-1], latent)
    dtypes = (q.dtype,) if q.dtype in HALF_DTYPES else HALF_DTYPES
    if out is None:
        out = q.new_empty(size, dtype=dtypes[0])
    elif not (is_plain_tensor(out, dtypes, q.device) and out.shape == size and out.is_contiguous()):
        raise bad_argument("out", f"a contiguous {' or '.join(map(str, dtypes))} tensor {size} on {q.device}", out)
    return out, q.new_empty(size[:-1], dtype=torch.float32) if return_lse else None
