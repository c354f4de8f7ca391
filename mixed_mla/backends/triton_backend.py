"""Launches the Triton kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from mixed_mla.device import DeviceInfo, describe_device
from mixed_mla.kernels.common.params import KernelParams, Variant
from mixed_mla.kernels.compiling import compile_variant, kernel_of
from mixed_mla.kernels.planning import plan_grid, plan_uniform_split, plan_variants
from mixed_mla.problem import Launch, Problem, Shape, Tensors, Widths
from mixed_mla.rows import HopperRow, TritonRow
from mixed_mla.runtime.workspace import Workspace

_FLOAT_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
}
HAS_HOPPER_GLUON = triton.__version__.startswith(("3.6.", "3.7."))  # Gluon changes between releases


class _Launches(NamedTuple):
    kernels: list[Callable[[tuple[Any, ...], Variant], None]]
    variants: tuple[Variant, ...]
    shares: int


def _missing_feature(problem: Problem) -> str | None:
    tensors, is_ragged = problem.tensors, problem.kv_layout == "ragged"
    indices = tensors.qo_indptr, tensors.kv_indptr, tensors.kv_lens, tensors.kv_indices
    features = {
        f"the {problem.kv_layout} layout": problem.kv_layout not in ("ragged", "paged"),
        "fp8_ds_mla": problem.kv_format == "fp8_ds_mla",
        "these widths": problem.widths != Widths(),
        "rope columns held apart": tensors.q_rope is not None or tensors.kv_rope is not None,
        "a scaled Q": tensors.q.itemsize == 1 or tensors.q_scale is not None,
        "a number as kv_scale": problem.kv_format == "fp8" and tensors.kv_scale is None,
        "int64 indices": any(index is not None and index.itemsize == 8 for index in indices),
        "these query offsets": is_ragged != (tensors.qo_indptr is not None),
        "causal=False or sinks": not problem.causal or tensors.sinks is not None,
    }
    return next((feature for feature, is_used in features.items() if is_used), None)


def triton_unsupported_reason(problem: Problem, row: TritonRow | HopperRow) -> str | None:
    """Why this row cannot run this problem, if it cannot."""
    device_info, is_fnuz = problem.device, problem.tensors.kv.dtype == torch.float8_e4m3fnuz
    if missing := _missing_feature(problem):
        return f"the Triton kernels do not take {missing}"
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
    q, kv, scale = problem.tensors.q, problem.tensors.kv, problem.tensors.kv_scale
    return Variant(
        "portable",
        _real_arch(q.device),
        _FLOAT_NAMES.get(kv.dtype, "mxfp4"),
        _FLOAT_NAMES[q.dtype],
        page_size=kv.shape[1] if problem.kv_layout == "paged" else 0,
        scales_aligned=scale is None or problem.kv_format != "mxfp4" or (scale.data_ptr() | scale.stride(0)) % 8 == 0,
        unless_uniform=unless_uniform,
    )


def _real_arch(device: torch.device) -> str:
    return describe_device(device).arch if device.type == "cuda" else "cpu"


def _for_interpreter(tensor: torch.Tensor) -> torch.Tensor:
    """It takes tensors, and knows none of the one-byte float types."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _numbers_of(problem: Problem, launches: _Launches) -> tuple[int | float, ...]:
    """The fields of KernelParams that follow its pointers."""
    tensors, shape = problem.tensors, problem.shape
    q, kv, scale, table = tensors.q, tensors.kv, tensors.kv_scale, tensors.kv_indices
    batch, capacity, item_bytes = max(shape.batch, 1), kv.shape[0], kv.element_size()
    total_q = q.shape[:-2].numel()
    kv_len = min(shape.kv_len, capacity // batch) if table is None else shape.kv_len  # so that the guess is in range
    guess = Shape(shape.batch, kv_len, shape.heads, total_q // batch)
    return (
        q.stride(0),
        q.stride(-3),
        q.stride(-2),
        kv.stride(0) * item_bytes,
        kv.stride(0 if table is None else 1) * item_bytes,
        0 if scale is None or scale.ndim < 2 else scale.stride(0),
        0 if table is None else table.stride(0),
        shape.batch,
        shape.heads,
        total_q,
        guess.q_len,
        guess.kv_len,
        capacity,
        *plan_uniform_split(guess, launches.variants[0], launches.shares),
        int(tensors.lse is not None),
        problem.sm_scale,
    )


def bind_triton(problem: Problem, row: TritonRow | HopperRow, *, unless_uniform: bool = False) -> Launch:
    """With `unless_uniform`, the launch leaves alone a batch whose offsets match its shape."""
    device, is_paged = problem.tensors.q.device, problem.kv_layout == "paged"
    launches = _launches(row, problem.shape.heads, problem.shape.q_len, _input_facts(problem, unless_uniform), device)
    numbers, on_gpu = _numbers_of(problem, launches), device.type == "cuda"
    pointer: Callable[[Any], Any] = torch.Tensor.data_ptr if on_gpu else _for_interpreter  # addresses launch sooner

    def launch(tensors: Tensors) -> None:
        workspace = Workspace(device)
        first = pointer(tensors.kv_indices if is_paged else tensors.qo_indptr)
        stats = pointer(workspace.stats)  # also stands in for what is absent
        params = (
            pointer(tensors.q),
            pointer(tensors.kv if on_gpu else tensors.kv.view(torch.uint8)),
            stats if tensors.kv_scale is None else pointer(tensors.kv_scale),
            first,  # read as qo_indptr when ragged
            pointer(tensors.kv_lens if is_paged else tensors.kv_indptr),
            first,  # and as block_table when paged
            pointer(tensors.out),
            stats if tensors.lse is None else pointer(tensors.lse),
            pointer(workspace.parts),
            stats,
            pointer(workspace.counters),
        ) + numbers
        if not on_gpu:
            params = KernelParams(*params)  # a compiled kernel knows the fields' names already
        for kernel, variant in zip(launches.kernels, launches.variants, strict=True):
            kernel(params, variant)

    return launch
