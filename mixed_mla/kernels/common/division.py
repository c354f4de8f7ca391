"""Integer division, for which GPUs have no instruction."""

import triton
import triton.language as tl


@triton.jit
def quotient(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """For numbers that are not negative, which take fewer instructions as unsigned ones."""
    return (tl.cast(dividend, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)


def divisor(value: int) -> int:
    """For `divide`: a 32-bit reciprocal in the high word, as an int64, and its shift in the low one."""
    shift = 31 + (value - 1).bit_length()
    return (-(-(1 << shift) // value) << 32 | shift) - (1 << 64)


@triton.jit
def divide(dividend: tl.tensor, by: tl.tensor) -> tl.tensor:
    """Exact for dividends from 0 to 2 ** 31 - 1."""
    product = tl.cast(dividend, tl.uint32).to(tl.uint64) * (by >> 32).to(tl.uint32).to(tl.uint64)
    return (product >> (by & 63).to(tl.uint64)).to(tl.int32)
