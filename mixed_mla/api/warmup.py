"""Compiling, before serving, every kernel that a model's calls can need."""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.arguments import Settings, library_row, prepare_library_call
from mixed_mla.api.cache import append
from mixed_mla.api.checks import HALF_DTYPES, MAX_HEADS
from mixed_mla.api.quantize import recognize_cache
from mixed_mla.problem import Problem, Shape, Tensors, Widths
from mixed_mla.rows import Row
from mixed_mla.runtime.dispatch import bind_row, unsupported_reason
from mixed_mla.runtime.meta import meta_problem
from mixed_mla.runtime.tables import library_tables

_MAX_Q_LEN = 256
# The index tensors of each way to call, by their fields in Tensors.
_CALLS = {
    "decode": ("ragged", "qo_indptr", "kv_indptr"),
    "decode+kv_indices": ("page_list", "qo_indptr", "kv_indptr", "kv_indices", "kv_lens"),
    "decode_paged": ("paged", "kv_indices", "kv_lens"),
    "decode_paged+qo_indptr": ("paged", "qo_indptr", "kv_indices", "kv_lens"),
    "decode_sparse": ("topk", "kv_indices"),
    "decode_sparse+topk_lens": ("topk", "kv_indices", "kv_lens"),
}
_ROLES = {name: name for name in ("qo_indptr", "kv_indptr", "kv_indices", "kv_lens")}
_ROLES |= {"block_table": "kv_indices", "indices": "kv_indices", "topk_lens": "kv_lens"}
# (batch, kv_len) across the whole range, to meet every kind of row that a heuristic has.
_SIZES = tuple(itertools.product((1, 4, 16, 64, 256, 1024), (64, 1024, 8192, 131072)))


def warmup(
    kv_pages: Tensor | tuple[Tensor, Tensor],
    heads: int,
    *,
    kv_scale: float | Tensor | None = None,
    max_q_len: int = 8,
    calls: Sequence[str] = ("decode_paged", "append"),
    q_dtype: torch.dtype = torch.bfloat16,
    out_dtype: torch.dtype | None = None,
    index_dtype: torch.dtype | Mapping[str, torch.dtype] = torch.int32,
    math: str = "16-bit",
) -> None:
    """Compile in parallel, and load, the kernels for any batch, any lengths and 1 to `max_q_len` queries a sequence.

    Args:
        kv_pages, kv_scale: one layer's cache, as the calls will pass it. It is neither read nor written, and its
            number of pages does not matter.
        calls: any of "append", "decode", "decode_paged" and "decode_sparse". An optional index tensor makes another
            kernel: "decode+kv_indices", "decode_paged+qo_indptr", "decode_sparse+topk_lens".
        out_dtype: of the output and of appended tokens: by default `q_dtype`, or bfloat16 if that is FP8.
        index_dtype: of all index tensors, or by argument name for those that are not int32.
    """
    _check_choices(heads, max_q_len, calls, index_dtype)
    if q_dtype not in (*HALF_DTYPES, torch.float8_e4m3fn):
        raise ValueError(f"q_dtype must be bfloat16, float16 or float8_e4m3fn, got {q_dtype}")
    allowed = (q_dtype,) if q_dtype in HALF_DTYPES else HALF_DTYPES
    if (out_dtype := out_dtype or allowed[0]) not in allowed:
        raise ValueError(f"out_dtype must be one of {allowed} for a q of {q_dtype}, got {out_dtype}")
    kv, kv_rope = kv_pages if isinstance(kv_pages, (tuple, list)) and len(kv_pages) == 2 else (kv_pages, None)
    scales, number = (kv_scale, None) if isinstance(kv_scale, Tensor) else (None, kv_scale)
    if isinstance(kv, Tensor) and isinstance(kv_rope, Tensor):
        widths = Widths(kv.shape[-1], kv_rope.shape[-1])
    else:
        widths = recognize_cache(kv, scales, "kv_pages")[1]

    def empty_call(call: str, q_len: int) -> Problem:
        """One sequence with no tokens."""
        kv_layout, *roles = _CALLS[call]
        indices = _empty_indices(kv_layout, roles, q_len, index_dtype, kv)
        queries = (1, q_len) if kv_layout == "paged" and "qo_indptr" not in roles else (q_len,)
        q = kv.new_zeros((*queries, heads, widths.columns), dtype=q_dtype)
        out = kv.new_empty((*queries, heads, widths.latent), dtype=out_dtype)
        given = {"q": q, "kv": kv, "kv_rope": kv_rope, "kv_scale": scales, "out": out, **indices}
        q_scale = None if q_dtype in HALF_DTYPES else 1.0
        settings = Settings(1.0, q_scale, number, kv_layout, True, None, None, math, False, None)
        return prepare_library_call(Tensors._make(map(given.get, Tensors._fields)), settings).problem

    problems = [
        empty_call(call, q_len)
        for call in calls
        if call != "append"
        for q_len in range(1, 2 if "sparse" in call else max_q_len + 1)
    ]
    pairs = [(problem, row) for problem in problems for row in dict.fromkeys(_rows_at_any_size(problem))]
    _precompile(pairs)
    for problem, row in pairs:  # loads each kernel, and raises for one that did not build
        bind_row(problem, row)(problem.tensors)
    if "append" in calls:
        token = kv.new_zeros((1, widths.columns), dtype=out_dtype)
        for dtype in (torch.int32, torch.int64):
            append(token, None, kv_pages, kv.new_full((1,), -1, dtype=dtype), kv_scale=kv_scale)


def _check_choices(heads: Any, max_q_len: Any, calls: Any, index_dtype: Any) -> None:
    for name, count, most in (("heads", heads, MAX_HEADS), ("max_q_len", max_q_len, _MAX_Q_LEN)):
        if not (isinstance(count, numbers.Integral) and 1 <= int(count) <= most):
            raise ValueError(f"{name} must be an int from 1 to {most}, got {count!r}")
    known = ("append", *_CALLS)
    if not isinstance(calls, (tuple, list)) or any(call not in known for call in calls):
        raise ValueError(f"calls must be a list of any of {known}, got {calls!r}")
    by_name = index_dtype if isinstance(index_dtype, Mapping) else {"kv_lens": index_dtype}
    if any(name not in _ROLES or dtype not in (torch.int32, torch.int64) for name, dtype in by_name.items()):
        wanted = f"int32 or int64, or a dict of those with keys from {tuple(_ROLES)}"
        raise ValueError(f"index_dtype must be {wanted}, got {index_dtype!r}")


def _empty_indices(kv_layout: str, roles: list[str], q_len: int, index_dtype: Any, kv: Tensor) -> dict[str, Tensor]:
    by_name = index_dtype if isinstance(index_dtype, Mapping) else dict.fromkeys(_ROLES, index_dtype)
    dtypes = {_ROLES[name]: dtype for name, dtype in by_name.items()}
    values = {"qo_indptr": [0, q_len], "kv_indptr": [0, 0], "kv_lens": [0], "kv_indices": [[-1]]}
    if kv_layout == "page_list":
        values["kv_indices"] = [-1]
        has_pages = kv.ndim > 2 and kv.shape[1] > 1
        roles = [role for role in roles if has_pages or role != "kv_lens"]
    return {role: torch.tensor(values[role], dtype=dtypes.get(role, torch.int32), device=kv.device) for role in roles}


def _rows_at_any_size(problem: Problem) -> Iterator[Row]:
    """Sizes reach a kernel's compilation only through its row."""
    yield library_row(problem)
    tensors, (_, _, heads, q_len) = problem.tensors, problem.shape
    for batch, kv_len in itertools.chain(_SIZES, *library_tables.values()):
        sized = meta_problem(
            Shape(batch, kv_len, heads, q_len),
            problem.kv_format,
            problem.device,
            kv_layout=problem.kv_layout,
            page_size=tensors.kv.shape[1],
            widths=problem.widths,
            q_dtype=tensors.q.dtype,
            kv_dtype=tensors.kv.dtype,
            math=problem.math,
        )
        row = library_row(sized)
        if row.backend == "triton" and not unsupported_reason(problem, row):
            yield row


def _precompile(pairs: list[tuple[Problem, Row]]) -> None:
    try:
        from mixed_mla.runtime.precompile import precompile
    except ImportError:  # no Triton
        return
    precompile(pairs)
