"""Split-KV scheduling on the device, from lengths that the host never sees.

A unit of work is one tile of one sequence, for one pass over its query rows. The units of all sequences are laid end to
end, and each program takes a run of the same length, its quota. The piece of a run inside one sequence and pass is a
work item:

    sequences   |0 0 0 0 0 0 0 0 0|1|2 2 2 2 2|
    programs    |0 0 0 0 0|1 1 1 1 1|2 2 2 2 2|     sequence 0 is split, and its two partials are combined

If a quota that is hardly larger lets each sequence start with a fresh program, sequences are padded to whole runs
instead, so that no program has to start twice. Otherwise each pass may begin with a few empty units, `V.start_cost`,
which make up for the time that this takes.

Axis 1 of the grid counts these programs. Axis 0 counts m blocks: programs that read the same tiles side by side, each
for its own query rows of a pass.

With qo_indptr, sequences -1 and `batch` are made up. They have no keys and own any query rows before and after those
of the real ones, so that every output row is written.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.kernels.common.division import divide, quotient
from mixed_mla.kernels.common.kv_layout import saturate_index
from mixed_mla.kernels.common.params import KernelParams

MAX_UNITS = tl.constexpr(2**31 - 2**24)
MAX_SLACK = tl.constexpr(4)  # each further quota that is tried costs a reduction


class Span(NamedTuple):
    """A sequence's ranges, made safe to read and write."""

    q_begin: Any
    q_end: Any
    kv_start: Any  # as its layout counts
    kv_len: Any
    valid: Any


class Cursor(NamedTuple):
    """Where a program stands in the line of units."""

    unit: Any
    stop: Any
    quota: Any
    total: Any  # the units of all programs, or -1 if sequences are padded
    is_countable: Any  # if not, every sequence counts as invalid, and so as one tile
    empty_units: Any  # at the start of each pass
    sequence: Any
    sequence_unit: Any  # the first unit of that sequence
    claimed: Any  # query tokens before this belong to earlier sequences
    entries: Any  # that sequence's, loaded a work item ahead


class WorkItem(NamedTuple):
    """Every field is an int32."""

    sequence: Any
    q_begin: Any
    q_len: Any
    kv_start: Any
    kv_len: Any
    valid: Any
    first_row: Any  # within the sequence, whose rows run over heads first and query tokens second
    rows: Any  # 0 or less once the program has no more to do
    begin: Any  # tokens, within the sequence
    end: Any
    pass_unit: Any  # the unit of this pass's first tile, over all programs
    quota: Any
    run_limit: Any  # no run that has some of the pass goes on past this unit


class Split(NamedTuple):
    """The programs among which a work item's pass is divided."""

    first_program: Any
    partials: Any  # how many they are
    workers: Any  # the first so many of them end their runs here, so they are free to combine


@triton.jit
def _load_entries(params: KernelParams, sequence: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """What the index tensors say of one sequence, or of a block of them."""
    entries = V.layout.load_extent(params, sequence, (sequence >= 0) & (sequence < params.batch), V)
    if V.qo_indptr_type != "":
        entries += (
            tl.load(params.qo_indptr + sequence, mask=(sequence >= 0) & (sequence <= params.batch), other=0),
            tl.load(params.qo_indptr + sequence + 1, mask=sequence < params.batch, other=0),
        )
    return entries


@triton.jit
def _span_of(
    params: KernelParams, sequence: tl.tensor, entries: tl.tuple, is_countable: tl.tensor, V: tl.constexpr
) -> Span:
    kv_start, kv_len, valid = V.layout.check_extent(params, entries, V)
    valid &= is_countable
    if V.qo_indptr_type != "":
        stated_begin, stated_end = saturate_index(entries[len(entries) - 2]), saturate_index(entries[len(entries) - 1])
        q_begin = tl.minimum(tl.maximum(stated_begin, 0), params.total_q)
        q_end = tl.minimum(tl.maximum(stated_end, 0), params.total_q)
        valid &= (sequence < 0) | (sequence >= params.batch) | ((q_begin == stated_begin) & (q_end == stated_end))
        q_end = tl.where(sequence == params.batch, params.total_q, q_end)
    else:
        q_begin = sequence * params.q_len
        q_end = q_begin + tl.where(sequence < params.batch, params.q_len, 0)
    return Span(q_begin, q_end, kv_start, tl.where(valid, kv_len, 0), valid)


@triton.jit
def count_tiles(tokens: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """At least one, since a sequence with no keys still has rows to write."""
    return quotient(tl.maximum(tokens - 1, 0), V.block_n) + 1


@triton.jit
def _count_passes(params: KernelParams, sequence: tl.tensor, span: Span, V: tl.constexpr) -> tl.tensor:
    q_len = tl.maximum(span.q_end - span.q_begin, 0) if V.qo_indptr_type != "" else params.q_len
    passes = divide(q_len * params.heads + (V.block_m * tl.num_programs(0) - 1), params.by_pass_rows)
    return passes if V.qo_indptr_type != "" else tl.where(sequence < params.batch, passes, 0)


@triton.jit
def _read_block(params: KernelParams, sequence: tl.tensor, is_countable: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Each sequence's passes, tiles and first query token."""
    span = _span_of(params, sequence, _load_entries(params, sequence, V), is_countable, V)
    return _count_passes(params, sequence, span, V), count_tiles(span.kv_len, V), span.q_begin


@triton.jit
def _least_quota(params: KernelParams, total: tl.tensor) -> tl.tensor:
    return tl.maximum(divide(total + tl.num_programs(1) - 1, params.by_programs), 1)


@triton.jit
def _choose_quota(params: KernelParams, units: tl.tensor, unpadded: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The quota, and whether to pad, from each sequence's units and the quota without padding."""
    least = _least_quota(params, tl.sum(units, 0))
    most = tl.minimum(unpadded + 1 + quotient(least, 16), least + MAX_SLACK)
    quota, fits = least - 1, least < 0
    while ~fits & (quota < most):
        quota += 1
        fits = tl.sum(quotient(units + quota - 1, quota), 0) <= tl.num_programs(1)
    return tl.where(fits, quota, unpadded), fits


@triton.jit
def _find_unit(units: tl.tensor, q_begin: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """Of a block's sequences that end at or before its `unit`: their count, their units, and their first query
    tokens."""
    # With a second axis, since Gluon scans no slice layout, and that is how every warp can hold the whole block.
    is_passed = tl.sum(tl.cumsum(units[None, :], 1), 0) <= unit
    return tl.sum(is_passed.to(tl.int32), 0), tl.sum(tl.where(is_passed, units, 0), 0), tl.where(is_passed, q_begin, 0)


@triton.jit
def _start_in_one_block(params: KernelParams, sequence: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The quota and total; the first sequence of the run, counted within the block, and its first unit; `claimed`; and
    `is_countable`."""
    passes, tiles, q_begin = _read_block(params, sequence, True, V)
    units = passes * (tiles + V.start_cost)
    total = tl.sum(units, 0)
    quota, is_padded = _choose_quota(params, passes * tiles, _least_quota(params, total), V)
    units = tl.where(is_padded, quotient(passes * tiles + quota - 1, quota) * quota, units)
    passed, passed_units, claimed = _find_unit(units, q_begin, tl.program_id(1) * quota)
    return quota, tl.where(is_padded, -1, total), passed, passed_units, tl.max(claimed, 0), total >= 0


@triton.jit
def as_uniform(flag: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The same flag, by way of an integer reduction within each warp. `index` counts from 0 or 1.

    After a shuffle, ptxas no longer knows that all threads agree, and compiles every later branch as if they might not.
    """
    return tl.max(tl.where(flag, 1, -index), 0) > 0


@triton.jit
def _start_among_blocks(params: KernelParams, sequence: tl.tensor, count: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """As `_start_in_one_block`, for any count of sequences."""
    units, all_passes, rough = sequence * 0, sequence * 0, (sequence * 0).to(tl.float32)
    for first in range(0, count, sequence.shape[0]):
        passes, tiles, _ = _read_block(params, first + sequence, True, V)
        tiles += V.start_cost
        units, all_passes, rough = units + passes * tiles, all_passes + passes, rough + passes.to(tl.float32) * tiles
    is_countable = as_uniform(tl.sum(rough, 0) < MAX_UNITS * 1.0, sequence + 1)  # float32 is close enough for that
    # If even the passes may be too many, the host has written NaN, and no program has work.
    total = tl.sum(
        tl.where(is_countable, units, tl.where(params.may_overflow > 1, 0, all_passes * (1 + V.start_cost))), 0
    )
    quota = _least_quota(params, total)
    unit = tl.program_id(1) * quota
    passed, passed_units, claimed, start = total * 0, total * 0, sequence * 0, total * 0
    while (passed == start) & (unit < total):
        passes, tiles, q_begin = _read_block(params, start + sequence, is_countable, V)
        more, more_units, more_claimed = _find_unit(passes * (tiles + V.start_cost), q_begin, unit - passed_units)
        passed, passed_units, claimed = passed + more, passed_units + more_units, tl.maximum(claimed, more_claimed)
        start += sequence.shape[0]
    return quota, total, passed, passed_units, tl.max(claimed, 0), is_countable


@triton.jit
def load_offsets(params: KernelParams, index: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Those entries of a ragged batch's kv_indptr, and of its qo_indptr if it has one."""
    entry = tl.minimum(index, params.batch)
    offsets: tl.tuple = (tl.load(params.kv_indptr + entry),)
    if V.qo_indptr_type != "":
        offsets += (tl.load(params.qo_indptr + entry),)
    return offsets


@triton.jit
def _unlike_guess(params: KernelParams, index: tl.tensor, offsets: tl.tuple) -> tl.tensor:
    entry = tl.minimum(index, params.batch)
    differ = saturate_index(offsets[0]) ^ entry * params.uniform_kv_len
    if len(offsets) > 1:
        differ |= saturate_index(offsets[1]) ^ entry * params.q_len
    return differ


@triton.jit
def offsets_are_uniform(params: KernelParams, index: tl.tensor, V: tl.constexpr, loaded: tl.tuple = None) -> tl.tensor:
    """Whether a ragged batch's offsets are exactly the multiples of the lengths that the host guessed.

    `loaded` is what `load_offsets` returned for `index`, if the caller asked early.
    """
    differ = _unlike_guess(params, index, load_offsets(params, index, V) if loaded is None else loaded)
    for first in range(index.shape[0], params.batch + 1, index.shape[0]):
        differ |= _unlike_guess(params, first + index, load_offsets(params, first + index, V))
    return (tl.max((differ != 0).to(tl.int32), 0) == 0) & (params.uniform_kv_len > 0)


@triton.jit
def uniform_start(params: KernelParams) -> tl.tuple:
    """The first sequence of this program's run and its first unit, if the batch is uniform. It reads no memory."""
    sequence = divide(tl.program_id(1) * params.uniform_quota, params.by_uniform_pitch)
    return sequence, sequence * params.uniform_pitch


@triton.jit
def _range_of(sequence: tl.tensor, length: tl.tensor, indptr: tl.tensor) -> tl.tuple:
    """What a uniform batch's `indptr` holds for that sequence."""
    begin = (sequence * length).to(indptr.dtype.element_ty)
    return begin, begin + length


@triton.jit
def _cursor_at(start: tl.tuple, empty_units: tl.tensor, entries: tl.tuple) -> Cursor:
    quota, total, sequence, sequence_unit, claimed, is_countable = start
    unit = tl.program_id(1) * quota
    stop = tl.where(total < 0, unit + quota, tl.minimum(unit + quota, total))
    return Cursor(unit, stop, quota, total, is_countable, empty_units, sequence, sequence_unit, claimed, entries)


@triton.jit
def uniform_cursor(params: KernelParams, V: tl.constexpr) -> Cursor:
    """The start of this program's run, if `offsets_are_uniform`. It reads no memory."""
    sequence, sequence_unit = uniform_start(params)
    is_padded = params.uniform_pitch > count_tiles(params.uniform_kv_len, V)
    total = tl.where(is_padded & (sequence < params.batch), -1, params.batch * params.uniform_pitch)
    entries = _range_of(sequence, params.uniform_kv_len, params.kv_indptr)
    if V.qo_indptr_type != "":
        entries += _range_of(sequence, params.q_len, params.qo_indptr)
    return _cursor_at(
        (params.uniform_quota, total, sequence, sequence_unit, total * 0, total == total), total * 0, entries
    )


@triton.jit
def scanned_cursor(params: KernelParams, index: tl.tensor, V: tl.constexpr, short_index: tl.tensor = None) -> Cursor:
    """The start of this program's run. `index` counts from 0, and its size is how many sequences are read at once.

    A batch that fits `short_index` takes fewer instructions, for a second copy of the code.
    """
    MADE_UP: tl.constexpr = 1 if V.qo_indptr_type != "" else 0
    count = params.batch + 2 * MADE_UP
    if short_index is not None and (count <= short_index.shape[0]) & (params.may_overflow == 0):
        quota, total, passed, sequence_unit, claimed, is_countable = _start_in_one_block(
            params, short_index - MADE_UP, V
        )
    elif (count <= index.shape[0]) & (params.may_overflow == 0):
        quota, total, passed, sequence_unit, claimed, is_countable = _start_in_one_block(params, index - MADE_UP, V)
    else:
        quota, total, passed, sequence_unit, claimed, is_countable = _start_among_blocks(
            params, index - MADE_UP, count, V
        )
    start = quota, total, passed - MADE_UP, sequence_unit, claimed, is_countable
    return _cursor_at(start, tl.where(total < 0, 0, V.start_cost), _load_entries(params, passed - MADE_UP, V))


@triton.jit
def first_cursor(params: KernelParams, index: tl.tensor, V: tl.constexpr) -> Cursor:
    """Whichever of the two applies."""
    if False if V.layout.has_ids else offsets_are_uniform(params, index, V):
        at = uniform_cursor(params, V)
    else:
        at = scanned_cursor(params, index, V)
    return at


@triton.jit
def _take_work_item(params: KernelParams, at: Cursor, V: tl.constexpr) -> tl.tuple:
    span = _span_of(params, at.sequence, at.entries, at.is_countable, V)
    pass_units = count_tiles(span.kv_len, V) + at.empty_units
    sequence_stop = at.sequence_unit + _count_passes(params, at.sequence, span, V) * pass_units
    within, earlier_passes = at.unit - at.sequence_unit, at.unit * 0
    if within >= pass_units:  # rare: the sequence has more query rows than the m blocks hold
        earlier_passes = quotient(within, pass_units)
        within -= earlier_passes * pass_units
    count = tl.minimum(pass_units - within, tl.minimum(at.stop, sequence_stop) - at.unit)
    first_tile, stop_tile = tl.maximum(within - at.empty_units, 0), within + count - at.empty_units

    # Offsets that run backwards must not give one output row two writers.
    q_begin = tl.maximum(span.q_begin, at.claimed) if V.qo_indptr_type != "" else span.q_begin
    valid = span.valid & ((q_begin == span.q_begin) | (at.sequence == params.batch))
    q_len = span.q_end - q_begin
    first_row = (earlier_passes * tl.num_programs(0) + tl.program_id(0)) * V.block_m
    rows = tl.where(stop_tile > first_tile, tl.minimum(q_len * params.heads - first_row, V.block_m), 0)
    end = tl.minimum(stop_tile * V.block_n, span.kv_len)

    work = WorkItem(
        sequence=at.sequence,
        q_begin=q_begin,
        q_len=q_len,
        kv_start=span.kv_start,
        kv_len=span.kv_len,
        valid=valid.to(tl.int32),
        first_row=first_row,
        rows=rows,
        begin=first_tile * V.block_n,
        end=end,
        pass_unit=at.unit - within + at.empty_units,
        quota=at.quota,
        run_limit=tl.where(at.total < 0, sequence_stop, at.total),
    )

    unit = at.unit + count
    done = unit >= sequence_stop
    sequence, sequence_unit = at.sequence + done.to(tl.int32), tl.where(done, unit, at.sequence_unit)
    unit = tl.where(done & (at.total < 0), at.stop, unit)
    entries = _load_entries(params, sequence, V)
    return work, Cursor(
        unit, at.stop, at.quota, at.total, at.is_countable, at.empty_units, sequence, sequence_unit, q_begin, entries
    )


@triton.jit
def next_work_item(params: KernelParams, at: Cursor, V: tl.constexpr) -> tl.tuple:
    """The next item that has rows for this m block, or one with none at the end of the run; and the cursor after it."""
    zero = at.unit * 0
    work = WorkItem(zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero)
    while (work.rows <= 0) & (at.unit < at.stop):
        work, at = _take_work_item(params, at, V)
    return work, at


@triton.jit
def split_of(work: WorkItem, V: tl.constexpr) -> Split:
    pass_stop = work.pass_unit + count_tiles(work.kv_len, V)
    first_program, last_program = quotient(work.pass_unit, work.quota), quotient(pass_stop - 1, work.quota)
    last_goes_on = pass_stop < tl.minimum((last_program + 1) * work.quota, work.run_limit)
    partials = last_program + 1 - first_program
    return Split(first_program, partials, partials - last_goes_on.to(tl.int32))
