"""Launches the Triton kernels."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton

from mixed_mla.kernels.arguments import Call, Variant
from mixed_mla.kernels.compiling import compile_variant, kernel_of
from mixed_mla.kernels.planning import plan_grid, plan_variants
from mixed_mla.machine import Machine, machine_of
from mixed_mla.problem import Problem, Shape
from mixed_mla.rows import HopperRow, TritonRow
from mixed_mla.scratch import Scratch

_FLOAT_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
}
_LONGEST = 2**31 - 2**16  # tokens in a sequence; the kernels count a few tiles past it in 32 bits
_HAS_HOPPER_GLUON = triton.__version__.startswith("3.6.")
_TWO_LAUNCHES = threading.Lock()  # another thread's launch between them would overwrite the scratch


def triton_objection(problem: Problem, row: TritonRow | HopperRow) -> str | None:
    """Why this row cannot run this problem, if it cannot."""
    machine = machine_of(problem.q.device)
    is_fnuz = problem.kv.dtype == torch.float8_e4m3fnuz
    if isinstance(row, HopperRow):
        if machine.arch != "sm90":
            return f"a HopperRow needs an sm90 GPU, got {machine.arch}"
        if not _HAS_HOPPER_GLUON:
            return f"a HopperRow needs Triton 3.6, got {triton.__version__}"
        return "a HopperRow reads FP8 as e4m3fn, got e4m3fnuz" if is_fnuz else None
    if machine.arch == "cpu" and not triton.knobs.runtime.interpret:
        return "Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if row.merge == "wait" and machine.is_amd:
        return f'merge="wait" is untested on AMD GPUs; use "last" or "launch" on {machine.arch}'
    return None


def variants_for(row: TritonRow | HopperRow, shape: Shape, machine: Machine) -> tuple[Variant, ...]:
    """The kernels that this row needs for the competition's tensors."""
    fp8 = "e4m3fnuz" if machine.arch == "gfx942" else "e4m3fn"
    return plan_variants(
        row, shape, Variant("portable", machine.arch, fp8 if row.kv_format == "fp8" else row.kv_format)
    )


@functools.cache
def _loaded_kernel(variant: Variant, device: torch.device) -> Any:
    """A compiled kernel binds to the first device that it runs on, so each device gets its own."""
    return compile_variant(variant) if device.type == "cuda" else kernel_of(variant)


@functools.lru_cache(maxsize=1024)
def _launches(
    row: TritonRow | HopperRow,
    heads: int,
    q_len: int,
    device: torch.device,
    cache: str,
    q_type: str,
    page_size: int,
    scales_aligned: bool,
    unless_uniform: bool,
) -> list[tuple[Callable[[Call, Variant], None], Variant]]:
    machine = machine_of(device)
    inputs = Variant(
        "portable",
        machine.arch if device.type == "cuda" else "cpu",
        cache,
        q_type,
        page_size=page_size,
        scales_aligned=scales_aligned,
        unless_uniform=unless_uniform,
    )
    variants = plan_variants(row, Shape(0, 0, heads, q_len), inputs)
    grid = plan_grid(row.programs, variants[0], machine)
    return [(_loaded_kernel(variant, device)[grid], variant) for variant in variants]


def _vector_aligned(q: torch.Tensor) -> torch.Tensor:
    """Q as the kernels read it, 16 bytes at a time. It is small, so any other layout is copied."""
    strides = q.stride()
    if strides[-1] == 1 and not (strides[0] | strides[1] | strides[-2]) % 8 and not q.data_ptr() % 16:
        return q
    return q.clone(memory_format=torch.contiguous_format)


def _for_interpreter(tensor: torch.Tensor) -> torch.Tensor:
    """It takes tensors, and knows none of the one-byte float types."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _call_for(problem: Problem, q: torch.Tensor, scratch: Scratch) -> Call:
    kv, scale, table, lse, shape = problem.kv, problem.kv_scale, problem.block_table, problem.lse, problem.shape
    # Addresses spare the launcher a driver call for each tensor. A tensor that is absent is never touched.
    pointer: Callable[[Any], Any] = torch.Tensor.data_ptr if q.is_cuda else _for_interpreter
    stats, counters = pointer(scratch.stats), pointer(scratch.counters)
    q_strides, kv_strides, item_bytes, capacity = q.stride(), kv.stride(), kv.element_size(), kv.shape[0]
    if table is None:
        indices = pointer(problem.qo_indptr), pointer(problem.kv_indptr), counters
        total_q, kv_len, table_stride = q.shape[0], min(shape.kv_len, capacity // max(shape.batch, 1)), 0
    else:
        indices = counters, pointer(problem.kv_lens), pointer(table)
        total_q, kv_len, table_stride = shape.batch * shape.q_len, table.shape[1] * kv.shape[1], table.stride(0)
    return Call(
        pointer(q),
        pointer(kv if q.is_cuda else kv.view(torch.uint8)),
        stats if scale is None else pointer(scale),
        *indices,
        pointer(problem.out),
        stats if lse is None else pointer(lse),
        pointer(scratch.parts),
        stats,
        counters,
        q_strides[0],
        q_strides[-3],
        q_strides[-2],
        kv_strides[0] * item_bytes,
        kv_strides[-3] * item_bytes if kv.shape[-3] > 1 else kv.shape[-1] * item_bytes,
        0 if scale is None or scale.ndim < 2 else scale.stride(0),
        table_stride,
        shape.batch,
        shape.heads,
        total_q,
        total_q // max(shape.batch, 1),
        min(kv_len, _LONGEST),
        capacity,
        int(lse is not None),
        problem.sm_scale,
    )


def run_triton(problem: Problem, row: TritonRow | HopperRow, scratch: Scratch, *, unless_uniform: bool = False) -> None:
    """Fills the problem's outputs, on the current device.

    With `unless_uniform`, a batch whose offsets are those of its shape is left alone.
    """
    q = _vector_aligned(problem.q)
    call = _call_for(problem, q, scratch)
    block_scales = problem.kv_scale if problem.kv_format == "mxfp4" else None
    launches = _launches(
        row,
        problem.shape.heads,
        problem.shape.q_len,
        q.device,
        _FLOAT_NAMES[problem.kv.dtype] if block_scales is None else "mxfp4",
        _FLOAT_NAMES[q.dtype],
        0 if problem.block_table is None else problem.kv.shape[1],
        block_scales is None or not (block_scales.data_ptr() | call.scale_stride) % 8,
        unless_uniform,
    )
    if len(launches) == 1:
        launch, variant = launches[0]
        launch(call, variant)
    else:
        with _TWO_LAUNCHES:
            for launch, variant in launches:
                launch(call, variant)
