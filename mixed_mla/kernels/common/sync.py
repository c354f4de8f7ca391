"""How the programs that share a sequence learn that its partials are all stored, with no memory cleared beforehand.

They count themselves in on a word of the first program's sync slot:

    | tag: 32 | tickets: 10 | gave up: 10 | complete: 1 | arrivals: 11 |

That program writes the tag when it starts. An arrival that finds no tag has come too early, and tries again; that wait
ends, because GPUs start programs in order. The split's last program adds what the others leave of 2 ** 11, so the word
also shows whether that one has arrived. The last arrival replaces the tag with the number that gave up before it.

With merge="last", it then combines alone. With merge="wait", the workers wait for it and take a slice each; if some
gave up, the rest share the slices out again by drawing tickets.
"""

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import Split
from mixed_mla.kernels.common.workspace import sync_slot

_SYNC_TAG = tl.constexpr(0x7FFF7FB5)  # NaN in float32 and in both halves as 16-bit floats, so unlike any old data
_COMPLETE = tl.constexpr(1 << 11)
_GAVE_UP = tl.constexpr(1 << 12)  # one, in that field
_TICKETS = tl.constexpr(1 << 22)
_TAG_FIELD = tl.constexpr(1 << 32)
_GRACE_POLLS = tl.constexpr(2)
_MAX_POLLS = tl.constexpr(1024)  # 0.4 us each on an H100


@triton.jit
def _set_tag(word: tl.tensor, TAG: tl.constexpr, V: tl.constexpr) -> None:
    if V.arch.startswith("sm"):  # later loads would wait behind an atomic, which costs a cold call 1.3 us on an H100
        tl.store(word, tl.cast(TAG, tl.int64) << 32, cache_modifier=".wt")
    else:
        tl.atomic_xchg(word, tl.cast(TAG, tl.int64) << 32, sem="relaxed", scope="gpu")


@triton.jit
def _has_tag(word: tl.tensor) -> tl.tensor:
    return (word >> 32).to(tl.int32) == _SYNC_TAG


@triton.jit
def open_sync_slot(params: KernelParams, V: tl.constexpr) -> None:
    """A program's first act. The slot's second word says that the program is running."""
    slot = sync_slot(params, tl.program_id(1))
    _set_tag(slot, _SYNC_TAG, V)
    if V.merge == "wait":
        _set_tag(slot + 1, _SYNC_TAG, V)
        _set_tag(slot + 2, 0, V)  # a whole sector, so that the first arrival need not wait for the rest from DRAM
        _set_tag(slot + 3, 0, V)


@triton.jit
def close_sync_slot(params: KernelParams, counter_is_used: tl.tensor, V: tl.constexpr) -> None:
    """A program's last act. It leaves no tag for a later call, which may be given the same memory."""
    slot = sync_slot(params, tl.program_id(1))
    if not counter_is_used:
        _set_tag(slot, 0, V)
    if V.merge == "wait":
        _set_tag(slot + 1, 0, V)


@triton.jit
def _arrive(counter: tl.tensor, split: Split, V: tl.constexpr) -> tl.tensor:
    """Publishes this program's partial. Returns the word with it counted in."""
    is_final = tl.program_id(1) == split.first_program + split.partials - 1
    step = tl.where(is_final, _COMPLETE + 1 - split.partials, 1).to(tl.int64)
    if V.arch.startswith("gfx9"):  # its barrier does not wait for stores, and only one wave runs the atomic's fence
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()  # every thread has stored its piece
    word = tl.atomic_add(counter, step, sem="acq_rel", scope="gpu")
    if not _has_tag(word):
        while not _has_tag(word):
            word = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        word = tl.atomic_add(counter, step, sem="acq_rel", scope="gpu")
    return word + step


@triton.jit
def _await_partials(params: KernelParams, counter: tl.tensor, word: tl.tensor, split: Split) -> tl.tensor:
    """Returns the word once it is complete, or after giving up.

    If the split's last program has not started, some other kernel holds part of the GPU, and it needs this one's place.
    """
    polls, limit = tl.cast(0, tl.int32), tl.cast(_GRACE_POLLS, tl.int32)
    while (word & _COMPLETE == 0) & (polls < limit):
        polls += 1
        if polls == _GRACE_POLLS:
            running = sync_slot(params, split.first_program + split.partials - 1) + 1
            if _has_tag(tl.atomic_add(running, 0, sem="relaxed", scope="gpu")):
                limit = tl.cast(_MAX_POLLS, tl.int32)
        word = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        if word & (_COMPLETE - 1) >= split.partials:  # the last program has arrived, so it may have left too
            limit = tl.cast(_MAX_POLLS, tl.int32)
    if word & _COMPLETE == 0:
        word = tl.atomic_add(counter, _GAVE_UP, sem="acq_rel", scope="gpu")  # void if it finds the word complete
    return word


@triton.jit
def _field(word: tl.tensor, ONE: tl.constexpr) -> tl.tensor:
    return (word.to(tl.uint64) // ONE).to(tl.int32) & 1023


@triton.jit
def meet(params: KernelParams, split: Split, V: tl.constexpr) -> tl.tuple:
    """Follows the store of a partial. Returns which slice this program is to combine, and of how many; 0 if of none."""
    counter = sync_slot(params, split.first_program)
    word = _arrive(counter, split, V)
    is_last, gave_up = word & _COMPLETE != 0, _field(word, _GAVE_UP)
    if is_last:
        tl.atomic_xor(counter, (gave_up ^ _SYNC_TAG).to(tl.int64) << 32, sem="relaxed", scope="gpu")
    rank, slices = gave_up * 0, is_last.to(tl.int32)
    if V.merge == "wait":
        if tl.program_id(1) - split.first_program < split.workers:
            word = _await_partials(params, counter, word, split)
            rank, slices = tl.program_id(1) - split.first_program, tl.where(word & _COMPLETE != 0, split.workers, 0)
            if (slices > 0) & (_field(word, _GAVE_UP) > 0):
                while _has_tag(word):
                    word = tl.atomic_add(counter, 0, sem="relaxed", scope="gpu")
                slices -= _field(word, _TAG_FIELD)
                if slices < split.workers:
                    rank = _field(tl.atomic_add(counter, _TICKETS, sem="relaxed", scope="gpu"), _TICKETS)
        elif gave_up < split.workers:
            slices *= 0
    return rank, slices
