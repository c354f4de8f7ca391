"""The warp-specialised Hopper loop: three roles in one program, joined by `pipeline`.

Both products are transposed, so that the cache is the 64-row operand of `wgmma` and the query rows are its narrow side.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.sm90.accumulate import accumulate_role
from mixed_mla.kernels.sm90.copies import ring_addresses
from mixed_mla.kernels.sm90.load import load_role
from mixed_mla.kernels.sm90.pipeline import allocate_shared
from mixed_mla.kernels.sm90.score import score_role
from mixed_mla.kernels.sm90.start import request_inputs


@gluon.jit
def warp_specialized_kernel(params: KernelParams, V: gl.constexpr) -> None:
    requested = request_inputs(params, V)
    shared = allocate_shared(V)
    addresses = ring_addresses(shared, V)
    gl.warp_specialize(
        [
            (load_role, (params, shared, addresses, requested, V)),
            (score_role, (params, shared, V)),
            (accumulate_role, (params, shared, V)),
        ],
        [4, V.accumulating_warps],
        [V.registers[0], V.registers[1]],
    )
