"""Time one long sequence while another kernel holds 20 SMs, as communication kernels do. It needs an NVIDIA GPU.

python -m benchmarks.shared_gpu
"""

from functools import partial

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import mixed_mla
from mixed_mla_cli.bench.timing import Stopwatch
from utils import clear_l2_cache_large

HELD_SMS, TOKENS = 20, 32768
HOLD_NS = 3_000_000  # much longer than the flush and the call


@gluon.jit
def _now() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], gl.int64, is_pure=False, pack=1)


@gluon.jit
def _hold_sms(nanoseconds: gl.tensor) -> None:
    """Each program takes so much shared memory that none of ours fits beside it."""
    memory = gl.allocate_shared_memory(gl.int32, [3, 16384], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    end = _now() + nanoseconds
    while _now() < end:
        pass
    memory._keep_alive()


def main() -> None:
    kv, scale = mixed_mla.quantize_fp8(torch.randn(TOKENS, 576, device="cuda"))
    q, offsets = torch.randn(1, 16, 576, device="cuda").bfloat16(), torch.tensor([0, TOKENS], device="cuda").int()
    table, side = torch.randperm(TOKENS // 64, device="cuda").int()[None], torch.cuda.Stream()
    calls = (
        partial(mixed_mla.decode, q, kv, None, offsets),
        partial(mixed_mla.decode_paged, q, kv.view(-1, 64, 576), table, offsets[1:]),
    )

    def hold_and_flush() -> None:
        with torch.cuda.stream(side):
            _hold_sms[(HELD_SMS,)](HOLD_NS)
        clear_l2_cache_large()

    for call in calls:
        run = partial(call, kv_scale=scale, sm_scale=1 / 24)
        idle, held = (Stopwatch(q.device, flush, 30).median(run) for flush in (clear_l2_cache_large, hold_and_flush))
        print(f"{call.func.__name__}: {idle:.1f} us alone, {held:.1f} us with {HELD_SMS} SMs held")


if __name__ == "__main__":
    main()
