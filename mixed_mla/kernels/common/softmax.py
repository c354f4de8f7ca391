"""The online softmax, in base 2, and the scalings that keep narrow operands in range."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4e38)  # the row_max of a row that has seen no key; -inf would lead to inf - inf


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """2 ** (exponent - 127) for a biased exponent, exactly; 0 gives zero and 255 infinity."""
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_of(value: tl.tensor) -> tl.tensor:
    """The biased exponent of a float32."""
    return (value.to(tl.int32, bitcast=True) >> 23) & 0xFF


@triton.jit
def fitting_scales(largest: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """A power of two that brings `largest` just under 2 ** BITS, and its inverse. Neither rounds anything."""
    shrink = tl.maximum(exponent_of(largest) + (1 - BITS), 1)
    return power_of_two(254 - shrink), power_of_two(shrink)


@triton.jit
def query_scales(largest: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """`fitting_scales` for rows of Q. A cast to FP8 stores infinity as 448, so such a row gets a NaN inverse."""
    grow, shrink = fitting_scales(largest, BITS)
    return grow, shrink + largest * 0.0 if BITS <= 8 else shrink


@triton.jit
def apply_mask(scores: tl.tensor, token: tl.tensor, visible: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Masks a tile whose tokens run along AXIS: each row sees the tokens before its entry in `visible`."""
    return tl.where(tl.expand_dims(token, 1 - AXIS) < tl.expand_dims(visible, AXIS), scores, -INFINITY)


@triton.jit
def update_row_max(scores: tl.tensor, row_max: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Each row's largest score so far, and alpha: the factor for what was summed under the old one."""
    new_max = tl.maximum(tl.maximum(row_max, LOWEST), tl.max(scores, AXIS))
    return new_max, tl.expand_dims(tl.exp2(row_max - new_max), AXIS)
