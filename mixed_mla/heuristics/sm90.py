"""Rows for the Hopper kernel."""

from mixed_mla.device import DeviceInfo
from mixed_mla.kernels.blocking import block_rows_of, m_blocks_of
from mixed_mla.problem import Shape
from mixed_mla.rows import HopperRow

# Microseconds that an H100's SM takes over a tile of 64 tokens: in a lone program, in a pair of programs, and to
# receive it while every other SM is reading too. The bf16 ring leaves no room for a pair.
_TILE_US = {"bf16": (1.6, None, 3.1), "fp8": (1.3, 0.97, 1.55), "mxfp4": (1.8, 1.39, 0.83)}
_WIDE_SLOWDOWN = 1.22  # of the first two, for 32 query rows instead of 16
_GREED = 1.15  # an SM with a pair gets at most this times its share of the bandwidth
_JOB_US = 2.5  # for each further sequence that a program starts; a pair hides half
_MERGE_US = 2.5  # twice that for pairs, which leave twice the parts
_PAIR_US = 1.0  # a pair's last tiles finish later than a lone program's


def _ceil(dividend: int, divisor: int) -> int:
    """At least 1, so that an empty shape gets a row too."""
    return max(-(-dividend // divisor), 1)


def _program_counts(shape: Shape, device_info: DeviceInfo) -> list[int]:
    """For one and two programs an SM: the most whose shares line up with the sequences, and all that fit."""
    tiles, lanes, batch = _ceil(shape.kv_len, 64), m_blocks_of(shape), max(shape.batch, 1)
    counts = []
    for slots in (max(device_info.processors // lanes, 1), max(2 * device_info.processors // lanes, 1)):
        if batch <= slots:
            counts.append(batch * _ceil(tiles, _ceil(tiles, slots // batch)))
        elif batch % _ceil(batch, slots) == 0:
            counts.append(batch // _ceil(batch, slots))
        counts.append(slots)
    return [count * lanes for count in counts]


def _estimated_us(programs: int, kv_format: str, shape: Shape, device_info: DeviceInfo) -> float:
    tiles, lanes = _ceil(shape.kv_len, 64), m_blocks_of(shape)
    lone_us, pair_us, read_us = _TILE_US.get(kv_format, _TILE_US["fp8"])
    is_paired = programs > device_info.processors
    if is_paired and pair_us is None:
        return float("inf")
    step_us = (2 * pair_us if is_paired and pair_us else lone_us) * (_WIDE_SLOWDOWN if block_rows_of(shape) > 16 else 1)
    batch, shares = max(shape.batch, 1), programs // lanes
    share = _ceil(batch * tiles, shares)
    read_us /= lanes
    busiest_us = share * max(step_us, 2 * read_us / _GREED if is_paired else 0)
    further_jobs = max(share / tiles - (shares % batch == 0 or batch % shares == 0), 0)
    return (
        max(busiest_us, batch * tiles * lanes * read_us / device_info.processors)
        + further_jobs * _JOB_US / (1 + is_paired)
        + (_MERGE_US * (1 + is_paired) if share % tiles else 0)
        + (_PAIR_US if is_paired else 0)
    )


def hopper_rows(kv_format: str, shape: Shape, device_info: DeviceInfo) -> list[HopperRow]:
    """The rows worth trying, the likeliest to be fastest first."""
    counts = _program_counts(shape, device_info)
    counts.sort(key=lambda programs: _estimated_us(programs, kv_format, shape, device_info))
    counts.append(max(counts[0] // 2, 1))
    return [HopperRow(kv_format=kv_format, programs=count, stages=stages) for stages in (2, 3) for count in counts]
