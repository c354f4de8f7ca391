"""Launches the Triton kernels."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from mixed_mla.device import DeviceInfo, describe_device
from mixed_mla.kernels.common.params import KernelParams, Variant
from mixed_mla.kernels.compiling import compile_variant, kernel_of
from mixed_mla.kernels.planning import plan_grid, plan_uniform_split, plan_variants
from mixed_mla.problem import Problem, Shape
from mixed_mla.rows import HopperRow, TritonRow
from mixed_mla.runtime.workspace import Workspace

_FLOAT_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
}
HAS_HOPPER_GLUON = triton.__version__.startswith(("3.6.", "3.7."))  # Gluon changes between releases
_TWO_LAUNCHES = threading.Lock()  # another thread's launch between them would overwrite the scratch


class _Launches(NamedTuple):
    kernels: list[Callable[[tuple[Any, ...], Variant], None]]
    variants: tuple[Variant, ...]
    shares: int


def triton_unsupported_reason(problem: Problem, row: TritonRow | HopperRow) -> str | None:
    """Why this row cannot run this problem, if it cannot."""
    device_info = describe_device(problem.q.device)
    is_fnuz = problem.kv.dtype == torch.float8_e4m3fnuz
    if isinstance(row, HopperRow):
        if device_info.arch != "sm90":
            return f"a HopperRow needs an sm90 GPU, got {device_info.arch}"
        if not HAS_HOPPER_GLUON:
            return f"a HopperRow needs Triton 3.6 or 3.7, got {triton.__version__}"
        return "a HopperRow reads FP8 as e4m3fn, got e4m3fnuz" if is_fnuz else None
    if device_info.arch == "cpu" and not triton.knobs.runtime.interpret:
        return "Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if row.math == "fp8":
        cache = "e4m3fnuz" if is_fnuz else "e4m3fn"
        if not (Variant("portable", device_info.arch, cache).has_fp8 or (device_info.arch == "cpu" and not is_fnuz)):
            return f'math="fp8" needs hardware that multiplies {cache}, got {device_info.arch}'
    if row.merge == "wait" and device_info.is_amd:
        return f'merge="wait" is untested on AMD GPUs; use "last" or "launch" on {device_info.arch}'
    return None


def variants_for(row: TritonRow | HopperRow, shape: Shape, device_info: DeviceInfo) -> tuple[Variant, ...]:
    """The kernels that this row needs for the competition's tensors."""
    fp8 = "e4m3fnuz" if device_info.arch == "gfx942" else "e4m3fn"
    return plan_variants(
        row, shape, Variant("portable", device_info.arch, fp8 if row.kv_format == "fp8" else row.kv_format)
    )


@functools.cache
def _loaded_kernel(variant: Variant, device: torch.device) -> Any:
    """A compiled kernel binds to the first device that it runs on, so each device gets its own."""
    return compile_variant(variant) if device.type == "cuda" else kernel_of(variant)


@functools.lru_cache(maxsize=1024)
def _launches(row: TritonRow | HopperRow, heads: int, q_len: int, inputs: Variant, device: torch.device) -> _Launches:
    variants = plan_variants(row, Shape(0, 0, heads, q_len), inputs)
    grid = plan_grid(row.programs, variants[0], describe_device(device))
    return _Launches([_loaded_kernel(variant, device)[grid] for variant in variants], variants, grid[1])


def _input_facts(problem: Problem, unless_uniform: bool) -> Variant:
    q, scale = problem.q, problem.kv_scale
    return Variant(
        "portable",
        describe_device(q.device).arch if q.is_cuda else "cpu",
        _FLOAT_NAMES.get(problem.kv.dtype, "mxfp4"),
        _FLOAT_NAMES[q.dtype],
        page_size=0 if problem.block_table is None else problem.kv.shape[1],
        scales_aligned=scale is None or problem.kv_format != "mxfp4" or (scale.data_ptr() | scale.stride(0)) % 8 == 0,
        unless_uniform=unless_uniform,
    )


def _for_interpreter(tensor: torch.Tensor) -> torch.Tensor:
    """It takes tensors, and knows none of the one-byte float types."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _numbers_of(problem: Problem, q_strides: tuple[int, ...], launches: _Launches) -> tuple[int | float, ...]:
    """The fields of a Call that follow its pointers."""
    kv, scale, table, shape = problem.kv, problem.kv_scale, problem.block_table, problem.shape
    batch, capacity, item_bytes = max(shape.batch, 1), kv.shape[0], kv.element_size()
    total_q = problem.q.shape[:-2].numel()
    kv_len = min(shape.kv_len, capacity // batch) if table is None else shape.kv_len  # so that the guess is in range
    guess = Shape(shape.batch, kv_len, shape.heads, total_q // batch)
    return (
        q_strides[0],
        q_strides[-3],
        q_strides[-2],
        kv.stride(0) * item_bytes,
        (kv.stride(-3) if kv.shape[-3] > 1 else kv.shape[-1]) * item_bytes,
        0 if scale is None or scale.ndim < 2 else scale.stride(0),
        0 if table is None else table.stride(0),
        shape.batch,
        shape.heads,
        total_q,
        guess.q_len,
        guess.kv_len,
        capacity,
        *plan_uniform_split(guess, launches.variants[0], launches.shares),
        int(problem.lse is not None),
        problem.sm_scale,
    )


def bind_triton(problem: Problem, row: TritonRow | HopperRow, *, unless_uniform: bool = False) -> Callable[..., None]:
    """A function that runs this row on the current device, for any tensors laid out as the problem's are."""
    q, on_gpu = problem.q, problem.q.is_cuda
    launches = _launches(row, problem.shape.heads, problem.shape.q_len, _input_facts(problem, unless_uniform), q.device)
    kernels, variants, _ = launches
    # The kernels read Q 16 bytes at a time. It is small, so any other layout is copied.
    copies_q = q.stride(-1) != 1 or any(stride % 8 for stride in q.stride()[:-1]) or q.data_ptr() % 16 != 0
    numbers = _numbers_of(problem, torch.empty(q.shape, device="meta").stride() if copies_q else q.stride(), launches)
    pointer: Callable[[Any], Any] = torch.Tensor.data_ptr if on_gpu else _for_interpreter  # addresses launch sooner

    def launch(
        q: torch.Tensor,
        kv: torch.Tensor,
        kv_scale: torch.Tensor | None,
        first_index: torch.Tensor,
        second_index: torch.Tensor,
        out: torch.Tensor,
        lse: torch.Tensor | None,
        workspace: Workspace,
    ) -> None:
        if copies_q:
            q = q.clone(memory_format=torch.contiguous_format)
        first, stats = pointer(first_index), pointer(workspace.stats)  # `stats` also stands in for what is absent
        params = (
            pointer(q),
            pointer(kv if on_gpu else kv.view(torch.uint8)),
            stats if kv_scale is None else pointer(kv_scale),
            first,  # read as qo_indptr when ragged
            pointer(second_index),
            first,  # and as block_table when paged
            pointer(out),
            stats if lse is None else pointer(lse),
            pointer(workspace.parts),
            stats,
            pointer(workspace.counters),
        ) + numbers
        if not on_gpu:
            params = KernelParams(*params)  # a compiled kernel knows the fields' names already
        if len(kernels) == 1:
            kernels[0](params, variants[0])
        else:
            with _TWO_LAUNCHES:
                for kernel, variant in zip(kernels, variants, strict=True):
                    kernel(params, variant)

    return launch


def run_triton(
    problem: Problem, row: TritonRow | HopperRow, workspace: Workspace, *, unless_uniform: bool = False
) -> None:
    """Fills the problem's outputs. With `unless_uniform`, a batch whose offsets match its shape is left alone."""
    is_paged = problem.block_table is not None
    indices = (problem.block_table, problem.kv_lens) if is_paged else (problem.qo_indptr, problem.kv_indptr)
    launch = bind_triton(problem, row, unless_uniform=unless_uniform)
    launch(problem.q, problem.kv, problem.kv_scale, *indices, problem.out, problem.lse, workspace)
