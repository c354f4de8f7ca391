"""Rows for the CDNA 4 loop."""

from dataclasses import replace

import torch

from mixed_mla.heuristics.merging import merge_for
from mixed_mla.problem import Problem, Widths
from mixed_mla.rows import CDNA4Row


def cdna4_unsupported_cache(problem: Problem) -> str | None:
    """Why the loop cannot read this cache, if it cannot. It is not with the loop, whose modules need Triton."""
    if problem.widths != Widths() or problem.tensors.kv.dtype == torch.float8_e4m3fnuz:
        return f"a CDNA4Row reads {Widths()}, and FP8 as e4m3fn; got {problem.widths} of {problem.tensors.kv.dtype}"
    return None


def cdna4_rows(problem: Problem) -> list[CDNA4Row]:
    """The default first, then the others worth timing. There are none for a cache that the loop does not read."""
    programs = problem.device.processors
    row = CDNA4Row(kv_format=problem.kv_format, programs=programs, merge=merge_for(problem, programs, few_partials=4))
    if row.fault or cdna4_unsupported_cache(problem):
        return []
    counts = programs, programs // 2, programs * 2
    return [replace(row, programs=count, merge=merge) for count in counts for merge in (row.merge, "last", "launch")]
