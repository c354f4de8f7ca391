"""Choosing the row that runs a problem, and binding it."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mixed_mla.backends.aiter_backend import aiter_unsupported_reason, bind_aiter
from mixed_mla.backends.torch_backend import bind_torch, torch_unsupported_reason
from mixed_mla.device import DeviceInfo
from mixed_mla.heuristics.defaults import default_row, guard_row
from mixed_mla.heuristics.portable import portable_row_for
from mixed_mla.problem import Launch, Problem, Tensors, Widths
from mixed_mla.rows import BACKENDS, Row, check_row


class Backend(NamedTuple):
    unsupported_reason: Callable[[Problem, Any], str | None]
    bind: Callable[[Problem, Any], Launch]


def select_row(
    problem: Problem, listed: Row | None = None, forced: str | None = None, *, is_serving: bool = False
) -> Row:
    """The row that will run: `listed` if it suits the call, or the heuristic's, or else the first fallback that can.

    A `forced` backend raises instead of falling back to another. `is_serving` is for library calls: they take a row of
    5% error only with math="fp8", and aiter only if it is listed, since its plan fits one length.
    """
    if listed and not _suits(listed, problem, forced, is_serving):
        listed = None
    first = forced or (listed.backend if listed else preferred_backend(problem.device, is_serving))
    reasons: list[str] = []
    for backend in [first] if forced else BACKENDS[BACKENDS.index(first) :]:
        row = listed if listed and backend == first else default_row(backend, problem)
        reason = unsupported_reason(problem, row)
        if reason and backend == "triton" and row != (portable := portable_row_for(problem)):
            reasons.append(f"{type(row).__name__} ({reason})")
            row, reason = portable, unsupported_reason(problem, portable)
        if not reason:
            if reasons:
                _log_fallback("the portable loop" if backend == first else backend, " or ".join(reasons))
            return row
        reasons.append(f"{backend} ({reason})")
    raise ValueError(f"the {forced} backend was forced but cannot run this call: {reason}")


def _suits(listed: Row, problem: Problem, forced: str | None, is_serving: bool) -> bool:
    return (
        listed.kv_format == problem.kv_format
        and forced in (None, listed.backend)
        and problem.widths == Widths()
        and problem.kv_layout != "topk"
        and (not is_serving or problem.math == "fp8" or listed.error_bound <= 0.005)
    )


def preferred_backend(device: DeviceInfo, is_serving: bool = False) -> str:
    return "torch" if device.arch == "cpu" else "aiter" if device.is_amd and not is_serving else "triton"


def require_row(problem: Problem, row: Row) -> Row:
    """Return a row that the caller chose, if it is valid and can run the problem."""
    check_row(row)
    if reason := unsupported_reason(problem, row):
        raise ValueError(f"row {row} cannot run this call: {reason}")
    return row


def unsupported_reason(problem: Problem, row: Row) -> str | None:
    """Why a row cannot run a problem, or None if it can."""
    backend = _backend_named(row.backend)
    if isinstance(backend, str):
        return backend
    reason = backend.unsupported_reason(problem, row)
    if not reason and row.backend == "aiter" and (reason := unsupported_reason(problem, guard_row(problem))):
        return f"it needs the Triton backend too, and {reason}"
    return reason


def bind_row(problem: Problem, row: Row) -> Launch:
    """The launch of a row that supports the problem."""
    out = problem.tensors.out
    if out.numel() == 0:
        return lambda tensors: None
    if not out.is_cuda or torch.cuda.device_count() == 1:
        return _bind_here(problem, row)
    index = out.device.index
    with torch.cuda.device(index):  # Triton and aiter load and launch on the current device
        launch = _bind_here(problem, row)

    def launch_on_its_device(tensors: Tensors) -> None:
        if torch.cuda.current_device() == index:
            return launch(tensors)
        with torch.cuda.device(index):
            launch(tensors)

    return launch_on_its_device


def _bind_here(problem: Problem, row: Row) -> Launch:
    backend = _backend_named(row.backend)
    assert not isinstance(backend, str)
    return backend.bind(problem, row)


def _backend_named(name: str) -> Backend | str:
    """A backend, or why it is absent."""
    if name == "aiter":
        return Backend(aiter_unsupported_reason, bind_aiter)
    if name == "torch":
        return Backend(torch_unsupported_reason, bind_torch)
    try:
        from mixed_mla.backends.triton_backend import bind_triton, triton_unsupported_reason
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    return Backend(triton_unsupported_reason, bind_triton)


@functools.lru_cache(maxsize=64)  # so that each line is logged once
def _log_fallback(used: str, reasons: str) -> None:
    logging.getLogger("mixed_mla").warning("mixed-mla: using %s instead of %s", used, reasons)
