"""The GPU's read floor: a kernel that reads so many bytes and does nothing else."""

import torch
import triton
import triton.language as tl

from mixed_mla_cli.bench.timing import Call

_WORDS_PER_PROGRAM = 4096


@triton.jit
def read_words(words: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr, EVICTION: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    block = tl.load(words + program * BLOCK + tl.arange(0, BLOCK), eviction_policy=EVICTION)
    tl.store(sums + program, tl.sum(block))  # keeps the loads alive


def read_call(byte_count: int, eviction: str, device: torch.device) -> Call:
    """Reads a buffer of its own."""
    programs = triton.cdiv(byte_count, 4 * _WORDS_PER_PROGRAM)
    words = torch.empty(programs * _WORDS_PER_PROGRAM, dtype=torch.int32, device=device).random_()
    sums = words.new_empty(programs)

    def read() -> torch.Tensor:
        read_words[(programs,)](words, sums, _WORDS_PER_PROGRAM, eviction)
        return sums

    return read
