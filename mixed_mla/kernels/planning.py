"""From a row to the kernels that run it, their grid and their scalar parameters."""

from typing import Any, NamedTuple

import torch

from mixed_mla.kernels.common.combine_launch import CombineVariant
from mixed_mla.kernels.common.division import divisor
from mixed_mla.kernels.common.scheduler import MAX_SLACK, MAX_UNITS
from mixed_mla.kernels.common.softmax import LOG2_E
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.kernels.registry import COMBINES, MAIN_LOOPS
from mixed_mla.problem import Problem
from mixed_mla.rows import Row

_MAX_M_BLOCKS = 8  # more query rows than these hold take further passes over the sequence
_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Plan(NamedTuple):
    variants: tuple[Variant, ...]  # one for each launch
    grid: tuple[int, int, int]  # (m blocks, programs of each, 1)


def main_loop_of(row: Row) -> type[Variant] | None:
    return next((loop for loop in MAIN_LOOPS if isinstance(row, loop.row_type)), None)


def _describe_inputs(problem: Problem) -> dict[str, Any]:
    """The fields of a Variant that the caller's tensors decide."""
    tensors = problem.tensors
    typed = {name: getattr(tensors, name) for name in "q kv out qo_indptr kv_indptr kv_lens kv_indices".split()}
    scale = tensors.kv_scale
    is_aligned = scale is None or scale.ndim < 2 or (scale.data_ptr() | scale.stride(0)) % 8 == 0
    return {
        "arch": problem.device.arch,
        "kv_format": problem.kv_format,
        "kv_layout": problem.kv_layout,
        **problem.widths._asdict(),
        "page_size": tensors.kv.shape[1],
        **{f"{name}_type": "" if tensor is None else _TYPE_NAMES[tensor.dtype] for name, tensor in typed.items()},
        "separate_rope": tensors.kv_rope is not None,
        "scale_alignment": 8 if is_aligned else 1,
    }


def plan_launches(problem: Problem, row: Any, loop: type[Variant] | None = None) -> Plan:
    """For a row that its main loop, or `loop`, supports."""
    loop = loop or main_loop_of(row)
    assert loop is not None
    variant = loop.configure(problem, row, _describe_inputs(problem))
    blocks = -(-problem.query_rows // variant.block_m)
    m_blocks = -(-blocks // -(-blocks // _MAX_M_BLOCKS))  # so that the passes are equally full
    programs = min(row.programs, variant.max_programs(problem.device), variant.max_partials)
    second = COMBINES.get(variant.arch, CombineVariant).after(variant)
    variants = (variant, second) if variant.merge == "launch" else (variant,)
    return Plan(variants, (m_blocks, max(programs // m_blocks, 1), 1))


def _uniform_split(units: int, batch: int, programs: int) -> tuple[int, int]:
    """The quota and pitch for sequences of that many units each. As the scheduler does, it pads if that is cheap."""
    least = max(-(-units * batch // programs), 1)
    for quota in range(least, least + min(1 + least // 16, MAX_SLACK.value) + 1):
        if -(-units // quota) * batch <= programs:
            return quota, -(-units // quota) * quota
    whole = -(-least // units) * units  # splits no sequence
    return whole if whole <= least + 1 + least // 32 else least, units


def _query_strides(name: str, q: torch.Tensor) -> dict[str, int]:
    skip = q.stride(0) - q.shape[1] * q.stride(1) if q.ndim == 4 else 0
    return {f"{name}_sequence_skip": skip, f"{name}_token_stride": q.stride(-3), f"{name}_head_stride": q.stride(-2)}


def scalar_params(problem: Problem, plan: Plan) -> dict[str, int | float]:
    """The fields of KernelParams that are not pointers."""
    tensors, (batch, kv_len, heads, _), variant = problem.tensors, problem.shape, plan.variants[0]
    kv, scale, indices, total_q = tensors.kv, tensors.kv_scale, tensors.kv_indices, problem.total_q
    kv_rope = kv if tensors.kv_rope is None else tensors.kv_rope
    pages, page_size = kv.shape[:2]
    indices_length = 0 if indices is None else indices.shape[-1]
    q_len, pass_rows = total_q // batch if batch else 0, variant.block_m * plan.grid[0]

    # Offsets that step back can give every sequence all the queries and all the keys.
    most_passes = -(-(q_len if tensors.qo_indptr is None else total_q) * heads // pass_rows)
    most_tiles = (pages if indices is None else indices_length * page_size) // variant.block_n + 1
    most_units = [(batch + 2) * most_passes * (tiles + variant.start_cost) for tiles in (1, most_tiles)]
    may_overflow = sum(units >= MAX_UNITS.value * 0.99 for units in most_units)
    # Only the ragged layout's lengths can be guessed from its shapes.
    is_guessed = indices is None and 0 < q_len * heads <= pass_rows and q_len * batch == total_q
    uniform_kv_len = min(kv_len, pages // batch) if is_guessed else 0
    quota, pitch = (
        _uniform_split(-(-uniform_kv_len // variant.block_n), batch, plan.grid[1]) if uniform_kv_len else (0, 1)
    )
    return {
        **_query_strides("q", tensors.q),
        **_query_strides("q_rope", tensors.q if tensors.q_rope is None else tensors.q_rope),
        "q_rope_offset": problem.widths.latent if tensors.q_rope is None else 0,
        "page_stride": kv.stride(0) * kv.itemsize,
        "token_stride": kv.stride(1) * kv.itemsize if page_size > 1 else 0,
        "rope_page_stride": kv_rope.stride(0) * kv.itemsize,
        "rope_token_stride": kv_rope.stride(1) * kv.itemsize if page_size > 1 else 0,
        "scale_stride": 0 if scale is None or scale.ndim < 2 else scale.stride(0),
        "indices_stride": 0 if indices is None or indices.ndim < 2 else indices.stride(0),
        "indices_length": indices_length,
        "pages": pages,
        "batch": batch,
        "heads": heads,
        "total_q": total_q,
        "q_len": q_len,
        "by_heads": divisor(heads),
        "by_pass_rows": divisor(pass_rows),
        "by_programs": divisor(plan.grid[1]),
        "uniform_kv_len": uniform_kv_len,
        "uniform_quota": quota,
        "uniform_pitch": pitch,
        "by_uniform_pitch": divisor(pitch),
        "causal": int(problem.causal),
        "has_q_scale": int(tensors.q_scale is not None),
        "has_kv_scale": int(scale is not None),
        "has_sinks": int(tensors.sinks is not None),
        "has_lse": 0 if tensors.lse is None else -1 if problem.like_flash_mla else 1,
        "no_token_from": pages * page_size if problem.like_flash_mla else -1,
        "may_overflow": may_overflow,
        "score_scale": problem.sm_scale * LOG2_E.value * problem.kv_scale,
        "value_scale": problem.kv_scale,
    }
