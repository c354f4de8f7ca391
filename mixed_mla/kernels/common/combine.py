"""Turns a job's sums into output rows, merging the parts of a sequence that was cut.

The inner loop lends two functions, because Triton and Gluon lay tensors out differently:
`write(pointer, values, rows)` stores the first rows of a block, and `box(PARTS, CHUNKS)` gives the index vectors of a
(PARTS, CHUNKS, 8) block.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import LATENT, SYNC_SLOT, KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, quotient
from mixed_mla.kernels.common.softmax import LOG2_E, LOWEST, update_row_max

_ROUND = tl.constexpr(1 << 17)


class Split(NamedTuple):
    """A block of rows whose tokens went to several programs, and which slice of it this program merges."""

    out_row: Any
    rows: Any
    first_program: Any
    parts: Any
    worker: Any
    workers: Any


class Sums(NamedTuple):
    """What an inner loop computes for each row."""

    weighted: Any  # (rows, 512): stored values times weights, times the variant's weight_gain
    row_max: Any  # the score whose weight is 1
    total: Any  # the sum of weights; NaN if the job met a bad page
    row: Any  # counts from 0


@triton.jit
def _slot_index(program: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The place in the scratch of that program of this lane."""
    return program * V.m_blocks + tl.program_id(0)


@triton.jit
def _part_row(first_program: tl.tensor, part: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A part's first scratch row. A program keeps the start of a sequence apart from the end of the one before."""
    return (_slot_index(first_program + part, V) * 2 + (part == 0).to(tl.int32)) * V.rows


@triton.jit
def _reciprocal(total: tl.tensor) -> tl.tensor:
    """A row with no keys gives zeros, and NaN stays NaN."""
    return 1.0 / tl.where(total == 0.0, 1.0, total)


@triton.jit
def _store_lse(params: KernelParams, out_row: tl.tensor, row_max: tl.tensor, total: tl.tensor, mask: tl.tensor) -> None:
    if params.wants_lse:
        tl.store(params.lse + out_row, (row_max + tl.log2(total)) * (1.0 / LOG2_E), mask=mask)


@triton.jit
def _merge_slice(
    params: KernelParams, split: Split, kv_scale: tl.tensor, box: tl.constexpr, PARTS: tl.constexpr, V: tl.constexpr
) -> None:
    """Works on PARTS parts of CHUNKS runs of 8 columns at a time, always in the same order, so the bits repeat."""
    CHUNKS: tl.constexpr = 1024 // PARTS
    part, chunk, within = box(PARTS, CHUNKS)
    parts, stats = params.parts.to(tl.pointer_type(V.part_type)), params.stats.to(tl.pointer_type(tl.int64))
    for step in range(split.worker, tl.cdiv(split.rows * (LATENT // 8), CHUNKS), split.workers):
        element = (step * CHUNKS + chunk).to(tl.uint32) * 8
        row = element // LATENT
        row_max = tl.max(row, 0) * 0 + LOWEST
        total = (row * 0).to(tl.float32)
        merged = tl.expand_dims(total, 2) + (within * 0).to(tl.float32)
        first = 0
        while first < split.parts:
            # Loads need no mask: a part past the last repeats it with no weight, and spare rows are not stored.
            source = _part_row(split.first_program, tl.minimum(first + part, split.parts - 1), V).to(tl.uint32)
            values = tl.load(parts + tl.expand_dims(source * LATENT + element, 2) + within, cache_modifier=".cg")
            pairs = tl.load(stats + (source + row), cache_modifier=".cg")
            maxima = pairs.to(tl.int32).to(tl.float32, bitcast=True)
            totals = tl.where(first + part < split.parts, (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True), 0.0)
            row_max, alpha = update_row_max(maxima, row_max, 0)
            weights = totals * tl.exp2(maxima - row_max[None, :])
            total = total * alpha + tl.sum(weights, 0, keep_dims=True)
            weighted = values.to(tl.float32) * tl.expand_dims(weights, 2)
            merged = merged * tl.expand_dims(alpha, 2) + tl.sum(weighted, 0, keep_dims=True)
            first += PARTS
        merged = merged * tl.expand_dims(_reciprocal(total) * (1.0 / V.part_gain), 2) * kv_scale
        live = row.to(tl.int32) < split.rows
        out = params.out + split.out_row.to(tl.int64) * LATENT + tl.expand_dims(element, 2) + within
        tl.store(out, merged, mask=tl.expand_dims(live, 2))
        _store_lse(params, split.out_row + row, row_max[None, :], total, live & (element % LATENT == 0))


@triton.jit
def _merge_split(
    params: KernelParams,
    split: Split,
    kv_scale: tl.tensor,
    box: tl.constexpr,
    V: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
) -> None:
    """Bisects for the first merge size that has this program's whole slice in flight at once, or else the last."""
    MIDDLE: tl.constexpr = (LOW + HIGH) // 2
    PARTS: tl.constexpr = V.merge_sizes[MIDDLE]
    if LOW == HIGH:
        _merge_slice(params, split, kv_scale, box, PARTS, V)
    elif split.parts <= PARTS:
        _merge_split(params, split, kv_scale, box, V, LOW, MIDDLE)
    else:
        _merge_split(params, split, kv_scale, box, V, MIDDLE + 1, HIGH)


@triton.jit
def _meet(counter: tl.tensor, split: Split, V: tl.constexpr) -> tl.tuple:
    """Counts this program's part in. Returns whether it is to merge its own slice, and whether it is to merge all.

    A counter's bits are:   | round: 15 | arrivals: 16 | gave up: 1 |
    The arrivals of a cut add up to one round exactly, so the counter needs no reset. A worker waits for the round to
    change, but not for ever, since the programs it waits for may need its place to run. If it gives up, the last
    arrival merges alone.
    """
    step = tl.where(split.worker == 0, _ROUND - 2 * (split.parts - 1), 2)
    if V.arch.startswith("gfx9"):  # its barrier does not wait for stores, and only one wave runs the atomic's fence
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()  # every thread has stored its piece of the part
    before = tl.atomic_add(counter, step, sem="acq_rel", scope="gpu")
    ready = ((before + step) ^ before) & -_ROUND != 0
    alone = ready
    if V.merge == "wait":
        alone &= before & 1 == 1
        if alone:
            tl.atomic_and(counter, -2, sem="relaxed", scope="gpu")
        if split.worker < split.workers:
            polls = 0
            while ~ready & (polls < V.max_spins):
                ready = (tl.atomic_add(counter, 0, sem="acquire", scope="gpu") ^ before) & -_ROUND != 0
                polls += 1
            if not ready:
                ready = (tl.atomic_or(counter, 1, sem="acq_rel", scope="gpu") ^ before) & -_ROUND != 0
                if ready:  # the last part came in between
                    tl.atomic_and(counter, -2, sem="relaxed", scope="gpu")
    return ready, alone


@triton.jit
def _merge_descriptor(params: KernelParams, V: tl.constexpr) -> tl.tensor:
    """Where this program leaves a Cut for the second launch."""
    return params.counters + _slot_index(tl.program_id(1), V) * SYNC_SLOT + 1


@triton.jit
def clear_merge_descriptor(params: KernelParams, V: tl.constexpr) -> None:
    """Sets its rows to 0. The first launch does this, so that a call cut short between the two leaves no trace."""
    tl.store(_merge_descriptor(params, V) + 1, 0)


@triton.jit
def _join(params: KernelParams, split: Split, kv_scale: tl.tensor, box: tl.constexpr, V: tl.constexpr) -> None:
    """Follows the store of this program's part."""
    if V.merge != "launch":
        ready, alone = _meet(params.counters + _slot_index(split.first_program, V) * SYNC_SLOT, split, V)
        if alone | (ready & (split.worker < split.workers)):
            worker, workers = tl.where(alone, 0, split.worker), tl.where(alone, 1, split.workers)
            own = Split(split.out_row, split.rows, split.first_program, split.parts, worker, workers)
            _merge_split(params, own, kv_scale, box, V, 0, len(V.merge_sizes) - 1)
    elif split.worker < split.workers:
        for field in tl.static_range(len(split)):
            tl.store(_merge_descriptor(params, V) + field, split[field])


@triton.jit
def merge_described_split(params: KernelParams, kv_scale: tl.tensor, box: tl.constexpr, V: tl.constexpr) -> None:
    """The second launch: merges the slice that this program of the first noted down."""
    descriptor = _merge_descriptor(params, V)
    split = Split(
        tl.load(descriptor),
        tl.load(descriptor + 1),
        tl.load(descriptor + 2),
        tl.load(descriptor + 3),
        tl.load(descriptor + 4),
        tl.load(descriptor + 5),
    )
    if split.rows > 0:
        _merge_split(params, split, kv_scale, box, V, 0, len(V.merge_sizes) - 1)


@triton.jit
def finish_work_item(
    params: KernelParams,
    work: WorkItem,
    tiles_per_program: tl.tensor,
    sums: Sums,
    kv_scale: tl.tensor,
    write: tl.constexpr,
    box: tl.constexpr,
    V: tl.constexpr,
) -> None:
    total = tl.where(work.span.valid, sums.total, float("nan"))
    out_row = work.span.q_begin * params.heads + work.first_row
    if (work.begin == 0) & (work.end == work.span.kv_len):
        means = sums.weighted * tl.expand_dims(_reciprocal(total) * (1.0 / V.weight_gain), 1)
        write(params.out + out_row.to(tl.int64) * LATENT, means * kv_scale, work.rows)
        _store_lse(params, out_row + sums.row, sums.row_max, total, sums.row < work.rows)
    else:
        first_program = quotient(work.first_unit, tiles_per_program)
        part = tl.program_id(1) - first_program
        place = _part_row(first_program, part, V)
        means = sums.weighted * tl.expand_dims(_reciprocal(total) * (V.part_gain / V.weight_gain), 1)
        write(params.parts.to(tl.pointer_type(V.part_type)) + place * LATENT, means, work.rows)
        pairs = (
            sums.row_max.to(tl.uint32, bitcast=True).to(tl.int64) | total.to(tl.int32, bitcast=True).to(tl.int64) << 32
        )
        tl.store(params.stats.to(tl.pointer_type(tl.int64)) + place + sums.row, pairs)
        # The workers are the programs whose share ends here: one with more to do must not wait.
        stop = work.first_unit + work.units
        parts, workers = (
            quotient(stop - 1, tiles_per_program) + 1 - first_program,
            quotient(stop, tiles_per_program) - first_program,
        )
        _join(params, Split(out_row, work.rows, first_program, parts, part, workers), kv_scale, box, V)
