"""Attention in plain torch, for machines without a GPU or Triton. It reads the lengths on the host, so it syncs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mixed_mla.backends.views import bind_with_views
from mixed_mla.formats.registry import CACHE_FORMATS
from mixed_mla.problem import Launch, Problem
from mixed_mla.rows import TorchRow

# These bound the working memory, apart from a few integers for each query and each index entry.
_TORCH_STEP_TOKENS = 8192  # gathered at once, over all queries of a step: 18 MiB as float32
_TORCH_STEP_ROWS = 2048  # queries x heads in a step


class _Sequences(NamedTuple):
    kv_lens: Tensor
    valid: Tensor
    slots_of: Callable[[Tensor, Tensor], Tensor]  # (sequences (n, 1), positions (n, tokens)) -> slots (n, tokens)


def torch_unsupported_reason(problem: Problem, row: TorchRow) -> str | None:
    """It computes every problem."""
    return None


def bind_torch(problem: Problem, row: TorchRow) -> Launch:
    return bind_with_views(problem, _run_torch)


def _run_torch(problem: Problem) -> None:
    """Takes queries that see similar numbers of keys together."""
    tensors, (batch, _, heads, _) = problem.tensors, problem.shape
    out = tensors.out.view(-1, heads, problem.widths.latent).zero_()
    lse = out.new_empty(out.shape[:2], dtype=torch.float32) if tensors.lse is None else tensors.lse.view(-1, heads)
    lse.fill_(math.inf if problem.like_flash_mla else -math.inf)

    kv_lens, valid, slots_of = _TORCH_LAYOUTS[problem.kv_layout](problem)
    if tensors.qo_indptr is None:
        q_ends = torch.arange(batch + 1, device=out.device) * (len(out) // batch)
    else:
        q_ends = _as_int64(tensors.qo_indptr).cummax(0).values.clamp(0, len(out))
        as_stated = q_ends == tensors.qo_indptr
        valid = valid & as_stated[:-1] & as_stated[1:]
    queries = torch.arange(int(q_ends[0]), int(q_ends[-1]), device=out.device)
    owners = torch.searchsorted(q_ends, queries, right=True) - 1
    spoiled = queries[~valid[owners]]
    out[spoiled] = math.nan
    lse[spoiled] = math.nan

    # Under the causal mask the last query of a sequence sees all of its keys, and each earlier one sees one fewer.
    seen = ((kv_lens[owners] - (q_ends[owners + 1] - 1 - queries) * problem.causal) * valid[owners]).clamp_(min=0)
    seen, order = seen.sort(descending=True, stable=True)
    queries, owners = queries[order], owners[order]
    lengths = seen[seen > 0].tolist()
    begin = 0
    with torch.autocast(out.device.type, enabled=False):
        while begin < len(lengths):
            count = max(1, min(_TORCH_STEP_TOKENS // lengths[begin], _TORCH_STEP_ROWS // heads, len(lengths) - begin))
            group = slice(begin, begin + count)
            q = _gather_queries(problem, queries[group])
            values, sums = _attend_group(problem, q, slots_of, owners[group, None], seen[group, None], lengths[begin])
            if tensors.sinks is not None:
                values *= (sums - tensors.sinks).sigmoid().unsqueeze(-1)
            out[queries[group]] = values.to(out.dtype)
            lse[queries[group]] = sums
            begin += count


def _as_int64(index: Tensor | None) -> Tensor:
    """What is out of range stays so, and no sum of these overflows."""
    assert index is not None
    return index.long().clamp(-2, 2**31)


def _ragged_sequences(problem: Problem) -> _Sequences:
    offsets = _as_int64(problem.tensors.kv_indptr)
    begin, end = offsets[:-1], offsets[1:]
    valid = (begin >= 0) & (begin <= end) & (end <= len(problem.tensors.kv))
    return _Sequences(end - begin, valid, lambda owners, positions: begin[owners] + positions)


def _listed_sequences(problem: Problem, page_ids: Tensor, begin: Tensor, end: Tensor) -> _Sequences:
    """Sequence i may use the pages `page_ids[begin[i]:end[i]]`."""
    pages, page_size = problem.tensors.kv.shape[:2]
    kv_lens = end - begin if problem.tensors.kv_lens is None else _as_int64(problem.tensors.kv_lens)
    valid = (begin >= 0) & (end <= len(page_ids)) & (kv_lens >= 0) & (kv_lens <= (end - begin) * page_size)
    bad_before = torch.nn.functional.pad(((page_ids < 0) | (page_ids >= pages)).cumsum(0), (1, 0))
    valid &= bad_before[(begin - kv_lens // -page_size) * valid] == bad_before[begin * valid]
    return _Sequences(
        kv_lens,
        valid,
        lambda owners, positions: page_ids[begin[owners] + positions // page_size] * page_size + positions % page_size,
    )


def _page_list_sequences(problem: Problem) -> _Sequences:
    offsets = _as_int64(problem.tensors.kv_indptr)
    return _listed_sequences(problem, _as_int64(problem.tensors.kv_indices), offsets[:-1], offsets[1:])


def _paged_sequences(problem: Problem) -> _Sequences:
    table = _as_int64(problem.tensors.kv_indices)
    begin = torch.arange(len(table), device=table.device) * table.shape[1]
    return _listed_sequences(problem, table.flatten(), begin, begin + table.shape[1])


def _topk_sequences(problem: Problem) -> _Sequences:
    slots, lens = _as_int64(problem.tensors.kv_indices), problem.tensors.kv_lens
    is_outside, k = (slots < 0) | (slots >= problem.tensors.kv.shape[:2].numel()), slots.shape[1]
    is_token = ~is_outside if problem.like_flash_mla else slots != -1
    if lens is not None:
        is_token &= torch.arange(k, device=slots.device) < lens[:, None]
    valid = ~(is_token & is_outside).any(1)
    if lens is not None:
        valid &= (lens >= 0) & (lens <= k)
    tokens_first = slots.gather(1, (~is_token).argsort(dim=1, stable=True))
    return _Sequences(is_token.sum(1), valid, lambda owners, positions: tokens_first[owners, positions])


_TORCH_LAYOUTS = {
    "ragged": _ragged_sequences,
    "page_list": _page_list_sequences,
    "paged": _paged_sequences,
    "topk": _topk_sequences,
}


def _attend_group(
    problem: Problem,
    q: Tensor,
    slots_of: Callable[[Tensor, Tensor], Tensor],
    owners: Tensor,
    seen: Tensor,
    longest: int,
) -> tuple[Tensor, Tensor]:
    """The float32 output and LSE of queries that each see at least one key, by an online softmax."""
    latent, q_scale = problem.widths.latent, problem.tensors.q_scale
    sm_scale = problem.sm_scale if q_scale is None else q_scale.reshape(()) * problem.sm_scale
    row_max = q.new_full((*q.shape[:2], 1), -math.inf)
    row_sum = torch.zeros_like(row_max)
    acc = q.new_zeros((*q.shape[:2], latent))
    for start in range(0, longest, _TORCH_STEP_TOKENS):
        positions = torch.arange(start, min(start + _TORCH_STEP_TOKENS, longest), device=q.device)
        # Past its end a query reads its last key again, at zero weight, so that dead slots are never touched.
        keys = _gather_keys(problem, slots_of(owners, torch.minimum(positions, seen - 1)))
        scores = (q @ keys.mT).mul_(sm_scale).masked_fill_(positions >= seen[:, None], -math.inf)
        old_max, row_max = row_max, torch.maximum(row_max, scores.amax(-1, keepdim=True))
        p, alpha = scores.sub_(row_max).exp_(), (old_max - row_max).exp_()
        row_sum = row_sum * alpha + p.sum(-1, keepdim=True)
        acc = acc * alpha + p @ keys[..., :latent]
    return acc / row_sum, (row_max + row_sum.log()).squeeze(-1)


def _gather_rows(whole: Tensor, rope: Tensor | None, index: tuple[Tensor, ...]) -> Tensor:
    # Not every build can index FP8.
    parts = [
        (part.view(torch.uint8) if part.itemsize == 1 else part)[index] for part in (whole, rope) if part is not None
    ]
    return (parts[0] if rope is None else torch.cat(parts, -1)).view(whole.dtype)


def _gather_queries(problem: Problem, queries: Tensor) -> Tensor:
    q = problem.tensors.q
    index = (queries,) if q.ndim == 3 else (queries // q.shape[1], queries % q.shape[1])
    return _gather_rows(q, problem.tensors.q_rope, index).float()


def _gather_keys(problem: Problem, slots: Tensor) -> Tensor:
    """Float32 (queries, tokens, columns)."""
    tensors, cache_format = problem.tensors, CACHE_FORMATS[problem.kv_format]
    page_size, scale = tensors.kv.shape[1], tensors.kv_scale
    rows = _gather_rows(tensors.kv, tensors.kv_rope, (slots // page_size, slots % page_size))
    if cache_format.scale_block and scale is not None:
        scale = scale[:, : cache_format.scale_bytes(problem.widths)][slots]
    keys = cache_format.dequantize(rows, scale, torch.float32)
    return keys if problem.kv_scale == 1 else keys.mul_(problem.kv_scale)
