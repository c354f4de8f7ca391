"""The number formats that numpy lacks."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)
}


class Minifloat(NamedTuple):
    """A sign bit, then a magnitude."""

    bits: int
    values: Array  # float32, by code
    overflow: int  # the magnitude that a value too large becomes, unless it saturates
    nan: int

    def encode(self, x: Array, saturate: Array | bool) -> Array:
        """Codes as uint32, rounded to nearest with ties to even."""
        ladder = self.values[: 1 << self.bits - 1].astype(np.float64)
        ladder = ladder[np.isfinite(ladder)]
        largest = len(ladder) - 1
        midpoints = ladder + np.append(np.diff(ladder), ladder[-1] - ladder[-2]) / 2
        down, up = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
        code = np.where(down & 1, up, down)  # the two differ only on a tie
        code = np.where(code > largest, np.where(saturate, largest, self.overflow), code)
        return (
            np.where(np.isnan(x), self.nan, code).astype(np.uint32) | np.signbit(x).astype(np.uint32) << self.bits - 1
        )


def _minifloat(exponent_bits: int, mantissa_bits: int, special: dict[int, float], overflow: int, nan: int) -> Minifloat:
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    magnitudes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    magnitudes[list(special)] = list(special.values())
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    return Minifloat(1 + exponent_bits + mantissa_bits, values, overflow, nan)


# By their names in opcodes: OCP's E4M3, E5M2 and E2M1.
MINIFLOATS = {
    "fp8": _minifloat(4, 3, {0x7F: np.nan}, overflow=0x7F, nan=0x7F),
    "bf8": _minifloat(5, 2, {0x7C: np.inf, 0x7D: np.nan, 0x7E: np.nan, 0x7F: np.nan}, overflow=0x7C, nan=0x7F),
    "fp4": _minifloat(2, 1, {}, overflow=7, nan=7),
}
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


def to_bf16(x: Array) -> Array:
    """Bits as uint32, rounded to nearest with ties to even."""
    bits = x.astype(np.float32, copy=False).view(np.uint32)
    rounded, is_nan = bits + 0x7FFF + (bits >> 16 & 1) >> 16, np.isnan(x)
    return np.where(is_nan, bits >> 16 | 0x40, rounded) if is_nan.any() else rounded


def from_bf16(bits: Array) -> Array:
    """The low half of each element."""
    return (bits.astype(np.uint32, copy=False) << 16).view(np.float32)


def to_f16(x: Array, saturate: Array | bool) -> Array:
    """Bits as uint32."""
    x = np.where(saturate & np.isfinite(x), np.clip(x, -65504, 65504), x)
    return x.astype(np.float16).view(np.uint16).astype(np.uint32)


def from_f16(bits: Array) -> Array:
    """The low half of each element."""
    return bits.astype(np.uint16).view(np.float16).astype(np.float32)


def as_bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def exponent_of(x: Array) -> Array:
    """The biased exponent of float32 bits."""
    return x.view(np.int32) >> 23 & 255


def fma(a: Array, b: Array, c: Array) -> Array:
    """float64 holds the product of two narrower floats exactly."""
    return (a.astype(np.float64) * b + c).astype(a.dtype)
