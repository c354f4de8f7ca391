"""Models of aiter's planners for persistent mode, which give each CU a list of work items."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mixed_mla_cli.emulator.errors import EmulationError
from mixed_mla_cli.emulator.scheduler import COMPUTE_UNITS

_ITEM_COST = 16  # blocks that the fast planner charges for starting a work item, at a page size of 1
_SHORTEST_SPLIT = 196  # tokens, in the other planner
_LONGEST_JOINED_TAIL = 4


class WorkItem(NamedTuple):
    sequence: int
    begin: int  # in the KV indices
    end: int


def require_modelled(**settings: tuple[object, object]) -> None:
    """Each keyword has the value that arrived, and the only one that is modelled."""
    for name, (value, modelled) in settings.items():
        if value != modelled:
            raise EmulationError(f"aiter is emulated only with {name}={modelled}, got {value}")


def plan_by_load(
    kv_indptr: Sequence[int], granularity: int, max_splits: int, page_size: int = 1, units: int = COMPUTE_UNITS
) -> list[list[WorkItem]]:
    """fast_mode: CUs are filled in turn, up to a budget of blocks."""
    spans, item_cost = list(itertools.pairwise(kv_indptr)), -(-_ITEM_COST // page_size)
    shares = units if max_splits < 0 else min(units, max_splits * len(spans))
    total = sum(-(-(end - begin) // granularity) + item_cost for begin, end in spans)
    budget = -(-total // shares) + item_cost
    queues: list[list[WorkItem]] = [[]]
    room = budget
    for sequence, (begin, end) in enumerate(spans):
        while (cost := -(-(end - begin) // granularity) + item_cost) > room:
            if room > item_cost:
                cut = begin + (room - item_cost) * granularity
                queues[-1].append(WorkItem(sequence, begin, cut))
                begin = cut
            queues.append([])
            room = budget
        queues[-1].append(WorkItem(sequence, begin, end))
        room -= cost
    return (queues + [[]] * units)[:units]


def plan_by_sequence(
    kv_indptr: Sequence[int], granularity: int, max_splits: int, units: int = COMPUTE_UNITS
) -> list[list[WorkItem]]:
    """intra_batch_mode: each sequence is split evenly, and the CUs take equal numbers of items."""
    spans, items = list(itertools.pairwise(kv_indptr)), []
    for sequence, (begin, end) in enumerate(spans):
        splits = min((end - begin) // _SHORTEST_SPLIT, -(-units // len(spans)), max_splits)
        if splits < 1:
            raise RuntimeError(
                f"aiter's planner would divide by {splits} splits: it needs {_SHORTEST_SPLIT} tokens a sequence and a "
                f"positive max_split_per_batch, got {end - begin} and {max_splits}"
            )
        step = -(-(end - begin) // (granularity * splits)) * granularity
        cuts = [*range(begin, end - _LONGEST_JOINED_TAIL, step), end]
        items += [WorkItem(sequence, *bounds) for bounds in itertools.pairwise(cuts)]
    each, spare = divmod(len(items), units)
    bounds = [unit * each + min(unit, spare) for unit in range(units + 1)]
    return [items[first:last] for first, last in itertools.pairwise(bounds)]


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
) -> tuple[tuple[int | tuple[int, int], torch.dtype], ...]:
    require_modelled(max_seqlen_qo=(max_seqlen_qo, 1), num_head_qo=(num_head_qo, 16))
    if intra_batch_mode:  # here it outranks fast_mode
        items = partials = batch_size * num_kv_splits
    elif fast_mode:
        items = batch_size + COMPUTE_UNITS - 1
        partials = min(items, 2 * COMPUTE_UNITS - 2)
    else:
        items = partials = batch_size * COMPUTE_UNITS
    sizes = COMPUTE_UNITS + 1, (items, 8), batch_size + 1, (batch_size, 2), partials
    return (2, torch.uint64), *((size, torch.int32) for size in sizes)


def _fill(name: str, buffer: torch.Tensor, values: Sequence[object]) -> None:
    if len(values) > len(buffer):
        raise RuntimeError(f"aiter's planner would write {len(values)} entries to {name}, which has {len(buffer)}")
    if values:
        buffer[: len(values)] = torch.tensor(values)


def get_mla_metadata_v1(
    seqlens_qo_indptr: torch.Tensor,
    seqlens_kv_indptr: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: torch.Tensor,
    work_info_set: torch.Tensor,
    work_indptr: torch.Tensor,
    reduce_indptr: torch.Tensor,
    reduce_final_map: torch.Tensor,
    reduce_partial_map: torch.Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Writes only the entries that aiter writes."""
    kv_indptr = seqlens_kv_indptr.tolist()
    require_modelled(
        heads=(num_heads_per_head_k * num_heads_k, 16),
        q_len=(set(seqlens_qo_indptr.diff().tolist()), {1}),
        topk=(topk, -1),
        fast_mode=(fast_mode or intra_batch_mode, True),
    )
    settings = kv_indptr, kv_granularity, max_split_per_batch
    queues = plan_by_load(*settings, page_size) if fast_mode else plan_by_sequence(*settings)
    records: list[list[int]] = []
    partial_map: list[int] = []
    partial_ends = [0]
    for sequence, group in itertools.groupby(itertools.chain(*queues), lambda item: item.sequence):
        items = list(group)
        is_listed = len(items) > 1 or not fast_mode  # only the fast planner leaves out what needs no reducing
        for _, begin, end in items:
            partial = len(partial_map) if len(items) > 1 else -1
            left = kv_indptr[sequence + 1] - end
            if left and fast_mode and page_size > 1:
                left = (left - 1) * page_size + int(kv_last_page_lens[sequence])
            records.append([sequence, partial, sequence, sequence + 1, begin, end, left, 0])
            partial_map += [partial] * is_listed
        partial_ends.append(len(partial_map))
        if is_listed:
            reduce_final_map[sequence] = torch.tensor([sequence, sequence + 1])
    _fill(
        "work_metadata_ptrs", work_metadata_ptrs.view(torch.int64), [work_indptr.data_ptr(), work_info_set.data_ptr()]
    )
    _fill("work_indptr", work_indptr, [0, *itertools.accumulate(map(len, queues))])
    _fill("work_info_set", work_info_set, records)
    _fill("reduce_partial_map", reduce_partial_map, partial_map)
    reduce_indptr.fill_(len(partial_map))
    _fill("reduce_indptr", reduce_indptr, partial_ends)
