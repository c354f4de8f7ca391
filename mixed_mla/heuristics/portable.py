"""Rows for the portable loop. Only FP8 on an H100 was timed, so elsewhere `tune` may well improve on them."""

from dataclasses import replace
from typing import NamedTuple

from mixed_mla.heuristics.merging import merge_for
from mixed_mla.problem import Problem
from mixed_mla.rows import TritonRow


class _Loop(NamedTuple):
    tile: int
    warps: int = 4
    stages: int = 2


def _loop_for(problem: Problem) -> _Loop:
    """The most bytes in flight that neither spill nor overflow shared memory."""
    device, kv_format = problem.device, problem.kv_format
    kib = device.shared_bytes // 1024
    if device.arch == "cpu":
        return _Loop(64, 4, 1)
    if device.is_amd:
        return _Loop(32 if kv_format == "bf16" and kib < 160 else 64)
    if int(device.arch[2:]) < 80:  # no asynchronous copies, and Triton leaves the tensor cores unused
        return _Loop(16, 8, 1)
    if kv_format == "mxfp4":
        return _Loop(64 if kib >= 160 else 32, 8, 3)
    return _Loop(64 if kv_format == "fp8" else 32, 4, 3)  # at most 92 KiB


def _row_with(loop: _Loop, problem: Problem) -> TritonRow:
    """One program a processor, since two leave twice the partials, and took 11% longer on an H100."""
    programs = problem.device.processors
    return TritonRow(
        kv_format=problem.kv_format,
        programs=programs,
        tile=loop.tile,
        warps=loop.warps,
        stages=loop.stages,
        merge=merge_for(problem, programs, few_partials=1),
    )


def portable_row_for(problem: Problem) -> TritonRow:
    """The default where a chip has no loop of its own, and what stands in for a Triton row that cannot run."""
    return _row_with(_loop_for(problem), problem)


def candidate_portable_rows(problem: Problem) -> list[TritonRow]:
    """The heuristic's row and its neighbours, the likeliest first."""
    loop, device = _loop_for(problem), problem.device
    bases = [_row_with(loop, problem)]
    if problem.kv_format == "fp8" and device.arch in ("gfx950", "gfx942"):
        bases.append(replace(bases[0], math="fp8"))
    if loop.tile >= (32 if device.is_amd else 16) * loop.warps:  # half still gives each warp tokens of its own
        bases.append(replace(bases[0], tile=loop.tile // 2))
    merges = ("last", "launch") if device.is_amd else ("last", "launch", "wait")
    rows = bases + [replace(base, merge=merge) for base in bases for merge in merges]
    rows += [replace(row, programs=max(row.programs * halves // 2, 1)) for row in rows for halves in (1, 4)]
    return [row for row in rows if row.merge != "wait" or row.programs <= device.processors]  # it runs no more
