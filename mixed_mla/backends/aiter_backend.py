"""AMD's aiter, on batches whose tensor shapes are those of a uniform one.

aiter's plan depends on the lengths, which the host cannot see without a sync. So aiter never sees the caller's
offsets: it runs on uniform ones, made together with their plan. One Triton launch follows, the guard, which combines
aiter's partials or else redoes a batch that was not uniform.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mixed_mla.backends.views import bind_with_views
from mixed_mla.device import DeviceInfo
from mixed_mla.formats.fp8 import native_fp8_dtype
from mixed_mla.heuristics.defaults import guard_row
from mixed_mla.problem import KEY_WIDTH, VALUE_WIDTH, Launch, Problem, Widths
from mixed_mla.rows import AiterPersistentRow, AiterRow, AiterSplitRow

_AITER_HEADS = 16
_AITER_TILE = 128  # tokens; a non-persistent split must get at least one tile
_AITER_SHORTEST = 2 * _AITER_TILE  # two such splits, and clear of the planner that divides by length // 196
_AITER_MAX_CACHE_BYTES = 2**32  # its offsets have 32 bits
_AITER_KEPT_BYTES = 16 * 2**20  # of plans


class _AiterCalls(NamedTuple):
    sizes: Callable[..., Any]
    plan: Callable[..., None]
    stage1: Callable[..., None]


class _AiterWork(NamedTuple):
    """A persistent plan, in the order in which aiter sizes it. The first tensor holds the addresses of the next two."""

    work_meta_data: torch.Tensor
    work_indptr: torch.Tensor
    work_info_set: torch.Tensor
    reduce_indptr: torch.Tensor
    reduce_final_map: torch.Tensor
    reduce_partial_map: torch.Tensor


class _AiterPlan(NamedTuple):
    """What is kept for one row and uniform shape. Launches only read it."""

    schedule: tuple[Any, ...]  # stage 1's arguments from qo_indptr to work_info_set
    partials: tuple[int, int]  # the first two axes of its partials
    spans: torch.Tensor  # (batch, 2): each sequence's first partial, and how many it has
    splits: int  # of a typical sequence
    nbytes: int


# Never evicted, since a launch in flight or a captured graph may read any of them.
_aiter_plans: dict[tuple[Any, ...], _AiterPlan] = {}


def aiter_unsupported_reason(problem: Problem, row: AiterRow) -> str | None:
    """Why aiter cannot run this problem, or None if it can. For meta tensors it is taken to be installed."""
    tensors, arch, (batch, kv_len, heads, q_len) = problem.tensors, problem.device.arch, problem.shape
    q, kv, fp8 = tensors.q, tensors.kv, native_fp8_dtype(arch)
    if arch not in ("gfx950", "gfx942"):
        return f"it needs a gfx950 or gfx942 GPU, not {arch}"
    if not q.is_meta and isinstance(calls := _aiter_calls(), str):
        return calls
    if kv.dtype is not fp8 and kv.dtype is not torch.bfloat16:
        return f"it reads {fp8} and torch.bfloat16 caches, not {kv.dtype}"
    if problem.kv_layout != "ragged" or tensors.lse is not None or tensors.sinks is not None:
        return "it takes no paged cache and no sinks, and returns no LSE"
    if problem.widths != Widths() or tensors.q_rope is not None or tensors.kv_rope is not None:
        return f"it takes all {KEY_WIDTH} columns in one tensor"
    if heads != _AITER_HEADS or q_len != 1 or q.size(0) != batch:
        return f"it takes {_AITER_HEADS} heads and one query token a sequence"
    if batch == 0 or kv_len < _AITER_SHORTEST or kv.size(0) != batch * kv_len:
        return f"it takes a cache of exactly batch x kv_len tokens, with a kv_len of at least {_AITER_SHORTEST}"
    if q.dtype is not torch.bfloat16 or not q.is_contiguous() or not kv.is_contiguous():
        return "it takes a contiguous cache and contiguous bfloat16 queries"
    if kv.nbytes >= _AITER_MAX_CACHE_BYTES or q.nbytes >= 2**31:
        return "its 32-bit offsets need a cache under 4 GiB and queries under 2 GiB"
    if problem.sm_scale <= 0 or tensors.q_scale is not None:
        return "it takes only a positive number as sm_scale"
    return None


def bind_aiter(problem: Problem, row: AiterRow) -> Launch:
    from mixed_mla.backends.triton_backend import bind_triton
    from mixed_mla.kernels.quantize_q import quantize_queries

    calls: Any = _aiter_calls()
    guard: Callable[..., None] = bind_triton(problem, guard_row(problem), unless_uniform=True)
    key = row, problem.shape, problem.tensors.kv.dtype, problem.tensors.kv.device

    def run(problem: Problem) -> None:
        tensors = problem.tensors
        plan = _aiter_plans.get(key) or _keep_aiter_plan(key, _make_aiter_plan(calls, problem, row), tensors.q.device)
        q, q_scale, kv_scale = tensors.q.view(-1, _AITER_HEADS, KEY_WIDTH), None, tensors.kv_scale
        if row.q_format == "fp8":
            q, q_scale = quantize_queries(q, tensors.kv.dtype)
        if row.kv_format == "fp8" and kv_scale is None:
            kv_scale = q.new_full((1,), problem.kv_scale, dtype=torch.float32)
        pages = tensors.kv.view(-1, 1, 1, KEY_WIDTH)  # with a larger page, aiter attends to its first token only
        out = tensors.out.view(-1, _AITER_HEADS, VALUE_WIDTH)
        means, lses = (out.new_empty(*plan.partials, _AITER_HEADS, n, dtype=torch.float32) for n in (VALUE_WIDTH, 1))
        # The ones are the q length, page size and KV heads. Later versions have another parameter before the scales.
        settings = *plan.schedule, 1, 1, 1, problem.sm_scale
        calls.stage1(q, pages, *settings, means, lses, out, q_scale=q_scale, kv_scale=kv_scale)
        guard(tensors, means, lses, plan.spans, 2 if plan.splits <= 4 else 3 if plan.splits <= 16 else 6)

    return bind_with_views(problem, run)


def _keep_aiter_plan(key: tuple[Any, ...], plan: _AiterPlan, device: torch.device) -> _AiterPlan:
    """Once the room for plans is used up, further shapes are planned on every call."""
    if plan.nbytes + sum(kept.nbytes for kept in list(_aiter_plans.values())) > _AITER_KEPT_BYTES:
        return plan
    _await_device(device)
    return _aiter_plans.setdefault(key, plan)


def _await_device(device: torch.device) -> None:
    """Before what was just made is shared with calls on other queues."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _every_slot(device: torch.device) -> torch.Tensor:
    """All plans take their kv_indices from this, which has 29 MiB."""
    slots = torch.arange(_AITER_MAX_CACHE_BYTES // KEY_WIDTH, dtype=torch.int32, device=device)
    _await_device(device)
    return slots


def _make_aiter_plan(calls: _AiterCalls, problem: Problem, row: AiterRow) -> _AiterPlan:
    kv, (batch, kv_len, *_) = problem.tensors.kv, problem.shape
    qo_indptr = torch.arange(batch + 1, dtype=torch.int32, device=kv.device)
    kv_indices = _every_slot(kv.device)[: batch * kv_len]
    offsets = (qo_indptr, qo_indptr * kv_len, kv_indices, qo_indptr.new_ones(batch))  # the last: kv_last_page_lens
    nbytes = 6 * qo_indptr.nbytes + 8 * 512  # the allocator rounds each tensor up
    # Stage 1 is persistent if it has no num_kv_splits_indptr, and then needs the three tensors that follow that.
    schedule: tuple[Any, ...]
    if isinstance(row, AiterSplitRow):
        splits = min(row.splits, kv_len // _AITER_TILE)
        ends = qo_indptr * splits
        schedule, partials, firsts = (ends, None, None, None), (batch, splits), ends[:-1]
    else:
        work = _plan_aiter_work(calls, offsets, row, kv.dtype, problem.device)
        splits, ends = _typical_splits(row, problem), work.reduce_indptr
        schedule, partials = (None, *work[:3]), (len(work.reduce_partial_map), 1)
        firsts = work.reduce_partial_map[ends[:-1].clamp(max=partials[0] - 1)]  # both planners number them in a row
        nbytes += sum(tensor.nbytes for tensor in work[:3])
    return _AiterPlan((*offsets, *schedule), partials, torch.stack([firsts, ends.diff()], 1), splits, nbytes)


def _typical_splits(row: AiterPersistentRow, problem: Problem) -> int:
    """It only tunes the reduce. The planners cut no finer than 32 tokens and, without fast_mode, 196."""
    batch, kv_len, *_ = problem.shape
    return min(row.splits or kv_len, -(-problem.device.processors // batch), kv_len // (32 if row.fast_mode else 196))


def _plan_aiter_work(
    calls: _AiterCalls,
    offsets: tuple[torch.Tensor, ...],
    row: AiterPersistentRow,
    kv_dtype: torch.dtype,
    device_info: DeviceInfo,
) -> _AiterWork:
    qo_indptr, kv_indptr, _, last_page_lens = offsets
    batch = len(last_page_lens)
    q_dtype = kv_dtype if row.q_format == "fp8" else torch.bfloat16
    # Sizing and planning give these flags opposite precedence, and agree only when exactly one is set.
    planner = {"fast_mode": row.fast_mode, "intra_batch_mode": not row.fast_mode}
    if row.fast_mode:
        splits = row.splits or -1  # no limit
    elif device_info.arch == "gfx942":
        splits = 16  # that planner aims for 16 there, whatever it is told
    else:
        splits = min(row.splits or device_info.processors, -(-device_info.processors // batch))  # it never makes more
    sizes = calls.sizes(
        batch, 1, _AITER_HEADS, q_dtype, kv_dtype, is_sparse=False, num_kv_splits=max(splits, 1), **planner
    )
    work = _AiterWork(*(torch.empty(size, dtype=dtype, device=qo_indptr.device) for size, dtype in sizes))
    calls.plan(
        qo_indptr,
        kv_indptr,
        last_page_lens,
        _AITER_HEADS,
        1,  # KV heads
        True,  # causal
        work.work_meta_data,
        work.work_info_set,  # before work_indptr here, unlike in every other call
        work.work_indptr,
        work.reduce_indptr,
        work.reduce_final_map,
        work.reduce_partial_map,
        page_size=1,
        kv_granularity=16,
        max_seqlen_qo=1,
        uni_seqlen_qo=1,
        max_split_per_batch=splits,
        dtype_q=q_dtype,
        dtype_kv=kv_dtype,
        **planner,
    )
    return work


@functools.cache
def _aiter_calls() -> _AiterCalls | str:
    """aiter's entry points, or why they are absent."""
    try:
        from aiter import get_mla_metadata_info_v1, get_mla_metadata_v1, mla_decode_stage1_asm_fwd
        from aiter.mla import mla_decode_fwd
    except Exception as error:  # noqa: BLE001 (importing aiter probes the GPU, and fails in many ways)
        return f"aiter cannot be imported: {type(error).__name__}: {error}"
    if "page_size" not in inspect.signature(mla_decode_fwd).parameters:  # its operators hide their signatures
        return "the installed aiter is too old; install it from source"
    return _AiterCalls(get_mla_metadata_info_v1, get_mla_metadata_v1, mla_decode_stage1_asm_fwd)
