"""Combines the partials of a split sequence into output rows, each program a slice of them.

A vector is 16 bytes of a partial.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.kernels.common.division import divide, quotient
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.softmax import INFINITY, LOG2_E
from mixed_mla.kernels.common.tiling import Tiling
from mixed_mla.kernels.common.workspace import first_partial_row, partial_regions, sync_slot


class Slice(NamedTuple):
    """The merge descriptor: a block of rows whose tokens went to several programs, and one program's part in it."""

    out_row: Any
    rows: Any
    first_program: Any
    partials: Any
    rank: Any
    slices: Any  # 0 if this program combines nothing


@triton.jit
def safe_reciprocal(row_sum: tl.tensor) -> tl.tensor:
    """A row with no keys gives zeros, and NaN stays NaN."""
    return 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)


@triton.jit
def load_sinks(params: KernelParams, out_row: tl.tensor) -> tl.tensor:
    head = out_row - divide(out_row, params.by_heads) * params.heads
    has_sinks = tl.broadcast(params.has_sinks, head)[0]  # Triton 3.9's interpreter cannot broadcast a comparison
    return tl.load(params.sinks + head, mask=has_sinks != 0, other=-INFINITY)


@triton.jit
def finish_rows(
    params: KernelParams, out_row: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Stores the LSE where `mask` holds, and returns what normalises each row. A sink counts only in that."""
    if params.has_lse != 0:
        lse = tl.where((row_sum == 0.0) & (params.has_lse < 0), INFINITY, (row_max + tl.log2(row_sum)) * (1.0 / LOG2_E))
        tl.store(params.lse + out_row, lse, mask=mask)
    row_sum += tl.exp2(sink * LOG2_E - row_max)
    return safe_reciprocal(row_sum)


@triton.jit
def _merge(acc: tl.tensor, maxima: tl.tensor, sums: tl.tensor, ARE_MEANS: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    """Along an axis, into one acc, row_max and row_sum. `acc` has a further last axis."""
    row_max = tl.max(maxima, AXIS, keep_dims=True)
    alpha = tl.exp2(maxima - row_max)
    sums *= alpha
    acc = tl.sum(acc * tl.expand_dims(sums if ARE_MEANS else alpha, -1), AXIS, keep_dims=True)
    return acc, row_max, tl.sum(sums, AXIS, keep_dims=True)


@triton.jit
def _weigh_partials(
    params: KernelParams, piece: Slice, partial: tl.tensor, vector: tl.tensor, within: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Each group's acc, row_max and row_sum. No load needs a mask: one past the last repeats it, unweighted."""
    statistics, partials = partial_regions(params, V)
    first = first_partial_row(piece.first_program, V)
    source = (tl.minimum(partial, piece.partials - 1) * V.block_m).to(tl.uint32)
    place = tl.expand_dims(source * V.latent + vector * V.partial_vector, -1)
    # Both pass by L1. ptxas keeps volatile loads in order, and would otherwise put some after the wait for others.
    IS_VOLATILE: tl.constexpr = V.arch.startswith("sm")
    CACHING: tl.constexpr = "" if IS_VOLATILE else ".cg"
    means = tl.load(partials + first * V.latent + place + within, cache_modifier=CACHING, volatile=IS_VOLATILE)
    pairs = tl.load(
        statistics + first + (source + vector // (V.latent // V.partial_vector)),
        cache_modifier=CACHING,
        volatile=IS_VOLATILE,
    )
    # Not a select, which would hold a predicate for each load.
    counts = tl.minimum(tl.maximum(piece.partials.to(tl.float32) - partial.to(tl.float32), 0.0), 1.0)
    sums = (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True) * counts
    return _merge(means.to(tl.float32), pairs.to(tl.int32).to(tl.float32, bitcast=True), sums, True, 1)


@triton.jit
def _out_offsets(vector: tl.tensor, within: tl.tensor, V: tl.constexpr) -> tl.tensor:
    RUN: tl.constexpr = V.partial_run
    if RUN == 0:
        return tl.expand_dims(vector * V.partial_vector, -1) + within
    else:
        start = tl.expand_dims(vector // 64 * V.latent + vector // 8 % 8 * (16 * RUN) + vector % 8 * RUN, -1)
        return start + (within // (2 * RUN) * (128 * RUN) + within // RUN % 2 * (8 * RUN) + within % RUN)


@triton.jit
def _combine_range(
    params: KernelParams,
    piece: Slice,
    bounds: tl.tuple,
    value_scale: tl.tensor,
    tiling: Tiling,
    PARTIALS: tl.constexpr,
    VECTORS: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Adds in an order that depends only on the split, so the bits repeat."""
    ROW_VECTORS: tl.constexpr = V.latent // V.partial_vector
    stop = bounds[1]
    for start in tl.range(bounds[0], stop, VECTORS, disable_licm=True):
        box = tiling.box(PARTIALS, VECTORS, V)
        vector = tl.minimum(start + box.vector, stop - 1).to(tl.uint32)
        out_vector = tl.minimum(start + box.out_vector, stop - 1).to(tl.uint32)
        live, out_row = start + box.out_vector < stop, piece.out_row + (out_vector // ROW_VECTORS).to(tl.int32)
        sink = load_sinks(params, out_row)
        acc, row_max, row_sum = _weigh_partials(params, piece, box.partial, vector, box.column, V)
        if PARTIALS == V.merge_sizes[-1] and PARTIALS < V.max_partials:
            first = tl.cast(PARTIALS, tl.int32)
            while first < piece.partials:
                more, more_max, more_sum = _weigh_partials(params, piece, first + box.partial, vector, box.column, V)
                new_max = tl.maximum(row_max, more_max)
                alpha, beta = tl.exp2(row_max - new_max), tl.exp2(more_max - new_max)
                acc = acc * tl.expand_dims(alpha, -1) + more * tl.expand_dims(beta, -1)
                row_max, row_sum, first = new_max, row_sum * alpha + more_sum * beta, first + PARTIALS
        acc, row_max, row_sum = tiling.gather(acc, row_max, row_sum)
        if acc.shape[0] > 1:
            acc, row_max, row_sum = _merge(acc, row_max, row_sum, False, 0)
        opens_row = live & (out_vector % ROW_VECTORS == 0)
        factor = finish_rows(params, out_row, row_max, row_sum, sink, opens_row) * (
            value_scale * (1.0 / V.partial_gain)
        )
        out = params.out + piece.out_row.to(tl.int64) * V.latent + _out_offsets(out_vector, box.out_column, V)
        tl.store(out, acc * tl.expand_dims(factor, -1), mask=tl.expand_dims(live, -1))


@triton.jit
def _bisect_sizes(
    params: KernelParams,
    piece: Slice,
    bounds: tl.tuple,
    value_scale: tl.tensor,
    tiling: Tiling,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Takes the first merge size that holds all the partials, or else the last."""
    MIDDLE: tl.constexpr = (LOW + HIGH) // 2
    PARTIALS: tl.constexpr = V.merge_sizes[MIDDLE]
    if LOW == HIGH:
        VECTORS: tl.constexpr = V.merge_vectors // PARTIALS
        # Fewer partials than the size come with fewer workers, and so with longer slices.
        if V.merges_spare and PARTIALS > 2 and piece.partials < PARTIALS:
            _combine_range(params, piece, bounds, value_scale, tiling, PARTIALS, max(2 * VECTORS, 8), V)
        else:
            _combine_range(params, piece, bounds, value_scale, tiling, PARTIALS, max(VECTORS, 8), V)
    elif piece.partials <= PARTIALS:
        _bisect_sizes(params, piece, bounds, value_scale, tiling, LOW, MIDDLE, V)
    else:
        _bisect_sizes(params, piece, bounds, value_scale, tiling, MIDDLE + 1, HIGH, V)


@triton.jit
def combine(params: KernelParams, piece: Slice, value_scale: tl.tensor, tiling: Tiling, V: tl.constexpr) -> None:
    if piece.slices > 0:
        vectors = piece.rows * (V.latent // V.partial_vector)
        size = (quotient(vectors - 1, piece.slices) | 7) + 1  # whole 128-byte lines
        bounds = piece.rank * size, tl.minimum((piece.rank + 1) * size, vectors)
        _bisect_sizes(params, piece, bounds, value_scale, tiling, 0, len(V.merge_sizes) - 1, V)


@triton.jit
def merge_descriptor(params: KernelParams) -> tl.tensor:
    """Where this program leaves a Slice for the second launch: after the two words of `sync`."""
    return (sync_slot(params, tl.program_id(1)) + 2).to(tl.pointer_type(tl.int32))
