"""Rows for the Hopper loops."""

from dataclasses import replace

from mixed_mla.problem import Problem
from mixed_mla.rows import HopperRow


def _gains_from_pairs(problem: Problem) -> bool:
    """Whether two programs an SM beat one, for the loop that has room for two.

    They leave twice the partials. In return one computes while the other starts a sequence or dequantises. Long FP8
    sequences lose 0.6% by that on an H100, but one program alone cannot keep up with an H200's memory.
    """
    (batch, kv_len, _, _), processors = problem.shape, problem.device.processors
    if problem.kv_format == "mxfp4":
        return batch * kv_len >= 384 * processors
    return batch >= 1.5 * processors


def hopper_rows(problem: Problem) -> list[HopperRow]:
    """The default first, then the others worth timing.

    The default fills every SM, since the scheduler leaves some idle by itself where that is faster.
    """
    math, processors = problem.math if problem.kv_format == "fp8" else "16-bit", problem.device.processors
    row = HopperRow(kv_format=problem.kv_format, programs=processors * (1 + _gains_from_pairs(problem)), math=math)
    counts = [row.programs, processors, 2 * processors, processors // 16 * 16, processors // 2]
    return [replace(row, programs=count, stages=stages) for stages in (2, 3) for count in counts if count]
