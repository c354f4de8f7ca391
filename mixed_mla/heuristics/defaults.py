"""Rows for shapes that no table lists, and the rows that `tune` tries. Pure functions of shape and machine."""

from mixed_mla.device import Machine
from mixed_mla.heuristics.aiter import candidate_aiter_rows, default_aiter_row
from mixed_mla.heuristics.portable import candidate_portable_rows, portable_row
from mixed_mla.heuristics.sm90 import hopper_rows
from mixed_mla.problem import Shape
from mixed_mla.rows import Row, TorchRow


def default_row(backend: str, kv_format: str, shape: Shape, machine: Machine) -> Row:
    if backend == "aiter":
        return default_aiter_row(kv_format, shape, machine)
    if backend == "torch":
        return TorchRow(kv_format=kv_format)
    if machine.arch == "sm90":
        return hopper_rows(kv_format, shape, machine)[0]
    return portable_row(kv_format, shape, machine)


def candidate_rows(backend: str, kv_format: str, shape: Shape, machine: Machine) -> list[Row]:
    """The likeliest come first, in case time runs out."""
    rows = [default_row(backend, kv_format, shape, machine)]
    if backend == "aiter":
        rows += candidate_aiter_rows(kv_format, shape, machine)
    elif backend == "triton" and machine.arch == "sm90":
        rows += [*hopper_rows(kv_format, shape, machine), portable_row(kv_format, shape, machine)]
    elif backend == "triton":
        rows += candidate_portable_rows(kv_format, shape, machine)
    return list(dict.fromkeys(rows))
