"""Attention in plain torch, for machines without a GPU or Triton. It reads the lengths on the host, so it syncs."""

import math

import torch

from mixed_mla.formats.codecs import MX_SCALES, dequantize_slots
from mixed_mla.problem import KEY_WIDTH, VALUE_WIDTH, Problem

# These bound the working memory, apart from a few integers for each query and each entry of the block table.
_TORCH_STEP_TOKENS = 8192  # gathered at once, over all queries of a step: 18 MiB as float32
_TORCH_STEP_ROWS = 2048  # queries x heads in a step


@torch.no_grad()
def run_torch(problem: Problem) -> None:
    """Fill the problem's outputs, taking queries that see similar numbers of keys together."""
    heads = problem.shape.heads
    out = problem.out.view(-1, heads, VALUE_WIDTH).zero_()
    lse = out.new_empty(out.shape[:2], dtype=torch.float32) if problem.lse is None else problem.lse.view(-1, heads)
    lse.fill_(-math.inf)

    q_ends, kv_lens, valid = _ragged_sequences(problem) if problem.block_table is None else _paged_sequences(problem)
    queries = torch.arange(int(q_ends[0]), int(q_ends[-1]), device=out.device)
    owners = torch.searchsorted(q_ends, queries, right=True) - 1
    spoiled = queries[~valid[owners]]
    out[spoiled] = math.nan
    lse[spoiled] = math.nan

    # The last query of a sequence sees all of its keys, and each earlier one sees one fewer.
    seen = ((kv_lens[owners] - (q_ends[owners + 1] - 1 - queries)) * valid[owners]).clamp_(min=0)
    seen, order = seen.sort(descending=True, stable=True)
    queries, owners = queries[order], owners[order]
    lengths = seen[seen > 0].tolist()
    begin = 0
    with torch.autocast(out.device.type, enabled=False):
        while begin < len(lengths):
            count = max(1, min(_TORCH_STEP_TOKENS // lengths[begin], _TORCH_STEP_ROWS // heads, len(lengths) - begin))
            group = slice(begin, begin + count)
            values, sums = _attend_group(problem, queries[group], owners[group], seen[group], lengths[begin])
            out[queries[group]] = values.to(out.dtype)
            lse[queries[group]] = sums
            begin += count


def _ragged_sequences(problem: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The bounds of the queries that each sequence owns, its number of keys, and whether it is valid."""
    assert problem.qo_indptr is not None and problem.kv_indptr is not None
    qo, kv = problem.qo_indptr.long(), problem.kv_indptr.long()
    q_ends = qo.cummax(0).values.clamp(0, len(problem.q))
    as_stated = q_ends == qo
    valid = as_stated[:-1] & as_stated[1:] & (kv[:-1] >= 0) & (kv[:-1] <= kv[1:]) & (kv[1:] <= len(problem.kv))
    return q_ends, kv.diff(), valid


def _paged_sequences(problem: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As `_ragged_sequences`."""
    assert problem.block_table is not None and problem.kv_lens is not None
    table, kv_lens = problem.block_table, problem.kv_lens.long()
    pages, page_size = problem.kv.shape[:2]
    batch, width = table.shape
    in_use = torch.arange(width, device=table.device) * page_size < kv_lens[:, None]
    valid = (kv_lens >= 0) & (kv_lens <= width * page_size) & ~(in_use & ((table < 0) | (table >= pages))).any(1)
    return torch.arange(batch + 1, device=table.device) * problem.q.size(1), kv_lens, valid


def _attend_group(
    problem: Problem, queries: torch.Tensor, owners: torch.Tensor, seen: torch.Tensor, longest: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 output and LSE of queries that each see at least one key, by a running softmax."""
    q = problem.q
    q = (q[queries] if problem.block_table is None else q[owners, queries % q.size(1)]).float()
    peak = q.new_full((*q.shape[:2], 1), -math.inf)
    total = torch.zeros_like(peak)
    values = q.new_zeros((*q.shape[:2], VALUE_WIDTH))
    for start in range(0, longest, _TORCH_STEP_TOKENS):
        positions = torch.arange(start, min(start + _TORCH_STEP_TOKENS, longest), device=q.device)
        # Past its end a query reads its last key again, at zero weight, so that dead slots are never touched.
        keys = _gather_keys(problem, owners, torch.minimum(positions, seen[:, None] - 1))
        scores = (q @ keys.mT).mul_(problem.sm_scale).masked_fill_(positions >= seen[:, None, None], -math.inf)
        old_peak, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, fade = scores.sub_(peak).exp_(), (old_peak - peak).exp_()
        total = total * fade + weights.sum(-1, keepdim=True)
        values = values * fade + weights @ keys[..., :VALUE_WIDTH]
    return values / total, (peak + total.log()).squeeze(-1)


def _gather_keys(problem: Problem, owners: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Float32 (queries, tokens, 576): the tokens at `positions` of each query's sequence."""
    cache, scale = problem.kv, problem.kv_scale
    words = cache.view(torch.uint8) if cache.itemsize == 1 else cache  # not every build can index FP8 and FP4
    if problem.block_table is None:
        assert problem.kv_indptr is not None
        slots = problem.kv_indptr[owners, None] + positions
        stored = words[slots, 0]
    else:
        page_size = cache.size(1)
        pages, offsets = problem.block_table[owners[:, None], positions // page_size].long(), positions % page_size
        slots = pages * page_size + offsets
        stored = words[pages, offsets, 0]
    if problem.kv_format == "mxfp4" and scale is not None:
        scale = scale.view(torch.uint8)[:, :MX_SCALES][slots]
    return dequantize_slots(stored.view(cache.dtype), scale, torch.float32).view(*slots.shape, KEY_WIDTH)
