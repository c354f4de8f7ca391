"""Runs a call, and repeats it without its checks and choices, which take longer than launching the kernel.

They depend only on the settings and on each tensor's type, shape, strides, dtype, device and alignment. A call in which
all of those were seen before gets the same launch. No tensor, address or value is kept.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixed_mla.problem import Launch, Problem, Tensors
from mixed_mla.rows import Row
from mixed_mla.runtime.dispatch import bind_row

MAX_WARM_CALLS = 4096
_OUT = Tensors._fields.index("out")  # the inputs come before it


class Prepared(NamedTuple):
    problem: Problem
    row: Row
    recheck: Callable[[Any, Any], None] | None  # of (kv, kv_scale), for what depends on more than their layouts


class _WarmCall(NamedTuple):
    launch: Launch
    recheck: Callable[[Any, Any], None] | None
    spans: tuple[tuple[int, int], ...]  # (role, bytes from its first element to the end of its last), if out is given
    copies: tuple[tuple[int, torch.dtype | None], ...]  # (role, dtype) of inputs to copy, or with None to leave out
    out_size: tuple[int, ...]
    out_dtype: torch.dtype
    out_bytes: int
    has_lse: bool


warm_calls: dict[Hashable, _WarmCall] = {}


def dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The one way in which checks may copy an input, since warm calls repeat it."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def run_call(
    given: Tensors, settings: Hashable, prepare: Callable[[Tensors, Any], Prepared]
) -> tuple[Tensor, Tensor | None]:
    """The output and LSE. `given` holds the caller's tensors, unchecked; `prepare` may depend on nothing else."""
    key: Hashable
    try:
        key = (
            settings,
            *[t if t is None else (type(t), t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in given],
        )
        warm = warm_calls.get(key)
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor, or not hashable; `prepare` will say which
        key = warm = None
    if warm is None:
        return _run_cold(given, prepare(given, settings), key)
    launch, recheck, spans, copies, size, dtype, out_bytes, has_lse = warm
    if recheck:
        recheck(given.kv, given.kv_scale)
    tensors: list[Any] = list(given)
    out = given.out
    if out is None:
        out = tensors[_OUT] = given.q.new_empty(size, dtype=dtype)
    else:
        _refuse_overlap(given, spans, out_bytes)
    lse = tensors[_OUT + 1] = out.new_empty(size[:-1], dtype=torch.float32) if has_lse else None
    for role, copy_dtype in copies:
        tensors[role] = copy_dtype and dense_copy(tensors[role], copy_dtype)
    launch(Tensors._make(tensors))
    return out, lse


def _run_cold(given: Tensors, prepared: Prepared, key: Hashable) -> tuple[Tensor, Tensor | None]:
    problem, row, recheck = prepared
    ready, out = problem.tensors, problem.tensors.out
    inputs = [(role, t, ready[role]) for role, t in enumerate(given[:_OUT]) if t is not None]
    spans: tuple[tuple[int, int], ...] = ()
    if given.out is not None and out.numel():
        spans = tuple((role, _span_bytes(t)) for role, t, _ in inputs if t.numel())
        _refuse_overlap(given, spans, out.nbytes)
    launch = bind_row(problem, row)
    launch(ready)
    if key is not None:
        copies = tuple(
            (role, None if view is None else view.dtype)
            for role, t, view in inputs
            if view is None or view.data_ptr() != t.data_ptr()
        )
        if len(warm_calls) >= MAX_WARM_CALLS:
            warm_calls.clear()
        has_lse = ready.lse is not None
        warm_calls[key] = _WarmCall(launch, recheck, spans, copies, tuple(out.shape), out.dtype, out.nbytes, has_lse)
    return out, ready.lse


def _span_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _refuse_overlap(given: Any, spans: tuple[tuple[int, int], ...], out_bytes: int) -> None:
    start = given.out.data_ptr()
    for role, span in spans:
        if -out_bytes < start - given[role].data_ptr() < span:
            raise ValueError(f"out must not overlap an input, got one that shares memory with {given._fields[role]}")
