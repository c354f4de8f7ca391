"""Cuts a batch into equal shares on the device, from lengths that the host never sees.

A unit of work is one tile of one sequence for one block of query rows. The units of all sequences are laid end to
end, each program takes an equal run of them, and the piece of a run inside one sequence and row block is a Job:

    sequences   |0 0 0 0 0 0 0 0 0|1|2 2 2 2 2|
    programs    |0 0 0 0 0|1 1 1 1 1|2 2 2 2 2|     sequence 0 is cut into two parts, which are merged

Sequences -1 and `batch` are made up. They have no keys and own any query rows before and after those of the real
ones, so that every output row is written.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import KernelParams

SCAN = tl.constexpr(512)  # sequences read in one step


class Span(NamedTuple):
    """A sequence's ranges, made safe to read and write."""

    q_begin: Any
    q_end: Any
    kv_begin: Any
    kv_len: Any
    valid: Any


class Cursor(NamedTuple):
    """Where a program stands in the line of units."""

    unit: Any
    stop: Any
    tiles_per_program: Any  # units a program
    sequence: Any
    sequence_unit: Any  # the first unit of that sequence
    claimed: Any  # query tokens before this belong to earlier sequences


class WorkItem(NamedTuple):
    sequence: Any
    span: Any
    first_row: Any  # within the sequence, whose rows run over heads first and query tokens second
    rows: Any  # 0 or less if there is nothing to do
    begin: Any  # tokens, within the sequence
    end: Any
    first_unit: Any  # of this row block, over all programs
    units: Any


@triton.jit
def quotient(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """For numbers that are not negative, which take fewer instructions as unsigned ones."""
    return (tl.cast(dividend, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)


@triton.jit
def _span_of(params: KernelParams, sequence: tl.tensor, V: tl.constexpr) -> Span:
    """For one sequence number or a block of them."""
    real = (sequence >= 0) & (sequence < params.batch)
    if V.page_size:
        q_begin = tl.minimum(tl.maximum(sequence, 0), params.batch) * params.q_len
        q_end = tl.minimum(sequence + 1, params.batch) * params.q_len
        kv_len = tl.load(params.kv_index + sequence, mask=real, other=0)
        kv_begin = kv_len * 0
        valid = (kv_len >= 0) & (kv_len <= params.kv_len)
    else:
        stated_begin = tl.load(params.qo_indptr + sequence, mask=(sequence >= 0) & (sequence <= params.batch), other=0)
        stated_end = tl.load(params.qo_indptr + sequence + 1, mask=sequence < params.batch, other=0)
        kv_begin = tl.load(params.kv_index + sequence, mask=real, other=0)
        kv_end = tl.load(params.kv_index + sequence + 1, mask=real, other=0)
        q_begin = tl.minimum(tl.maximum(stated_begin, 0), params.total_q)
        q_end = tl.where(
            sequence == params.batch, params.total_q, tl.minimum(tl.maximum(stated_end, 0), params.total_q)
        )
        kv_len = kv_end - kv_begin
        valid = (kv_begin >= 0) & (kv_begin <= kv_end) & (kv_end <= params.capacity)
        valid &= ~real | ((q_begin == stated_begin) & (q_end == stated_end))
    return Span(q_begin, q_end, kv_begin, tl.where(valid, kv_len, 0), valid)


@triton.jit
def _tiles_of(span: Span, V: tl.constexpr) -> tl.tensor:
    """At least one, since a sequence with no keys still has rows to write."""
    return tl.maximum(span.kv_len - 1, 0) // V.tile + 1


@triton.jit
def _units_of(params: KernelParams, span: Span, V: tl.constexpr) -> tl.tensor:
    rows = tl.maximum(span.q_end - span.q_begin, 0) * params.heads
    return quotient(rows + (V.rows * V.m_blocks - 1), V.rows * V.m_blocks) * _tiles_of(span, V)


@triton.jit
def _search(params: KernelParams, unit: tl.tensor, index: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The sequence that holds `unit`, its first unit, and the query tokens claimed before it."""
    passed, passed_units, claimed = index * 0, index * 0, index * 0
    first, first_unit = -1, 0
    while (first <= params.batch) & (first_unit <= unit):
        span = _span_of(params, index + first, V)
        units = _units_of(params, span, V)
        is_passed = first_unit + tl.cumsum(units, 0) <= unit
        passed += is_passed.to(tl.int32)
        passed_units += tl.where(is_passed, units, 0)
        claimed = tl.maximum(claimed, tl.where(is_passed, span.q_begin, 0))
        first += SCAN
        first_unit += tl.sum(units, 0)
    return tl.sum(passed, 0) - 1, tl.sum(passed_units, 0), tl.max(claimed, 0)


@triton.jit
def offsets_are_uniform(params: KernelParams, index: tl.tensor) -> tl.tensor:
    """Whether the offsets are exactly the multiples of the hinted lengths, and cover all of Q."""
    differ = index * 0 + (params.batch * params.q_len ^ params.total_q)
    for first in range(0, params.batch + 1, SCAN):
        entry = tl.minimum(first + index, params.batch)
        differ |= tl.load(params.qo_indptr + entry) ^ entry * params.q_len
        differ |= tl.load(params.kv_index + entry) ^ entry * params.kv_len
    return tl.max((differ != 0).to(tl.int32), 0) == 0


@triton.jit
def _lengths_fill_the_table(params: KernelParams, index: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Whether every paged sequence has as many tiles as the block table has room for."""
    tiles = _tiles_of(Span(0, 0, 0, params.kv_len, True), V)
    differ = index * 0
    for first in range(0, params.batch, SCAN):
        differ |= _tiles_of(_span_of(params, tl.minimum(first + index, params.batch - 1), V), V) ^ tiles
    return tl.max(differ, 0) == 0


@triton.jit
def uniform_share(params: KernelParams) -> Cursor:
    """This program's run of units if every sequence has the hinted lengths. It reads no memory."""
    unit = tl.program_id(1) * params.uniform_share
    sequence = quotient(unit, params.uniform_pitch)
    # Where the host has left gaps between the sequences, a run ends with its own.
    last = tl.where(
        params.uniform_pitch == params.uniform_units, params.batch - 1, tl.minimum(sequence, params.batch - 1)
    )
    stop = tl.minimum(unit + params.uniform_share, last * params.uniform_pitch + params.uniform_units)
    return Cursor(unit, stop, params.uniform_share, sequence, sequence * params.uniform_pitch, sequence * 0)


@triton.jit
def _counted_share(params: KernelParams, index: tl.tensor, V: tl.constexpr) -> Cursor:
    units = index * 0
    for first in range(-1, params.batch + 1, SCAN):
        units += _units_of(params, _span_of(params, first + index, V), V)
    total = tl.sum(units, 0)
    tiles_per_program = quotient(total + tl.num_programs(1) - 1, tl.num_programs(1))
    unit = tl.program_id(1) * tiles_per_program
    sequence, sequence_unit, claimed = _search(params, unit, index, V)
    return Cursor(
        unit, tl.minimum(unit + tiles_per_program, total), tiles_per_program, sequence, sequence_unit, claimed
    )


@triton.jit
def take_share(params: KernelParams, index: tl.tensor, V: tl.constexpr) -> Cursor:
    """This program's run of units. `index` counts from 0 to SCAN - 1."""
    at = uniform_share(params)
    is_uniform = _lengths_fill_the_table(params, index, V) if V.page_size else offsets_are_uniform(params, index)
    if ~is_uniform | (at.tiles_per_program == 0):
        at = _counted_share(params, index, V)
    return at


@triton.jit
def next_work_item(params: KernelParams, at: Cursor, V: tl.constexpr) -> tl.tuple:
    """The job at the cursor, and the cursor after it."""
    span = _span_of(params, at.sequence, V)
    tiles = _tiles_of(span, V)
    sequence_stop = at.sequence_unit + _units_of(params, span, V)
    tile, block = at.unit - at.sequence_unit, at.unit * 0
    if tile >= tiles:  # rare: the sequence has more query rows than the lanes hold
        block = tile // tiles
        tile -= block * tiles
    count = tl.minimum(tiles - tile, tl.minimum(at.stop, sequence_stop) - at.unit)

    # Offsets that run backwards must not give one output row two writers.
    q_begin = tl.maximum(span.q_begin, at.claimed)
    valid = span.valid & ((q_begin == span.q_begin) | (at.sequence == params.batch))
    span = Span(q_begin, span.q_end, span.kv_begin, span.kv_len, valid)
    first_row = (block * V.m_blocks + tl.program_id(0)) * V.rows
    rows = tl.minimum((span.q_end - q_begin) * params.heads - first_row, V.rows)
    end = tl.minimum((tile + count) * V.tile, span.kv_len)
    work = WorkItem(at.sequence, span, first_row, rows, tile * V.tile, end, at.unit - tile, tiles)

    unit = at.unit + count
    done = unit == sequence_stop
    sequence_unit = tl.where(done, unit, at.sequence_unit)
    return work, Cursor(unit, at.stop, at.tiles_per_program, at.sequence + done.to(tl.int32), sequence_unit, q_begin)
