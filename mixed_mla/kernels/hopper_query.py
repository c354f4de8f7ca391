"""Hopper: a job's query rows, on their way from global to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.addressing import query_pointers
from mixed_mla.kernels.arguments import LATENT, ROPE, Call
from mixed_mla.kernels.hopper_formats import in_key_order
from mixed_mla.kernels.hopper_ring import swizzled
from mixed_mla.kernels.schedule import Job
from mixed_mla.kernels.softmax import fitting_scales


@gluon.jit
def load_query(call: Call, job: Job, V: gl.constexpr) -> gl.tuple:
    """The latent and rope columns. Eight threads a row, each with whole runs of what `in_key_order` shuffles."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8 * V.columns_per_word], [4, 8], [4, 1], [1, 0])
    ROPE_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    start = query_pointers(call, job, gl.arange(0, V.rows, gl.SliceLayout(1, LAYOUT)), V)
    rope_start = gl.convert_layout(start, gl.SliceLayout(1, ROPE_LAYOUT), True) + LATENT
    return (
        gl.load(start[:, None] + gl.arange(0, LATENT, gl.SliceLayout(0, LAYOUT))[None, :]),
        gl.load(rope_start[:, None] + gl.arange(0, ROPE, gl.SliceLayout(0, ROPE_LAYOUT))[None, :]),
    )


@gluon.jit
def share_query(latent: gl.tensor, rope: gl.tensor, ROW_LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Returns Q in shared memory, and what each row's scores must be multiplied by to undo its scaling."""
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
