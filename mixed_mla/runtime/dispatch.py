"""Choosing the row that runs a problem, and running it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mixed_mla.backends.aiter_backend import aiter_unsupported_reason, run_aiter
from mixed_mla.backends.torch_backend import run_torch
from mixed_mla.device import DeviceInfo, describe_device
from mixed_mla.heuristics.defaults import default_row, portable_row
from mixed_mla.problem import Problem, Shape
from mixed_mla.rows import BACKENDS, HopperRow, Row, TorchRow, TritonRow, check_row
from mixed_mla.runtime.workspace import Workspace


class _TritonEntries(NamedTuple):
    reason: Callable[[Problem, Any], str | None]
    run: Callable[..., None]
    bind: Callable[[Problem, Any], Callable[..., None]]


def preferred_backend(device_info: DeviceInfo) -> str:
    return "torch" if device_info.arch == "cpu" else "aiter" if device_info.is_amd else "triton"


def resolve_row(problem: Problem, backend: str, listed: Row | None = None, *, forced: bool = False) -> Row:
    """The row that will run: `listed` or the rule's row for `backend`, or else that of the next backend that can.

    A forced backend raises instead of giving way.
    """
    device_info = describe_device(problem.q.device)
    reasons: tuple[str, ...] = ()
    for candidate in BACKENDS[BACKENDS.index(backend) :]:
        row = listed or _heuristic_row(candidate, problem.kv_format, problem.shape, device_info)
        reason = unsupported_reason(problem, row)
        if reason and isinstance(row, HopperRow):
            _log_fallback("the portable loop", (f"the Hopper loop ({reason})",))
            row = _portable_heuristic_row(problem.kv_format, problem.shape, device_info)
            reason = unsupported_reason(problem, row)
        if not reason:
            break
        if forced:
            raise ValueError(f"the {backend} backend was forced but cannot run this call: {reason}")
        reasons += (f"{candidate} ({reason})",)
        listed = None
    if reasons:
        _log_fallback(row.backend, reasons)
    return row


def require_row(problem: Problem, row: Row) -> Row:
    """Return a row that the caller chose, if it is valid and can run the problem."""
    check_row(row)
    if row.kv_format != problem.kv_format:
        raise ValueError(f"row.kv_format must be {problem.kv_format!r}, like the cache, got {row.kv_format!r}")
    if reason := unsupported_reason(problem, row):
        raise ValueError(f"row {row} cannot run this call: {reason}")
    return row


def unsupported_reason(problem: Problem, row: Row) -> str | None:
    """Why a row cannot run a problem on this machine, or None if it can."""
    if isinstance(row, TorchRow):
        return None
    if isinstance(row, (TritonRow, HopperRow)):
        entries = _triton_entries()
        return entries if isinstance(entries, str) else entries.reason(problem, row)
    device_info = describe_device(problem.q.device)
    if reason := aiter_unsupported_reason(problem, row, device_info):
        return reason
    reason = unsupported_reason(problem, _guard_row(problem.kv_format, problem.shape, device_info))
    return reason and f"it needs the Triton backend too, and {reason}"


def run_problem(problem: Problem, row: Row, workspace_for: Callable[[torch.device], Workspace]) -> None:
    """Fill the problem's outputs with a row that has no objection to it."""
    out = problem.out
    if out.numel() == 0:
        return
    if isinstance(row, TorchRow):
        return run_torch(problem)
    device = out.device
    if out.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton and aiter launch on the current device
            return run_problem(problem, row, workspace_for)
    entries, workspace = _triton_entries(), workspace_for(device)
    assert not isinstance(entries, str)
    if isinstance(row, (TritonRow, HopperRow)):
        return entries.run(problem, row, workspace)
    # aiter answers for a uniform batch. Only the device can tell whether this one is, and redo it if not.
    device_info = describe_device(device)
    run_aiter(problem, row, workspace, device_info)
    entries.run(problem, _guard_row(problem.kv_format, problem.shape, device_info), workspace, unless_uniform=True)


def bind_problem(problem: Problem, row: Row) -> Callable[..., None] | None:
    """For a Triton row that has just run, its launch for other tensors of the same layout."""
    if not isinstance(row, (TritonRow, HopperRow)) or problem.out.numel() == 0:
        return None
    entries = _triton_entries()
    assert not isinstance(entries, str)
    return entries.bind(problem, row)


@functools.cache
def _triton_entries() -> _TritonEntries | str:
    """The Triton backend, or why it is absent."""
    try:
        from mixed_mla.backends.triton_backend import bind_triton, run_triton, triton_unsupported_reason
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    return _TritonEntries(triton_unsupported_reason, run_triton, bind_triton)


_heuristic_row = functools.lru_cache(maxsize=1024)(default_row)
_portable_heuristic_row = functools.lru_cache(maxsize=1024)(portable_row)


@functools.lru_cache(maxsize=64)
def _guard_row(kv_format: str, shape: Shape, device_info: DeviceInfo) -> TritonRow:
    return dataclasses.replace(portable_row(kv_format, shape, device_info), merge="last")


@functools.lru_cache(maxsize=64)  # so that each line is logged once
def _log_fallback(backend: str, reasons: tuple[str, ...]) -> None:
    logging.getLogger("mixed_mla").warning("mixed-mla: using %s instead of %s", backend, " or ".join(reasons))
