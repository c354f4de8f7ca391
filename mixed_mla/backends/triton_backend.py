"""Launches the Triton kernels."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton

from mixed_mla.backends.triton_trial import trial_failure
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.kernels.common.workspace import workspace_bytes
from mixed_mla.kernels.compiling import compile_variant
from mixed_mla.kernels.planning import Plan, main_loop_of, plan_launches, scalar_params
from mixed_mla.kernels.portable.guard import GuardVariant
from mixed_mla.problem import Launch, Problem, Tensors
from mixed_mla.rows import Row

_POINTER_FIELDS = (*Tensors._fields, "workspace")
assert KernelParams._fields[: len(_POINTER_FIELDS)] == _POINTER_FIELDS

_trial_failures: dict[Variant, str | None] = {}


def triton_unsupported_reason(problem: Problem, row: Row) -> str | None:
    """Why this row cannot run this problem, if it cannot."""
    if problem.device.arch == "cpu" and not triton.knobs.runtime.interpret:
        return "Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    loop = main_loop_of(row)
    if loop is None:
        return f"a {type(row).__name__} is for another GPU than {problem.device.arch}"
    reason = loop.unsupported_reason(problem, row)
    if reason or loop.is_tested() or problem.tensors.q.is_meta:
        return reason
    variant = triton_plan(problem, row).variants[0]
    if variant not in _trial_failures:
        with torch.cuda.device_of(problem.tensors.q):
            failure = trial_failure(problem, row, variant, bind_triton)
        _trial_failures[variant] = failure and f"under Triton {triton.__version__}, {failure}"
    return _trial_failures[variant]


def triton_plan(problem: Problem, row: Row, *, unless_uniform: bool = False) -> Plan:
    """With `unless_uniform`, the kernel leaves alone a batch whose offsets match its shape."""
    return plan_launches(problem, row, GuardVariant if unless_uniform else None)


@functools.cache
def _loaded_kernel(variant: Variant, device: torch.device) -> Any:
    """A compiled kernel binds to the first device that it runs on, so each device gets its own."""
    return compile_variant(variant) if device.type == "cuda" else variant.kernel()


def bind_triton(problem: Problem, row: Row, *, unless_uniform: bool = False) -> Launch:
    if triton.knobs.runtime.interpret:  # which runs no chip's assembly
        problem = replace(problem, device=problem.device._replace(arch="cpu"))
    plan, device = triton_plan(problem, row, unless_uniform=unless_uniform), problem.tensors.q.device
    named = scalar_params(problem, plan)
    pack = _packer(problem.tensors, [named[name] for name in KernelParams._fields[len(_POINTER_FIELDS) :]])
    launches = [(_loaded_kernel(variant, device)[plan.grid], variant) for variant in plan.variants]
    size = workspace_bytes(plan.grid[0] * plan.grid[1], plan.variants[0]) // problem.tensors.out.itemsize
    may_overflow = named["may_overflow"]

    def launch(tensors: Tensors, *more_arguments: Any) -> None:
        if may_overflow > 1:  # the kernel might write nothing
            for result in (tensors.out, tensors.lse):
                if result is not None:
                    result.fill_(float("nan"))
        workspace = tensors.out.new_empty(size)  # the cheapest way to ask for it
        params = pack(tensors, workspace)
        for kernel, variant in launches:
            kernel(params, variant, *more_arguments)

    return launch


def _packer(forms: Tensors, scalars: list[Any]) -> Callable[[Any, torch.Tensor], Any]:
    """Makes KernelParams from a call's tensors and workspace. Q stands in for absent tensors, which suits `q_rope`."""

    def addresses(tensors: Tensors, workspace: torch.Tensor) -> tuple[Any, ...]:
        q = tensors.q.data_ptr()
        return *[q if tensor is None else tensor.data_ptr() for tensor in tensors], workspace.data_ptr(), *scalars

    if forms.q.is_cuda:  # a compiled kernel knows the fields' names and types already
        return addresses

    # The interpreter takes tensors, typed as the kernel's pointers are, and knows none of the one-byte float types.
    types = {name: torch.uint8 if t is None or t.itemsize == 1 else t.dtype for name, t in forms._asdict().items()}
    types |= {"q_rope": types["q"], "kv": torch.uint8, "kv_rope": torch.uint8}
    floats = "q_scale", "sinks", "lse", *(["kv_scale"] if forms.kv_scale is None else [])
    sources = [0 if tensor is None else index for index, tensor in enumerate(forms)]
    typed = list(zip(sources, (types | dict.fromkeys(floats, torch.float32)).values(), strict=True))
    return lambda tensors, workspace: KernelParams._make(
        [*[tensors[i].view(dtype) for i, dtype in typed], workspace.view(torch.uint8), *scalars]
    )
