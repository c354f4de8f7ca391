"""Rows for the Hopper loop."""

from dataclasses import replace

from mixed_mla.problem import Problem
from mixed_mla.rows import HopperRow


def hopper_rows(problem: Problem) -> list[HopperRow]:
    """The default first, then the others worth timing.

    The default has a program on every SM, since the scheduler leaves some idle by itself where that is faster.
    """
    math = problem.math if problem.kv_format == "fp8" else "16-bit"
    row = HopperRow(kv_format=problem.kv_format, programs=problem.device.processors, math=math)
    counts = [row.programs, row.programs // 16 * 16, row.programs // 2]
    return [replace(row, programs=count, stages=stages) for stages in (2, 3) for count in counts if count]
