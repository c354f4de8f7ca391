"""Choosing the row that runs a problem, and running it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mixed_mla.backends.aiter_backend import aiter_objection, run_aiter
from mixed_mla.backends.torch_backend import run_torch
from mixed_mla.device import Machine, machine_of
from mixed_mla.heuristics.defaults import default_row, portable_row
from mixed_mla.problem import Problem, Shape
from mixed_mla.rows import BACKENDS, HopperRow, Row, TorchRow, TritonRow, check_row
from mixed_mla.runtime.workspace import Scratch


class _TritonEntries(NamedTuple):
    objection: Callable[[Problem, Any], str | None]
    run: Callable[..., None]
    bind: Callable[[Problem, Any], Callable[..., None]]


def preferred_backend(machine: Machine) -> str:
    return "torch" if machine.arch == "cpu" else "aiter" if machine.is_amd else "triton"


def resolve_row(problem: Problem, backend: str, listed: Row | None = None, *, forced: bool = False) -> Row:
    """The row that will run: `listed` or the rule's row for `backend`, or else that of the next backend that can.

    A forced backend raises instead of giving way.
    """
    machine = machine_of(problem.q.device)
    reasons: tuple[str, ...] = ()
    for candidate in BACKENDS[BACKENDS.index(backend) :]:
        row = listed or _rule_row(candidate, problem.kv_format, problem.shape, machine)
        objection = row_objection(problem, row)
        if objection and isinstance(row, HopperRow):
            _log_giving_way("the portable loop", (f"the Hopper loop ({objection})",))
            row = _portable_rule_row(problem.kv_format, problem.shape, machine)
            objection = row_objection(problem, row)
        if not objection:
            break
        if forced:
            raise ValueError(f"the {backend} backend was forced but cannot run this call: {objection}")
        reasons += (f"{candidate} ({objection})",)
        listed = None
    if reasons:
        _log_giving_way(row.backend, reasons)
    return row


def require_row(problem: Problem, row: Row) -> Row:
    """Return a row that the caller chose, if it is valid and can run the problem."""
    check_row(row)
    if row.kv_format != problem.kv_format:
        raise ValueError(f"row.kv_format must be {problem.kv_format!r}, like the cache, got {row.kv_format!r}")
    if objection := row_objection(problem, row):
        raise ValueError(f"row {row} cannot run this call: {objection}")
    return row


def row_objection(problem: Problem, row: Row) -> str | None:
    """Why a row cannot run a problem on this machine, or None if it can."""
    if isinstance(row, TorchRow):
        return None
    if isinstance(row, (TritonRow, HopperRow)):
        entries = _triton_entries()
        return entries if isinstance(entries, str) else entries.objection(problem, row)
    machine = machine_of(problem.q.device)
    if objection := aiter_objection(problem, row, machine):
        return objection
    objection = row_objection(problem, _guard_row(problem.kv_format, problem.shape, machine))
    return objection and f"it needs the Triton backend too, and {objection}"


def run_problem(problem: Problem, row: Row, scratch_for: Callable[[torch.device], Scratch]) -> None:
    """Fill the problem's outputs with a row that has no objection to it."""
    out = problem.out
    if out.numel() == 0:
        return
    if isinstance(row, TorchRow):
        return run_torch(problem)
    device = out.device
    if out.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton and aiter launch on the current device
            return run_problem(problem, row, scratch_for)
    entries, scratch = _triton_entries(), scratch_for(device)
    assert not isinstance(entries, str)
    if isinstance(row, (TritonRow, HopperRow)):
        return entries.run(problem, row, scratch)
    # aiter answers for a uniform batch. Only the device can tell whether this one is, and redo it if not.
    machine = machine_of(device)
    run_aiter(problem, row, scratch, machine)
    entries.run(problem, _guard_row(problem.kv_format, problem.shape, machine), scratch, unless_uniform=True)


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
        from mixed_mla.backends.triton_backend import bind_triton, run_triton, triton_objection
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    return _TritonEntries(triton_objection, run_triton, bind_triton)


_rule_row = functools.lru_cache(maxsize=1024)(default_row)
_portable_rule_row = functools.lru_cache(maxsize=1024)(portable_row)


@functools.lru_cache(maxsize=64)
def _guard_row(kv_format: str, shape: Shape, machine: Machine) -> TritonRow:
    return dataclasses.replace(portable_row(kv_format, shape, machine), merge="last")


@functools.lru_cache(maxsize=64)  # so that each line is logged once
def _log_giving_way(backend: str, reasons: tuple[str, ...]) -> None:
    logging.getLogger("mixed_mla").warning("mixed-mla: using %s instead of %s", backend, " or ".join(reasons))
