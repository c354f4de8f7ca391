"""Rows for shapes that no table lists, and the rows that `tune` tries. Pure functions of the problem."""

import dataclasses
from collections.abc import Callable, Sequence

from mixed_mla.heuristics.aiter import candidate_aiter_rows, default_aiter_row
from mixed_mla.heuristics.gfx950 import cdna4_rows
from mixed_mla.heuristics.portable import candidate_portable_rows, portable_row_for
from mixed_mla.heuristics.sm90 import hopper_rows
from mixed_mla.problem import Problem
from mixed_mla.rows import Row, TorchRow, TritonRow

# The rows of each chip that has a main loop of its own, the default first.
_CHIP_ROWS: dict[str, Callable[[Problem], Sequence[Row]]] = {"sm90": hopper_rows, "gfx950": cdna4_rows}


def _chip_rows(problem: Problem) -> Sequence[Row]:
    return _CHIP_ROWS[problem.device.arch](problem) if problem.device.arch in _CHIP_ROWS else ()


def default_row(backend: str, problem: Problem) -> Row:
    if backend == "aiter":
        return default_aiter_row(problem.kv_format, problem.shape, problem.device)
    if backend == "torch":
        return TorchRow(kv_format=problem.kv_format)
    chip_rows = _chip_rows(problem)
    return chip_rows[0] if chip_rows else portable_row_for(problem)


def guard_row(problem: Problem) -> TritonRow:
    """For the launch that follows aiter's, and combines its partials or redoes a batch that was not uniform."""
    return dataclasses.replace(portable_row_for(problem), merge="last")


def candidate_rows(backend: str, problem: Problem) -> list[Row]:
    """The likeliest come first, in case time runs out."""
    rows = [default_row(backend, problem)]
    if backend == "aiter":
        rows += candidate_aiter_rows(problem.kv_format, problem.shape, problem.device)
    elif backend == "triton" and (chip_rows := _chip_rows(problem)):
        rows += [*chip_rows, portable_row_for(problem)]
    elif backend == "triton":
        rows += candidate_portable_rows(problem)
    return list(dict.fromkeys(rows))
