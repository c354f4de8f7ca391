"""AMD's aiter, on batches whose tensor shapes are those of a uniform one.

aiter's plan depends on the lengths, which the host cannot see without a sync. So aiter never sees the caller's
offsets: it runs on uniform ones, made together with their plan, and dispatch has Triton redo any other batch.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mixed_mla.device import DeviceInfo
from mixed_mla.formats.codecs import native_fp8_dtype
from mixed_mla.problem import KEY_WIDTH, VALUE_WIDTH, Problem, Shape
from mixed_mla.rows import AiterPersistentRow, AiterRow, AiterSplitRow
from mixed_mla.runtime.workspace import Workspace

_AITER_HEADS = 16
_AITER_TILE = 128  # tokens; a non-persistent split must get at least one tile
_AITER_SHORTEST = 2 * _AITER_TILE  # two such splits, and clear of the planner that divides by length // 196
_AITER_MAX_PLANS = 16  # for each scratch


class _AiterCalls(NamedTuple):
    sizes: Callable[..., Any]
    plan: Callable[..., None]
    stage1: Callable[..., None]
    reduce: Callable[..., None]
    decode: Callable[..., Any]


class _AiterWork(NamedTuple):
    """A persistent plan, in the order in which aiter sizes it. The first tensor holds the addresses of the next two."""

    work_meta_data: torch.Tensor
    work_indptr: torch.Tensor
    work_info_set: torch.Tensor
    reduce_indptr: torch.Tensor
    reduce_final_map: torch.Tensor
    reduce_partial_map: torch.Tensor


@dataclass(frozen=True)
class _AiterPlan:
    """What is kept for one row and uniform shape. No call reads a value that another left in its buffers."""

    quantize_q: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None
    attend: Callable[..., None]  # (q, kv, out, sm_scale, q_scale=, kv_scale=)


# Plans own buffers that launches write, so each belongs to one scratch, whose launches never overlap.
_aiter_plans: weakref.WeakKeyDictionary[Workspace, dict[tuple[AiterRow, Shape], _AiterPlan]] = (
    weakref.WeakKeyDictionary()
)


def aiter_unsupported_reason(problem: Problem, row: AiterRow, device_info: DeviceInfo) -> str | None:
    """Why aiter cannot run this problem, or None if it can."""
    if device_info.arch not in ("gfx950", "gfx942"):
        return f"it needs a gfx950 or gfx942 GPU, not {device_info.arch}"
    if isinstance(calls := _aiter_calls(), str):
        return calls
    q, kv, (batch, kv_len, heads, q_len) = problem.q, problem.kv, problem.shape
    fp8 = native_fp8_dtype(device_info.arch)
    if kv.dtype is not fp8 and kv.dtype is not torch.bfloat16:
        return f"it reads {fp8} and torch.bfloat16 caches, not {kv.dtype}"
    if problem.block_table is not None or problem.lse is not None:
        return "it takes no paged cache and returns no LSE"
    if heads != _AITER_HEADS or q_len != 1 or q.size(0) != batch:
        return f"it takes {_AITER_HEADS} heads and one query token a sequence"
    if batch == 0 or kv_len < _AITER_SHORTEST or kv.size(0) != batch * kv_len:
        return f"it takes a cache of exactly batch x kv_len tokens, with a kv_len of at least {_AITER_SHORTEST}"
    if q.dtype is not torch.bfloat16 or not q.is_contiguous() or q.data_ptr() % 16 or not kv.is_contiguous():
        return "it takes a contiguous cache and contiguous, aligned bfloat16 queries"
    if kv.nbytes >= 2**32 or q.nbytes >= 2**31:
        return "its 32-bit offsets need a cache under 4 GiB and queries under 2 GiB"
    if problem.sm_scale <= 0:
        return "it takes only a positive sm_scale"
    return None


def run_aiter(problem: Problem, row: AiterRow, workspace: Workspace, device_info: DeviceInfo) -> None:
    """Fill `problem.out` as if every sequence had `problem.shape.kv_len` tokens."""
    plans, key = _aiter_plans.setdefault(workspace, {}), (row, problem.shape)
    plan = plans.pop(key) if key in plans else _make_aiter_plan(problem, row, workspace, device_info)
    plans[key] = plan  # the dict is in order of use
    if len(plans) > _AITER_MAX_PLANS:
        del plans[next(iter(plans))]
    q, q_scale = plan.quantize_q(problem.q) if plan.quantize_q else (problem.q, None)
    pages = problem.kv.view(-1, 1, 1, KEY_WIDTH)  # with a larger page, aiter attends to its first token only
    plan.attend(q, pages, problem.out, problem.sm_scale, q_scale=q_scale, kv_scale=problem.kv_scale)


def _make_aiter_plan(problem: Problem, row: AiterRow, workspace: Workspace, device_info: DeviceInfo) -> _AiterPlan:
    from mixed_mla.kernels.quantize_q import QueryQuantizer

    calls = _aiter_calls()
    assert not isinstance(calls, str)
    batch, kv_len = problem.shape[:2]
    qo_indptr = torch.arange(batch + 1, dtype=torch.int32, device=problem.q.device)
    kv_indices = torch.arange(batch * kv_len, dtype=torch.int32, device=problem.q.device)
    offsets = (qo_indptr, qo_indptr * kv_len, kv_indices, qo_indptr.new_ones(batch))  # the last: kv_last_page_lens
    quantize_q = QueryQuantizer(problem.q, problem.kv.dtype) if row.q_format == "fp8" else None
    if isinstance(row, AiterSplitRow):
        return _AiterPlan(quantize_q, _split_attention(calls, offsets, min(row.splits, kv_len // _AITER_TILE)))
    work = _plan_aiter_work(calls, offsets, row, problem.kv.dtype, device_info)
    return _AiterPlan(quantize_q, _persistent_attention(calls, offsets, work, workspace))


def _split_attention(calls: _AiterCalls, offsets: tuple[torch.Tensor, ...], splits: int) -> Callable[..., None]:
    """Non-persistent mode, whose merge only `mla_decode_fwd` can launch."""
    options = {"page_size": 1, "nhead_kv": 1, "num_kv_splits": splits, "num_kv_splits_indptr": offsets[0] * splits}

    def attend(q: torch.Tensor, kv: torch.Tensor, out: torch.Tensor, sm_scale: float, **scales: Any) -> None:
        calls.decode(q, kv, out, *offsets, 1, sm_scale=sm_scale, **options, **scales)

    return attend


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


def _persistent_attention(
    calls: _AiterCalls, offsets: tuple[torch.Tensor, ...], work: _AiterWork, workspace: Workspace
) -> Callable[..., None]:
    """Persistent mode by its two launches, since `mla_decode_fwd` would allocate the partial results on each call."""
    rows = len(work.reduce_partial_map) * _AITER_HEADS
    floats = rows * (VALUE_WIDTH + 1)
    # The Triton kernel's room for partial results is idle until aiter is done, so plans share it where it suffices.
    room = workspace.parts.view(-1) if workspace.parts.numel() >= floats else workspace.parts.new_empty(floats)
    parts = room[: rows * VALUE_WIDTH].view(-1, 1, _AITER_HEADS, VALUE_WIDTH)
    parts_lse = room[rows * VALUE_WIDTH : floats].view(-1, 1, _AITER_HEADS, 1)
    # No num_kv_splits_indptr, which selects this mode; the plan; then q length, page size and KV heads.
    schedule = (*offsets, None, work.work_meta_data, work.work_indptr, work.work_info_set, 1, 1, 1)
    merges = (work.reduce_indptr, work.reduce_final_map, work.reduce_partial_map)

    def attend(q: torch.Tensor, kv: torch.Tensor, out: torch.Tensor, sm_scale: float, **scales: Any) -> None:
        calls.stage1(q, kv, *schedule, sm_scale, parts, parts_lse, out, **scales)
        calls.reduce(parts, parts_lse, *merges, 1, final_output=out)

    return attend


@functools.cache
def _aiter_calls() -> _AiterCalls | str:
    """aiter's entry points, or why they are absent."""
    try:
        from aiter import get_mla_metadata_info_v1, get_mla_metadata_v1, mla_decode_stage1_asm_fwd, mla_reduce_v1
        from aiter.mla import mla_decode_fwd

        # aiter's wrappers hide their signatures, but each is registered as a torch operator with a schema.
        reduce_parameters = [argument.name for argument in torch.ops.aiter.mla_reduce_v1.default._schema.arguments]
    except Exception as error:  # noqa: BLE001 (importing aiter probes the GPU, and fails in many ways)
        return f"aiter cannot be imported: {type(error).__name__}: {error}"
    if "page_size" not in inspect.signature(mla_decode_fwd).parameters:
        return "the installed aiter is too old; install it from source"
    newer = {"num_kv_splits": 0} if "num_kv_splits" in reduce_parameters else {}  # 0 stands for the number of CUs
    reduce = functools.partial(mla_reduce_v1, **newer)
    return _AiterCalls(get_mla_metadata_info_v1, get_mla_metadata_v1, mla_decode_stage1_asm_fwd, reduce, mla_decode_fwd)
