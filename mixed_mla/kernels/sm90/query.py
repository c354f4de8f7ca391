"""A work item's query rows, on their way from global to shared memory, 16 rows at a time."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.common.indexing import query_pointers
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem
from mixed_mla.kernels.common.softmax import query_scales
from mixed_mla.kernels.sm90.compat import barrier
from mixed_mla.kernels.sm90.dequantize import in_key_order
from mixed_mla.kernels.sm90.pipeline import swizzled

_ROWS_A_STEP = gl.constexpr(16)


class Query(NamedTuple):
    """In shared memory."""

    latent: Any  # (rows, columns), in the order and type of the keys
    rope: Any


@gluon.jit
def _allocate_columns(TYPE: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(TYPE, [ROWS, COLUMNS], swizzled(COLUMNS, TYPE.primitive_bitwidth))


@gluon.jit
def allocate_query(V: gl.constexpr) -> Query:
    ROWS: gl.constexpr = V.block_m
    rope = _allocate_columns(V.rope_type, ROWS, V.rope) if V.rope else ()
    return Query(_allocate_columns(V.key_type, ROWS, V.latent), rope)


@gluon.constexpr_function
def _word_layout(words: int, run: int) -> gl.BlockedLayout:
    """Eight threads a row."""
    return gl.BlockedLayout([1, min(max(run, 4), words // 8)], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _load_words(start: gl.tensor, COLUMNS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """As int32, since a narrower load is taken apart, and so waited for, at once."""
    EACH: gl.constexpr = 4 if V.q_type == "e4m3fn" else 2
    # A thread gets whole runs of what `in_key_order` shuffles.
    LAYOUT: gl.constexpr = _word_layout(COLUMNS // EACH, 8 * V.columns_per_word // EACH)
    start = gl.convert_layout(start, gl.SliceLayout(1, LAYOUT), True).to(gl.pointer_type(gl.int32))
    return gl.load(start[:, None] + gl.arange(0, COLUMNS // EACH, gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit
def request_query(params: KernelParams, work: WorkItem, FIRST: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    starts = query_pointers(params, work, FIRST + gl.arange(0, _ROWS_A_STEP, gl.SliceLayout(1, _word_layout(32, 4))))
    words: gl.tuple = (_load_words(starts[0], V.latent, V),)
    if V.rope:
        words += (_load_words(starts[1], V.rope, V),)
    return words


@gluon.jit
def _side_by_side(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    return gl.join(even, odd).reshape([even.shape[0], 2 * even.shape[1]])


@gluon.jit
def _unpack(words: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """float32 if Q is to be scaled, or else Q's own type."""
    if V.q_bits and V.q_type == "bf16":  # one instruction a value
        return _side_by_side(words << 16, words & -0x10000).to(gl.float32, bitcast=True)
    else:
        halves = _side_by_side(words.to(gl.int16), (words >> 16).to(gl.int16))
        if V.q_type == "e4m3fn":
            return _side_by_side(halves.to(gl.int8), (halves >> 8).to(gl.int8)).to(gl.float8e4nv, bitcast=True)
        else:
            values = halves.to(gl.bfloat16 if V.q_type == "bf16" else gl.float16, bitcast=True)
            return values.to(gl.float32) if V.q_bits else values


@gluon.jit
def _larger_bf16_pair(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _largest(words: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Each row's largest magnitude. bf16 stays packed for this, or it would take twice the registers."""
    if V.q_type == "bf16":
        words = gl.reduce(words, 1, _larger_bf16_pair)[:, None]
    return gl.convert_layout(gl.max(gl.abs(_unpack(words, V)), 1), LAYOUT, True)


@gluon.jit
def _store_columns(
    buffer: gl.shared_memory_descriptor, words: gl.tensor, grow: gl.tensor, SHUFFLE: gl.constexpr, V: gl.constexpr
) -> None:
    values = _unpack(words, V)
    if V.q_bits:
        values *= gl.convert_layout(grow, gl.SliceLayout(1, values.type.layout), True)[:, None]
    values = values.to(buffer.dtype)
    buffer.store(in_key_order(values, V) if SHUFFLE else values)


@gluon.jit
def stage_query(params: KernelParams, work: WorkItem, ahead: gl.tuple, query: Query, V: gl.constexpr) -> gl.tuple:
    """`ahead` has the first rows. Returns, for each step's rows, what undoes their scaling."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _word_layout(32, 4))
    shrinks: gl.tuple = ()
    for first in gl.static_range(0, gl.constexpr(V.block_m), _ROWS_A_STEP):
        words = ahead
        if first + _ROWS_A_STEP < V.block_m:
            ahead = request_query(params, work, first + _ROWS_A_STEP, V)
        grow = gl.full([_ROWS_A_STEP], 1.0, gl.float32, BY_ROW)
        shrink = grow
        if V.q_bits:
            largest = _largest(words[0], BY_ROW, V)
            if V.rope:
                largest = gl.maximum(largest, _largest(words[1], BY_ROW, V))
            grow, shrink = query_scales(largest, V.q_bits)
        _store_columns(query.latent.slice(first, _ROWS_A_STEP), words[0], grow, V.dequantizes_keys, V)
        if V.rope:
            _store_columns(query.rope.slice(first, _ROWS_A_STEP), words[1], grow, V.dequantizes_rope, V)
        shrinks += (shrink,)
    hopper.fence_async_shared()
    barrier()
    return shrinks
