"""Runs a call, and repeats it without its checks and choices, which take longer than launching the kernel.

They depend only on the settings and on each tensor's type, shape, strides, dtype, device and alignment. A call in which
all of those were seen before gets the same launch. No tensor, address or value is kept.

A warm call spends about 4 us here, so this code uses plain tuples where named ones would each cost 0.4 us more.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixed_mla.problem import Problem, Tensors
from mixed_mla.rows import Row
from mixed_mla.runtime.dispatch import bind_row

MAX_WARM_CALLS = 4096  # layers with scales of their own x batch sizes; about 2 KiB each

Inputs = tuple[Any, ...]  # a caller's own tensors, unchecked: the fields of Tensors that come before `out`
Results = tuple[Tensor, Tensor | None]  # the output and LSE


class Prepared(NamedTuple):
    problem: Problem
    row: Row
    recheck: Callable[[Inputs], None] | None  # what depends on more than the layouts, and so is checked on every call


warm_calls: dict[Hashable, Callable[..., Any]] = {}


def find_warm(settings: Hashable, tensors: tuple[Any, ...]) -> tuple[Hashable, Callable[..., Any] | None]:
    """The call's key, and what was remembered under it."""
    try:
        layouts = [
            t if t is None else (type(t), t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors
        ]
        key: Any = settings, *layouts
        return key, warm_calls.get(key)
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor, or not hashable; the checks will say which
        return None, None


def remember_warm(key: Hashable, repeat: Callable[..., Any]) -> None:
    if key is not None:
        if len(warm_calls) >= MAX_WARM_CALLS:
            warm_calls.clear()
        warm_calls[key] = repeat


def dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The one way in which checks may copy an input, since warm calls repeat it."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def run_call(inputs: Inputs, out: Any, settings: Hashable, prepare: Callable[[Tensors, Any], Prepared]) -> Results:
    """`prepare` checks the arguments and chooses the row, and may depend on nothing else."""
    key, repeat = find_warm(settings, inputs if out is None else (*inputs, out))
    if repeat:
        return repeat(inputs, out)
    return _run_cold(inputs, out, prepare(Tensors._make((*inputs, out, None)), settings), key)


def _run_cold(inputs: Inputs, out: Any, prepared: Prepared, key: Hashable) -> Results:
    problem, row, recheck = prepared
    ready = problem.tensors
    spans = _spans_of(inputs) if out is not None and out.numel() else ()
    _refuse_overlap(inputs, spans, ready.out, ready.out.nbytes)
    launch = bind_row(problem, row)
    launch(ready)

    # The inputs that the checks copied, each with its new dtype, or left out, with None.
    copies = [
        (role, None if view is None else view.dtype)
        for role, (given, view) in enumerate(zip(inputs, ready, strict=False))
        if given is not None and (view is None or view.data_ptr() != given.data_ptr())
    ]
    size, dtype, out_bytes = tuple(ready.out.shape), ready.out.dtype, ready.out.nbytes
    is_like_q, lse_size = dtype is ready.q.dtype, None if ready.lse is None else size[:-1]

    def run_warm(inputs: Inputs, out: Any) -> Results:
        if recheck:
            recheck(inputs)
        if out is None:
            out = inputs[0].new_empty(*size) if is_like_q else inputs[0].new_empty(*size, dtype=dtype)
        else:
            _refuse_overlap(inputs, spans, out, out_bytes)
        lse = None if lse_size is None else out.new_empty(*lse_size, dtype=torch.float32)
        tensors: list[Any] = [*inputs, out, lse]
        for role, copy_dtype in copies:
            tensors[role] = copy_dtype and dense_copy(tensors[role], copy_dtype)
        launch(tuple.__new__(Tensors, tensors))
        return out, lse

    remember_warm(key, run_warm)
    return ready.out, ready.lse


def _spans_of(inputs: Inputs) -> tuple[tuple[int, int], ...]:
    """Each input's role, and the bytes from its first element to the end of its last."""
    return tuple(
        (role, t.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))))
        for role, t in enumerate(inputs)
        if t is not None and t.numel()
    )


def _refuse_overlap(inputs: Inputs, spans: tuple[tuple[int, int], ...], out: Tensor, out_bytes: int) -> None:
    start = out.data_ptr()
    for role, span in spans:
        if -out_bytes < start - inputs[role].data_ptr() < span:
            raise ValueError(f"out must not overlap an input, got one that shares memory with {Tensors._fields[role]}")
