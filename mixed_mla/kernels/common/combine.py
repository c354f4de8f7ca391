"""Turns a job's sums into output rows, merging the parts of a sequence that was cut.

The inner loop lends two functions, because Triton and Gluon lay tensors out differently:
`write(pointer, values, rows)` stores the first rows of a block, and `box(PARTS, CHUNKS)` gives the index vectors of a
(PARTS, CHUNKS, 8) block.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import LATENT, SLATE, Call
from mixed_mla.kernels.common.scheduler import Job, quotient
from mixed_mla.kernels.common.softmax import LOG2_E, LOWEST, raise_top

_ROUND = tl.constexpr(1 << 17)


class Cut(NamedTuple):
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
    top: Any  # the score whose weight is 1
    total: Any  # the sum of weights; NaN if the job met a bad page
    row: Any  # counts from 0


@triton.jit
def _seat(program: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The place in the scratch of that program of this lane."""
    return program * V.lanes + tl.program_id(0)


@triton.jit
def _part_row(first_program: tl.tensor, part: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A part's first scratch row. A program keeps the start of a sequence apart from the end of the one before."""
    return (_seat(first_program + part, V) * 2 + (part == 0).to(tl.int32)) * V.rows


@triton.jit
def _reciprocal(total: tl.tensor) -> tl.tensor:
    """A row with no keys gives zeros, and NaN stays NaN."""
    return 1.0 / tl.where(total == 0.0, 1.0, total)


@triton.jit
def _store_lse(call: Call, out_row: tl.tensor, top: tl.tensor, total: tl.tensor, mask: tl.tensor) -> None:
    if call.wants_lse:
        tl.store(call.lse + out_row, (top + tl.log2(total)) * (1.0 / LOG2_E), mask=mask)


@triton.jit
def _merge_slice(
    call: Call, cut: Cut, kv_scale: tl.tensor, box: tl.constexpr, PARTS: tl.constexpr, V: tl.constexpr
) -> None:
    """Works on PARTS parts of CHUNKS runs of 8 columns at a time, always in the same order, so the bits repeat."""
    CHUNKS: tl.constexpr = 1024 // PARTS
    part, chunk, within = box(PARTS, CHUNKS)
    parts, stats = call.parts.to(tl.pointer_type(V.part_type)), call.stats.to(tl.pointer_type(tl.int64))
    for step in range(cut.worker, tl.cdiv(cut.rows * (LATENT // 8), CHUNKS), cut.workers):
        element = (step * CHUNKS + chunk).to(tl.uint32) * 8
        row = element // LATENT
        top = tl.max(row, 0) * 0 + LOWEST
        total = (row * 0).to(tl.float32)
        merged = tl.expand_dims(total, 2) + (within * 0).to(tl.float32)
        first = 0
        while first < cut.parts:
            # Loads need no mask: a part past the last repeats it with no weight, and spare rows are not stored.
            source = _part_row(cut.first_program, tl.minimum(first + part, cut.parts - 1), V).to(tl.uint32)
            values = tl.load(parts + tl.expand_dims(source * LATENT + element, 2) + within, cache_modifier=".cg")
            pairs = tl.load(stats + (source + row), cache_modifier=".cg")
            tops = pairs.to(tl.int32).to(tl.float32, bitcast=True)
            totals = tl.where(first + part < cut.parts, (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True), 0.0)
            top, decay = raise_top(tops, top, 0)
            weights = totals * tl.exp2(tops - top[None, :])
            total = total * decay + tl.sum(weights, 0, keep_dims=True)
            weighted = values.to(tl.float32) * tl.expand_dims(weights, 2)
            merged = merged * tl.expand_dims(decay, 2) + tl.sum(weighted, 0, keep_dims=True)
            first += PARTS
        merged = merged * tl.expand_dims(_reciprocal(total) * (1.0 / V.part_gain), 2) * kv_scale
        live = row.to(tl.int32) < cut.rows
        out = call.out + cut.out_row.to(tl.int64) * LATENT + tl.expand_dims(element, 2) + within
        tl.store(out, merged, mask=tl.expand_dims(live, 2))
        _store_lse(call, cut.out_row + row, top[None, :], total, live & (element % LATENT == 0))


@triton.jit
def _merge_cut(
    call: Call, cut: Cut, kv_scale: tl.tensor, box: tl.constexpr, V: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr
) -> None:
    """Bisects for the first merge size that has this program's whole slice in flight at once, or else the last."""
    MIDDLE: tl.constexpr = (LOW + HIGH) // 2
    PARTS: tl.constexpr = V.merge_sizes[MIDDLE]
    if LOW == HIGH:
        _merge_slice(call, cut, kv_scale, box, PARTS, V)
    elif cut.parts <= PARTS:
        _merge_cut(call, cut, kv_scale, box, V, LOW, MIDDLE)
    else:
        _merge_cut(call, cut, kv_scale, box, V, MIDDLE + 1, HIGH)


@triton.jit
def _meet(counter: tl.tensor, cut: Cut, V: tl.constexpr) -> tl.tuple:
    """Counts this program's part in. Returns whether it is to merge its own slice, and whether it is to merge all.

    A counter's bits are:   | round: 15 | arrivals: 16 | gave up: 1 |
    The arrivals of a cut add up to one round exactly, so the counter needs no reset. A worker waits for the round to
    change, but not for ever, since the programs it waits for may need its place to run. If it gives up, the last
    arrival merges alone.
    """
    step = tl.where(cut.worker == 0, _ROUND - 2 * (cut.parts - 1), 2)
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
        if cut.worker < cut.workers:
            polls = 0
            while ~ready & (polls < V.patience):
                ready = (tl.atomic_add(counter, 0, sem="acquire", scope="gpu") ^ before) & -_ROUND != 0
                polls += 1
            if not ready:
                ready = (tl.atomic_or(counter, 1, sem="acq_rel", scope="gpu") ^ before) & -_ROUND != 0
                if ready:  # the last part came in between
                    tl.atomic_and(counter, -2, sem="relaxed", scope="gpu")
    return ready, alone


@triton.jit
def _own_note(call: Call, V: tl.constexpr) -> tl.tensor:
    """Where this program leaves a Cut for the second launch."""
    return call.counters + _seat(tl.program_id(1), V) * SLATE + 1


@triton.jit
def strike_note(call: Call, V: tl.constexpr) -> None:
    """Sets its rows to 0. The first launch does this, so that a call cut short between the two leaves no trace."""
    tl.store(_own_note(call, V) + 1, 0)


@triton.jit
def _join(call: Call, cut: Cut, kv_scale: tl.tensor, box: tl.constexpr, V: tl.constexpr) -> None:
    """Follows the store of this program's part."""
    if V.merge != "launch":
        ready, alone = _meet(call.counters + _seat(cut.first_program, V) * SLATE, cut, V)
        if alone | (ready & (cut.worker < cut.workers)):
            worker, workers = tl.where(alone, 0, cut.worker), tl.where(alone, 1, cut.workers)
            own = Cut(cut.out_row, cut.rows, cut.first_program, cut.parts, worker, workers)
            _merge_cut(call, own, kv_scale, box, V, 0, len(V.merge_sizes) - 1)
    elif cut.worker < cut.workers:
        for field in tl.static_range(len(cut)):
            tl.store(_own_note(call, V) + field, cut[field])


@triton.jit
def merge_noted_cut(call: Call, kv_scale: tl.tensor, box: tl.constexpr, V: tl.constexpr) -> None:
    """The second launch: merges the slice that this program of the first noted down."""
    note = _own_note(call, V)
    cut = Cut(
        tl.load(note), tl.load(note + 1), tl.load(note + 2), tl.load(note + 3), tl.load(note + 4), tl.load(note + 5)
    )
    if cut.rows > 0:
        _merge_cut(call, cut, kv_scale, box, V, 0, len(V.merge_sizes) - 1)


@triton.jit
def finish_job(
    call: Call,
    job: Job,
    share: tl.tensor,
    sums: Sums,
    kv_scale: tl.tensor,
    write: tl.constexpr,
    box: tl.constexpr,
    V: tl.constexpr,
) -> None:
    total = tl.where(job.span.valid, sums.total, float("nan"))
    out_row = job.span.q_begin * call.heads + job.first_row
    if (job.begin == 0) & (job.end == job.span.kv_len):
        means = sums.weighted * tl.expand_dims(_reciprocal(total) * (1.0 / V.weight_gain), 1)
        write(call.out + out_row.to(tl.int64) * LATENT, means * kv_scale, job.rows)
        _store_lse(call, out_row + sums.row, sums.top, total, sums.row < job.rows)
    else:
        first_program = quotient(job.first_unit, share)
        part = tl.program_id(1) - first_program
        place = _part_row(first_program, part, V)
        means = sums.weighted * tl.expand_dims(_reciprocal(total) * (V.part_gain / V.weight_gain), 1)
        write(call.parts.to(tl.pointer_type(V.part_type)) + place * LATENT, means, job.rows)
        pairs = sums.top.to(tl.uint32, bitcast=True).to(tl.int64) | total.to(tl.int32, bitcast=True).to(tl.int64) << 32
        tl.store(call.stats.to(tl.pointer_type(tl.int64)) + place + sums.row, pairs)
        # The workers are the programs whose share ends here: one with more to do must not wait.
        stop = job.first_unit + job.units
        parts, workers = quotient(stop - 1, share) + 1 - first_program, quotient(stop, share) - first_program
        _join(call, Cut(out_row, job.rows, first_program, parts, part, workers), kv_scale, box, V)
