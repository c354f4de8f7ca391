"""Integer arithmetic and comparisons that the scalar and the vector unit share."""

import operator
from collections.abc import Callable

import numpy as np

from mixed_mla_cli.emulator.numerics import Array, as_bits

COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": lambda a, b: (a < b) | (a > b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}

_REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


def _shift_count(x: Array, count: Array) -> Array:
    return (count & 8 * x.itemsize - 1).astype(x.dtype, copy=False)


def shift_left(x: Array, count: Array) -> Array:
    return x << _shift_count(x, count)


def shift_right(x: Array, count: Array) -> Array:
    """Arithmetic if `x` is signed."""
    return x >> _shift_count(x, count)


def bit_field(x: Array, offset: Array, width: Array) -> Array:
    """Sign-extended if `x` is signed."""
    spare = np.maximum(8 * x.itemsize - width.astype(np.int32), 0).astype(x.dtype)
    return np.where(width, shift_right(x, offset) << spare >> spare, 0)


def bit_mask(width: Array, offset: Array) -> Array:
    return shift_left(shift_left(np.ones(1, np.uint32), width) - 1, offset)


def widened(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}8")


def high_product(a: Array, b: Array) -> Array:
    return (widened(a) * b >> 32).astype(np.uint32)


def count_ones(x: Array) -> Array:
    return np.unpackbits(x[..., None].view(np.uint8), axis=-1).sum(-1, dtype=np.uint32)


def reverse_bits(x: Array) -> Array:
    return _REVERSED_BYTES[x.byteswap()[..., None].view(np.uint8)].view(x.dtype)[..., 0]


def trailing_zeros(x: Array) -> Array:
    """-1 for 0."""
    return np.where(x, count_ones(~x & x - 1), 2**32 - 1)


def leading_zeros(x: Array) -> Array:
    """-1 for 0."""
    return trailing_zeros(reverse_bits(x))


def leading_sign_bits(x: Array) -> Array:
    """-1 for 0 and -1."""
    return leading_zeros(as_bits(np.where(x < 0, ~x, x)))


def saturated(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` on integers, with its result clamped to their type."""

    def clamped(*sources: Array) -> Array:
        limits = np.iinfo(sources[0].dtype)
        exact = function(*(source.astype(np.int64) for source in sources))
        return np.clip(exact, limits.min, limits.max).astype(limits.dtype)

    return clamped
