"""The GPU's read floor: a kernel that reads so many bytes and does nothing else."""

import torch
import triton
import triton.language as tl

from mixed_mla_cli.bench.timing import Stopwatch

_WORDS_PER_PROGRAM = 4096


@triton.jit
def read_words(words: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr, EVICTION: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    block = tl.load(words + program * BLOCK + tl.arange(0, BLOCK), eviction_policy=EVICTION)
    tl.store(sums + program, tl.sum(block))  # keeps the loads alive


def time_gpu_read(stopwatch: Stopwatch, byte_count: int, eviction: str) -> float:
    programs = triton.cdiv(byte_count, 4 * _WORDS_PER_PROGRAM)
    words = torch.empty(programs * _WORDS_PER_PROGRAM, dtype=torch.int32, device=stopwatch.device).random_()
    sums = words.new_empty(programs)
    return stopwatch.median(lambda: read_words[(programs,)](words, sums, _WORDS_PER_PROGRAM, eviction))
