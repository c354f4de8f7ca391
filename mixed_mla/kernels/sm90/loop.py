"""The attention loop for Hopper, in Gluon: three roles in one program, joined by `pipeline`.

Both products are transposed, so that the cache is the 64-row operand of `wgmma` and the query rows are its narrow side.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.sm90.accumulate import ACCUMULATING_WARPS, accumulate_role
from mixed_mla.kernels.sm90.compat import declare_vote, find_addresses
from mixed_mla.kernels.sm90.load import load_role
from mixed_mla.kernels.sm90.pipeline import allocate_shared
from mixed_mla.kernels.sm90.prefetch import prefetch_first_tile, prefetch_offsets
from mixed_mla.kernels.sm90.score import score_role


@gluon.jit
def hopper_kernel(params: KernelParams, V: gl.constexpr) -> None:
    declare_vote()
    prefetch_offsets(params, V)
    prefetch_first_tile(params, V)
    shared = allocate_shared(V)
    addresses = find_addresses((shared.latent, shared.rope) if V.rope else (shared.latent,))
    gl.warp_specialize(
        [
            (load_role, (params, shared, addresses, V)),
            (score_role, (params, shared, V)),
            (accumulate_role, (params, shared, V)),
        ],
        [4, ACCUMULATING_WARPS],
        [V.registers[0], V.registers[1]],
    )
