"""Conversions between float32 and the stored types, each rounding exactly as torch does.

Without NATIVE they use only integer and float32 arithmetic. That serves GPUs that lack a cast or round twice in it,
e4m3fnuz, and the interpreter, whose own casts round wrongly.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def float_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def nan_unless(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, float("nan"))


@triton.jit
def finite_magnitudes(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < INFINITY, tl.abs(x), 0.0)


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """x / divisor, correctly rounded wherever FP8 can tell, at a third of the cost when many share the divisor.

    A product with the correctly rounded reciprocal needs one correction by its exact remainder (Markstein's method).
    Both numbers first lose the divisor's exponent, so that the remainder neither overflows nor underflows.
    """
    if _INTERPRETED:  # it rounds the product in an fma
        return tl.div_rn(x, divisor)
    else:
        unit = from_bits(0x7F000000 - tl.minimum(float_bits(divisor) & 0x7F800000, 0x7E800000))
        x, divisor = tl.clamp(x * unit, -4096.0, 4096.0), divisor * unit
        reciprocal = tl.div_rn(1.0, divisor)
        quotient = x * reciprocal
        # Negating the remainder keeps the sign of a zero. A product with -1 is free, unlike Triton's unary minus.
        return tl.fma(tl.fma(quotient, divisor, x * -1.0), reciprocal * -1.0, quotient)


@triton.jit
def to_float32(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        return from_bits(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return x.to(tl.float32)


@triton.jit
def to_float(x: tl.tensor, DTYPE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """From one of bf16, fp16 and float32 to another, to nearest with ties to even."""
    if x.dtype == DTYPE:
        return x
    elif DTYPE == tl.bfloat16 and not NATIVE:
        wide = to_float32(x)
        rounded = (float_bits(wide) + 0x7FFF + ((float_bits(wide) >> 16) & 1)) >> 16
        return tl.where(wide == wide, rounded, 0x7FC0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return to_float32(x).to(DTYPE)


@triton.jit
def encode_e4m3(x: tl.tensor, FNUZ: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """To nearest with ties to even. Infinity saturates, and NaN stays NaN."""
    if NATIVE and not FNUZ:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        BIAS: tl.constexpr = 8 if FNUZ else 7
        magnitude = tl.minimum(tl.abs(x), 240.0 if FNUZ else 448.0)
        bits = float_bits(magnitude)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
        # Floats the size of this addend are one subnormal step apart, so the sum's last bits count the steps.
        subnormal = float_bits(magnitude + 2.0 ** (21 - BIAS)) & 15
        code = tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal)
        sign = (float_bits(x) >> 24) & 0x80
        if FNUZ:  # its NaN has the code of -0
            return tl.where(x == x, tl.where(code == 0, 0, code | sign), 0x80).to(tl.uint8)
        else:
            return tl.where(x == x, code | sign, 0x7F).to(tl.uint8)


@triton.jit
def decode_e4m3(stored: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The bits move to the low end of float32's exponent, where subnormals line up too, and a product rebiases them."""
    code = stored.to(tl.int32)
    value = from_bits(((code & 0x7F) << 20) | ((code & 0x80) << 24)) * (2.0**119 if FNUZ else 2.0**120)
    return nan_unless(code != 0x80 if FNUZ else (code & 0x7F) != 0x7F, value)


@triton.jit
def encode_mxfp4(blocks: tl.tensor) -> tl.tuple:
    """Float32 (tokens, blocks, 32) to pairs of codes (tokens, blocks, 16) and scales (tokens, blocks), as bytes."""
    bits = float_bits(blocks)
    # Every tie and threshold lies in the top 16 bits. Without the others, the products below are exact.
    magnitudes = bits & 0x7FFF0000
    peak = tl.max(magnitudes, 2)
    is_finite = peak < 0x7F800000
    exponent = tl.maximum(((tl.where(is_finite, peak, 0) + (1 << 21)) >> 23) - 2, 0)
    # At the low end of float32's exponent, bits 22 to 24 are the E2M1 code, for its subnormals too. All are under 7.
    lowered = from_bits(magnitudes) * from_bits((254 - exponent) << 23)[:, :, None] * 2.0**-126
    codes = ((float_bits(lowered) + (1 << 21)) >> 22) | ((bits >> 28) & 8)
    even, odd = tl.split(tl.reshape(codes, (blocks.shape[0], blocks.shape[1], 16, 2)))
    pairs = tl.where(is_finite[:, :, None], even | (odd << 4), 0)
    return pairs.to(tl.uint8), tl.where(is_finite, exponent, 255).to(tl.uint8)


@triton.jit
def decode_mxfp4(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The inverse of `encode_mxfp4`."""
    pairs, exponent = pairs.to(tl.int32), scales.to(tl.int32)
    codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), (pairs.shape[0], pairs.shape[1], 32))
    values = from_bits(((codes & 7) << 22) | ((codes & 8) << 28)) * 2.0**126
    scale = nan_unless(exponent != 255, from_bits(tl.maximum(exponent << 23, 1 << 22)))  # 2 ** -127 is subnormal
    return values * scale[:, :, None]
