"""Joining the results of attention over disjoint sets of keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.checks import FLOAT_DTYPES, bad_argument, is_plain_tensor, is_wrapper
from mixed_mla.api.quantize import cache_kernels

_MAX_SEPARATE = 8  # states that the kernel reads where they lie; more are stacked first, as each count is a variant
_MAX_KERNEL_WIDTH = 1024


def merge_states(outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and LSE of attention over all keys, from those over disjoint parts of them.

    Args:
        outs: a sequence of (..., width) tensors in bfloat16, float16 or float32, or one tensor (parts, ..., width).
        lses: the same, in float32 and without the last axis. A part whose LSE is infinite has no keys, and its output
            is ignored.
    """
    if isinstance(outs, Tensor) and isinstance(lses, Tensor):
        stacks = [outs], [lses]
    else:
        stacks = _as_stacks(outs, "outs"), _as_stacks(lses, "lses")
    if torch.compiler.is_compiling() or any(map(is_wrapper, stacks[0] + stacks[1])):
        return _merge_op([t.detach() for t in stacks[0]], [t.detach() for t in stacks[1]])
    with torch.no_grad():
        return _merge(*stacks)


def _as_stacks(parts: Any, name: str) -> list[Tensor]:
    """Each part as a stack of one."""
    if not (isinstance(parts, (Tensor, tuple, list)) and all(isinstance(part, Tensor) for part in parts)):
        raise TypeError(f"{name} must be a tensor or a sequence of tensors, got {type(parts).__name__}")
    return [part.unsqueeze(0) for part in parts]


def _empty_state(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape[1:]), outs[0].new_empty(outs[0].shape[1:-1], dtype=torch.float32)


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    _check_stacks(outs, lses)
    out, lse = _empty_state(outs, lses)
    kernels = cache_kernels(out.device) if out.numel() and out.shape[-1] <= _MAX_KERNEL_WIDTH else None
    if kernels:
        if len(outs) > _MAX_SEPARATE:
            outs, lses = [torch.cat(outs)], [torch.cat(lses)]
        kernels.launch_merge([t.contiguous() for t in outs], [t.contiguous() for t in lses], out, lse)
        return out, lse
    part_lses = torch.cat(lses)
    is_empty = part_lses.isinf()
    lse.copy_(part_lses.masked_fill_(is_empty, -math.inf).logsumexp(0))
    weighted = torch.cat(outs) * (part_lses - lse).exp().unsqueeze(-1)
    return out.copy_(weighted.masked_fill_(is_empty.unsqueeze(-1), 0).sum(0)), lse


def _check_stacks(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must hold as many parts, and at least one, got {len(outs)} and {len(lses)}")
    first = outs[0]
    if not (is_plain_tensor(first, FLOAT_DTYPES[:3]) and first.ndim > 1 and len(first)):
        raise bad_argument("outs", "bfloat16, float16 or float32 (parts, ..., width), with at least one part", first)
    for name, stacks, dtype, size in (
        ("outs", outs, first.dtype, first.shape),
        ("lses", lses, torch.float32, first.shape[:-1]),
    ):
        for stack in stacks:
            if not (is_plain_tensor(stack, (dtype,), first.device) and stack.shape == size):
                wanted = f"of {dtype} parts {tuple(size[1:])} on {first.device}, one for each of outs"
                raise bad_argument(name, wanted, stack[0] if stack.shape[:1] == size[:1] == (1,) else stack)


_merge_op = torch.library.custom_op("mixed_mla::merge_states", _merge, mutates_args=())
_merge_op.register_fake(_empty_state)
