"""Rows for the portable Triton kernel. The numbers come from the compiled code, and `tune` may well improve on them."""

from dataclasses import replace
from typing import NamedTuple

from mixed_mla.device import DeviceInfo
from mixed_mla.problem import Shape
from mixed_mla.rows import TritonRow

_FEW_PARTS = 4  # one program merges this many sooner than a second launch starts
_SHORT_SHARE = 1024  # tokens a processor, up to which a second launch adds more than a twentieth to the time


class _Loop(NamedTuple):
    tile: int
    warps: int
    stages: int
    residents: int = 1  # programs that a processor holds at once


# The most bytes in flight that neither spill nor overflow shared memory.
_LOOPS = {
    "gfx950": {"bf16": _Loop(64, 4, 2), "fp8": _Loop(128, 4, 2), "mxfp4": _Loop(128, 4, 2)},  # 160 KiB
    "gfx": {"bf16": _Loop(32, 4, 2), "fp8": _Loop(64, 4, 2), "mxfp4": _Loop(64, 4, 2)},  # 64 KiB
    "sm90": {"bf16": _Loop(32, 4, 3, 2), "fp8": _Loop(64, 4, 3, 2), "mxfp4": _Loop(64, 8, 3)},  # 228 KiB
    "sm80": {"bf16": _Loop(32, 4, 3), "fp8": _Loop(32, 4, 3, 2), "mxfp4": _Loop(64, 8, 3)},  # 164 KiB
    "sm": {"bf16": _Loop(32, 4, 3), "fp8": _Loop(64, 4, 3), "mxfp4": _Loop(32, 8, 3)},  # 100 KiB
}
_ALIKE = {"sm87": "sm80", "sm100": "sm90", "sm103": "sm90"}


def _loop_for(kv_format: str, shape: Shape, device_info: DeviceInfo) -> _Loop:
    if device_info.arch == "cpu":
        return _Loop(64, 4, 1)
    loops = _LOOPS.get(_ALIKE.get(device_info.arch, device_info.arch)) or _LOOPS["gfx" if device_info.is_amd else "sm"]
    loop = loops.get(kv_format, loops["fp8"])
    # More query rows need the registers that the largest tile would take.
    return loop._replace(tile=min(loop.tile, 64)) if shape.heads * shape.q_len > 16 else loop


def _even_programs(most: int, blocks: int, tiles: int) -> int:
    """No more than there are tiles, and a multiple of the row blocks if that idles at most an eighth of the machine.

    Then a uniform batch gives every program a single piece of a single sequence.
    """
    aligned = most // blocks * blocks
    return min(aligned if aligned * 8 >= most * 7 else most, blocks * tiles)


def _row_with(loop: _Loop, kv_format: str, shape: Shape, device_info: DeviceInfo) -> TritonRow:
    blocks = max(shape.batch, 1) * max(-(-shape.heads * shape.q_len // 16), 1)
    tiles = max(-(-shape.kv_len // loop.tile), 1)
    programs = _even_programs(device_info.processors * loop.residents, blocks, tiles)
    # The host cannot see a long sequence among short ones, whose many parts the last arrival would merge alone.
    # So wherever a second launch costs little, it is taken even if the hints promise few parts.
    merge = "launch"
    if blocks * shape.kv_len <= _SHORT_SHARE * device_info.processors:
        if programs <= _FEW_PARTS * blocks:
            merge = "last"
        elif device_info.arch == "sm90":
            merge, programs = "wait", _even_programs(device_info.processors, blocks, tiles)
    return TritonRow(
        kv_format=kv_format, programs=programs, tile=loop.tile, warps=loop.warps, stages=loop.stages, merge=merge
    )


def portable_row(kv_format: str, shape: Shape, device_info: DeviceInfo) -> TritonRow:
    """Always 16-bit. On gfx950 too that loop should keep up with memory, so FP8 products would only add error."""
    return _row_with(_loop_for(kv_format, shape, device_info), kv_format, shape, device_info)


def candidate_portable_rows(kv_format: str, shape: Shape, device_info: DeviceInfo) -> list[TritonRow]:
    """The rule's row and its neighbours, the likeliest first."""
    loop = _loop_for(kv_format, shape, device_info)
    bases = [portable_row(kv_format, shape, device_info)]
    if kv_format == "fp8" and device_info.arch in ("gfx950", "gfx942"):
        narrow = _Loop(64, 4, 2, residents=2 if device_info.arch == "gfx950" else 1)
        bases.append(replace(_row_with(narrow, kv_format, shape, device_info), math="fp8"))
    if loop.tile >= (32 if device_info.is_amd else 16) * loop.warps:  # half still gives each warp tokens of its own
        bases.append(_row_with(loop._replace(tile=loop.tile // 2), kv_format, shape, device_info))
    merges = ("last", "launch", "wait") if device_info.arch == "sm90" else ("last", "launch")
    rows = bases + [replace(base, merge=merge) for base in bases for merge in merges]
    rows += [replace(row, programs=max(row.programs * halves // 2, 1)) for row in rows for halves in (1, 4)]
    return list(dict.fromkeys(rows))
