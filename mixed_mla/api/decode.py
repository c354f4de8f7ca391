"""The library calls, and the torch operators that stand for them under torch.compile."""

import ast
import functools
import operator

import torch
from torch import Tensor

from mixed_mla.api.checks import check_out, paged_problem, ragged_problem
from mixed_mla.problem import VALUE_WIDTH, Problem
from mixed_mla.rows import ROW_TYPES, Row, check_row
from mixed_mla.runtime.dispatch import require_row, resolve_row
from mixed_mla.runtime.launch_cache import run_call
from mixed_mla.runtime.stream_workspace import workspace_for_stream


def decode(
    q: Tensor,
    kv: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    *,
    kv_scale: Tensor | None = None,
    sm_scale: float | None = None,
    max_q_len: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    row: Row | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal MLA decode on a ragged batch: query i of a sequence's s sees keys 0 to L - s + i of its L.

    Args:
        q: (total_q, heads, 576), bfloat16 or float16, with 1 to 128 heads and any strides.
        kv: (total_kv, 1, 576) in bfloat16, float16 or FP8, or (total_kv, 1, 288) in MXFP4. It is never copied.
        qo_indptr, kv_indptr: int32 (batch + 1,). Sequence i has rows indptr[i] to indptr[i + 1] of q and of kv.
        kv_scale: one float32 for FP8, or a row of E8M0 scales for each token for MXFP4.
        sm_scale: multiplies the scores; 1 / sqrt(576) by default.
        max_q_len: the most queries that a sequence has. It is a hint for speed and never changes the answer.
        return_lse: also return the natural log of each sum of exponentials, as float32 (total_q, heads).
        out: a contiguous tensor to fill and return, which must not overlap an input.
        row: the backend and settings to use instead of the default.

    Returns:
        (total_q, heads, 512) in q's dtype, or that and the LSE. A query with no keys gives zeros and -inf.
        A sequence whose offsets are out of range gives NaN.
    """
    if torch.compiler.is_compiling():
        results = _decode_op(q, kv, qo_indptr, kv_indptr, kv_scale, sm_scale, max_q_len, return_lse, _row_text(row))
        return _traced_result(q, results, out, return_lse)
    result, lse = _run_ragged(q, kv, qo_indptr, kv_indptr, kv_scale, sm_scale, max_q_len, return_lse, out, row)
    return result if lse is None else (result, lse)


def decode_paged(
    q: Tensor,
    kv_pages: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    kv_scale: Tensor | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    row: Row | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal MLA decode on a paged cache. The arguments not listed here are those of `decode`.

    Args:
        q: (batch, q_len, heads, 576).
        kv_pages: (pages, page_size, 1, 576), or 288 wide in MXFP4, with any page size. It is never copied.
        block_table: int32 (batch, pages a sequence). Entries past a sequence's last page may hold anything.
        kv_lens: int32 (batch,), counting the tokens that the queries stand for.
        kv_scale: for MXFP4, row page x page_size + offset holds the scales of that token.

    Returns:
        (batch, q_len, heads, 512) in q's dtype, or that and the LSE (batch, q_len, heads).
        A sequence whose length or page ids are out of range gives NaN.
    """
    if torch.compiler.is_compiling():
        results = _decode_paged_op(q, kv_pages, block_table, kv_lens, kv_scale, sm_scale, return_lse, _row_text(row))
        return _traced_result(q, results, out, return_lse)
    result, lse = _run_paged(q, kv_pages, block_table, kv_lens, kv_scale, sm_scale, return_lse, out, row)
    return result if lse is None else (result, lse)


def _run_ragged(
    q: Tensor,
    kv: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_scale: Tensor | None,
    sm_scale: float | None,
    max_q_len: int | None,
    return_lse: bool,
    out: Tensor | None,
    row: Row | None,
) -> tuple[Tensor, Tensor | None]:
    tensors = q, kv, kv_scale, qo_indptr, kv_indptr, out
    return run_call(
        tensors,
        ("ragged", sm_scale, max_q_len, return_lse, row),
        lambda: _with_row(ragged_problem(*tensors, sm_scale, max_q_len, return_lse), row),
        workspace_for_stream,
    )


def _run_paged(
    q: Tensor,
    kv_pages: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    kv_scale: Tensor | None,
    sm_scale: float | None,
    return_lse: bool,
    out: Tensor | None,
    row: Row | None,
) -> tuple[Tensor, Tensor | None]:
    tensors = q, kv_pages, kv_scale, block_table, kv_lens, out
    return run_call(
        tensors,
        ("paged", sm_scale, return_lse, row),
        lambda: _with_row(paged_problem(*tensors, sm_scale, return_lse), row),
        workspace_for_stream,
    )


def _with_row(problem: Problem, row: Row | None) -> tuple[Problem, Row]:
    if row is not None:
        return problem, require_row(problem, row)
    # aiter is never the default here: its plan fits one length, and in serving the lengths change at every step.
    return problem, resolve_row(problem, "triton" if problem.q.is_cuda else "torch")


@torch.library.custom_op("mixed_mla::decode", mutates_args=())
def _decode_op(
    q: Tensor,
    kv: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_scale: Tensor | None = None,
    sm_scale: float | None = None,
    max_q_len: int | None = None,
    return_lse: bool = False,
    row: str = "",
) -> list[Tensor]:
    results = _run_ragged(q, kv, qo_indptr, kv_indptr, kv_scale, sm_scale, max_q_len, return_lse, None, _row_from(row))
    return [result for result in results if result is not None]


@torch.library.custom_op("mixed_mla::decode_paged", mutates_args=())
def _decode_paged_op(
    q: Tensor,
    kv_pages: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    kv_scale: Tensor | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
    row: str = "",
) -> list[Tensor]:
    results = _run_paged(q, kv_pages, block_table, kv_lens, kv_scale, sm_scale, return_lse, None, _row_from(row))
    return [result for result in results if result is not None]


@_decode_op.register_fake
def _decode_shapes(
    q: Tensor,
    kv: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_scale: Tensor | None = None,
    sm_scale: float | None = None,
    max_q_len: int | None = None,
    return_lse: bool = False,
    row: str = "",
) -> list[Tensor]:
    return _empty_results(q, return_lse)


@_decode_paged_op.register_fake
def _decode_paged_shapes(
    q: Tensor,
    kv_pages: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    kv_scale: Tensor | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
    row: str = "",
) -> list[Tensor]:
    return _empty_results(q, return_lse)


def _empty_results(q: Tensor, return_lse: bool) -> list[Tensor]:
    out = q.new_empty((*q.shape[:-1], VALUE_WIDTH))
    return [out, q.new_empty(q.shape[:-1], dtype=torch.float32)] if return_lse else [out]


def _traced_result(
    q: Tensor, results: list[Tensor], out: Tensor | None, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    if out is None:
        out = results[0]
    else:
        check_out(out, q, results[0].shape)
        out.copy_(results[0])
    return (out, results[1]) if return_lse else out


def _row_text(row: Row | None) -> str:
    """A row as an operator's argument, which cannot be a dataclass: its kind and settings, as a Python literal."""
    if row is None:
        return ""
    if type(row).__name__ not in ROW_TYPES:
        check_row(row)
    settings = ""
    for name in row.allowed:
        value = getattr(row, name)
        value = operator.index(value) if type(value) is int else value  # pins an int that the tracer made symbolic
        settings += f"{name!r}: {value!r}, "
    return f"{type(row).__name__!r}, {{{settings}}}"


@functools.lru_cache(maxsize=64)
def _row_from(text: str) -> Row | None:
    if not text:
        return None
    kind, settings = ast.literal_eval(text)
    return ROW_TYPES[kind](**settings)
