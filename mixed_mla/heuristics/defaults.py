"""Rows for shapes that no table lists, and the rows that `tune` tries. Pure functions of shape and machine."""

from mixed_mla.device import DeviceInfo
from mixed_mla.heuristics.aiter import candidate_aiter_rows, default_aiter_row
from mixed_mla.heuristics.portable import candidate_portable_rows, portable_row
from mixed_mla.heuristics.sm90 import hopper_rows
from mixed_mla.problem import Shape
from mixed_mla.rows import Row, TorchRow


def default_row(backend: str, kv_format: str, shape: Shape, device_info: DeviceInfo) -> Row:
    if backend == "aiter":
        return default_aiter_row(kv_format, shape, device_info)
    if backend == "torch":
        return TorchRow(kv_format=kv_format)
    if device_info.arch == "sm90":
        return hopper_rows(kv_format, shape, device_info)[0]
    return portable_row(kv_format, shape, device_info)


def candidate_rows(backend: str, kv_format: str, shape: Shape, device_info: DeviceInfo) -> list[Row]:
    """The likeliest come first, in case time runs out."""
    rows = [default_row(backend, kv_format, shape, device_info)]
    if backend == "aiter":
        rows += candidate_aiter_rows(kv_format, shape, device_info)
    elif backend == "triton" and device_info.arch == "sm90":
        rows += [*hopper_rows(kv_format, shape, device_info), portable_row(kv_format, shape, device_info)]
    elif backend == "triton":
        rows += candidate_portable_rows(kv_format, shape, device_info)
    return list(dict.fromkeys(rows))
