"""Hopper: a job's query rows, on their way from global to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.common.indexing import query_pointers
from mixed_mla.kernels.common.params import LATENT, ROPE, KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem
from mixed_mla.kernels.common.softmax import fitting_scales
from mixed_mla.kernels.sm90.dequantize import in_key_order
from mixed_mla.kernels.sm90.ring import swizzled


@gluon.jit
def load_query(params: KernelParams, work: WorkItem, V: gl.constexpr) -> gl.tuple:
    """The latent and rope columns. Eight threads a row, each with whole runs of what `in_key_order` shuffles.

    They come as pairs in 32 bits, since a 16-bit load is taken apart, and so waited for, at once.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4 * V.columns_per_word], [4, 8], [4, 1], [1, 0])
    ROPE_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    start = query_pointers(params, work, gl.arange(0, V.rows, gl.SliceLayout(1, LAYOUT)), V).to(
        gl.pointer_type(gl.int32)
    )
    rope_start = gl.convert_layout(start, gl.SliceLayout(1, ROPE_LAYOUT), True) + LATENT // 2
    return (
        gl.load(start[:, None] + gl.arange(0, LATENT // 2, gl.SliceLayout(0, LAYOUT))[None, :]),
        gl.load(rope_start[:, None] + gl.arange(0, ROPE // 2, gl.SliceLayout(0, ROPE_LAYOUT))[None, :]),
    )


@gluon.jit
def _unpair(pairs: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """float32 if Q is to be scaled, or else Q's own type."""
    if V.operand_bits and V.q_type == "bf16":  # one instruction a value
        values = gl.join(pairs << 16, pairs & -0x10000).to(gl.float32, bitcast=True)
    else:
        halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
        values = halves.to(gl.bfloat16 if V.q_type == "bf16" else gl.float16, bitcast=True)
    return values.reshape([pairs.shape[0], 2 * pairs.shape[1]])


@gluon.jit
def share_query(latent: gl.tensor, rope: gl.tensor, ROW_LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Returns Q in shared memory, and what each row's scores must be multiplied by to undo its scaling."""
    latent, rope = _unpair(latent, V), _unpair(rope, V)
    if V.operand_bits:
        latent, rope = latent.to(gl.float32), rope.to(gl.float32)
        rope_largest = gl.convert_layout(gl.max(gl.abs(rope), 1), gl.SliceLayout(1, latent.type.layout), True)
        grow, shrink = fitting_scales(gl.maximum(gl.max(gl.abs(latent), 1), rope_largest), V.operand_bits)
        latent *= grow[:, None]
        rope *= gl.convert_layout(grow, gl.SliceLayout(1, rope.type.layout), True)[:, None]
        shrink = gl.convert_layout(shrink, ROW_LAYOUT)
    else:
        shrink = gl.full([latent.shape[0]], 1.0, gl.float32, ROW_LAYOUT)
    latent, rope = in_key_order(latent.to(V.operand_type), V), in_key_order(rope.to(V.operand_type), V)
    query = (
        gl.allocate_shared_memory(V.operand_type, latent.shape, swizzled(LATENT), latent),
        gl.allocate_shared_memory(V.operand_type, rope.shape, swizzled(ROPE), rope),
    )
    hopper.fence_async_shared()
    return query, shrink
