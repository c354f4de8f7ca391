"""Repeats a call without repeating its checks and choices, which take longer than launching the kernel.

They depend only on the settings and on each tensor's shape, strides, dtype, device and alignment. A call in which all
of those were seen before gets the same launch. No tensor, address or value is kept.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from mixed_mla.problem import Problem
from mixed_mla.rows import Row
from mixed_mla.runtime.dispatch import bind_problem, run_problem
from mixed_mla.runtime.workspace import Workspace

MAX_WARM_CALLS = 1024


class _WarmCall(NamedTuple):
    launch: Callable[..., None]
    device: torch.device
    out_size: tuple[int, ...]
    has_lse: bool


warm_calls: dict[Hashable, _WarmCall] = {}


def run_call(
    tensors: tuple[Any, ...],
    settings: tuple[Any, ...],
    prepare: Callable[[], tuple[Problem, Row]],
    workspace_for: Callable[[torch.device], Workspace],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The output and LSE. `prepare` checks the arguments and chooses the row, and may depend on nothing else.

    `tensors` is unchecked: (q, kv, kv_scale, qo_indptr or block_table, kv_indptr or kv_lens, out).
    """
    key: Hashable
    try:
        key = (
            settings,
            *[t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in tensors],
        )
        warm = warm_calls.get(key)
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor, or not hashable; `prepare` will say which
        key = warm = None
    if warm is None or (warm.device.index is not None and warm.device.index != torch.cuda.current_device()):
        problem, row = prepare()
        run_problem(problem, row, workspace_for)
        if key and not warm and (launch := bind_problem(problem, row)):
            if len(warm_calls) >= MAX_WARM_CALLS:
                warm_calls.clear()
            warm_calls[key] = _WarmCall(launch, problem.out.device, tuple(problem.out.shape), problem.lse is not None)
        return problem.out, problem.lse
    q, kv, kv_scale, first_index, second_index, out = tensors
    if out is None:
        out = q.new_empty(*warm.out_size)
    lse = q.new_empty(warm.out_size[:-1], dtype=torch.float32) if warm.has_lse else None
    warm.launch(q, kv, kv_scale, first_index, second_index, out, lse, workspace_for(warm.device))
    return out, lse
