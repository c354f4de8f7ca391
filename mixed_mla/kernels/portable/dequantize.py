"""The portable loop: each cache format as operands for the matrix units.

A tile is loaded as integers, and widened once for each product. Widening 16-bit words that hold n columns each gives n
planes, of which plane i has columns i, i + n, and so on. Q and the sums of values are split to match.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.kernels.common.indexing import TokenPointers
from mixed_mla.kernels.common.softmax import power_of_two
from mixed_mla.kernels.portable.variant import PortableVariant

_SCALED_COLUMNS = tl.constexpr(32)  # share an MXFP4 scale

# Takes two words in a register, and turns bytes (a b) (c d) into the fp16 pairs (a c) and (b d).
CONVERT_FP8_WORDS = tl.constexpr(
    "{ .reg .b16 x, y; .reg .b32 w; prmt.b32 w, $2, 0, 0x3120; mov.b32 {x, y}, w;"
    " cvt.rn.f16x2.e4m3x2 $0, x; cvt.rn.f16x2.e4m3x2 $1, y; }"
)


@triton.constexpr_function
def _fp8_shift_assembly(plane: int, cache: str, keeps_nan: bool) -> str:
    """`_shifted_fp8_plane` on two words at once. The permute fills the byte above each chosen one with its sign."""
    code = f"prmt.b32 $0, $1, 0, {(0xA280, 0xB391)[plane]}; shl.b32 $0, $0, 7; and.b32 $0, $0, 0xbf80bf80;"
    if keeps_nan:
        # (x ^ flip) * slope + offset overflows fp16 for the NaN code alone, and infinity times zero is NaN.
        flip, slope, offset = (0, 0x7880, 0) if cache == "e4m3fn" else (0x3F80, 0x7480, 0xF800)
        code += (
            f" xor.b32 t, $0, {flip * 0x10001}; mov.b32 a, {slope * 0x10001}; mov.b32 b, {offset * 0x10001};"
            " fma.rn.f16x2 t, t, a, b; mov.b32 a, 0; fma.rn.f16x2 $0, t, a, $0;"
        )
    return "{ .reg .b32 t, a, b; " + code + " }"


@triton.constexpr_function
def _e2m1_assembly(plane: int) -> str:
    """`_e2m1_plane` on two words at once. sm80 multiplies bf16 only by fma, and 0x7b80 is 2 ** 120."""
    return (
        "{ .reg .b32 x, up, zero; mov.b32 up, 0x7b807b80; mov.b32 zero, 0x80008000;"
        f" shr.b32 x, $1, {plane // 2 * 8}; and.b32 x, x, {0x000F000F << plane % 2 * 4};"
        f" mul.lo.u32 x, x, {0x1040 >> plane % 2 * 4}; and.b32 x, x, 0x81c081c0;"
        " fma.rn.bf16x2 x, x, up, zero; fma.rn.bf16x2 $0, x, $2, zero; }"
    )


class Columns(NamedTuple):
    """The latent or the rope columns of a tile."""

    stored: Any  # (tokens, bytes or words); MXFP4 words take so long to widen that their planes are kept instead
    scales: Any  # (tokens, blocks) bytes; only MXFP4 has any


@triton.constexpr_function
def _uses_dot_scaled(V: PortableVariant) -> bool:
    return V.kv_format == "mxfp4" and V.arch == "gfx950" and V.warps == 4 and V.block_n >= 32 and V.latent == 512


@triton.constexpr_function
def _loads_bytes(V: PortableVariant) -> bool:
    """Bytes go to the hardware as they are. Words are for shifting, and for NVIDIA, which transposes no bytes."""
    return _uses_dot_scaled(V) or V.math == "fp8" or (V.has_fp8 and V.arch.startswith("gfx"))


@triton.constexpr_function
def _plane_count(V: PortableVariant) -> int:
    return 1 if _loads_bytes(V) else V.columns_per_word


@triton.constexpr_function
def upcast_factor(V: PortableVariant) -> float:
    """Stored values over widened ones. Moving bits into a wider float leaves the difference of the exponent biases."""
    if _loads_bytes(V) or V.has_fp8:
        return 1.0
    return {"e4m3fn": 256.0, "e4m3fnuz": 128.0, "u8": 64.0}.get(V.kv_type, 1.0)


@triton.jit
def _load_runs(start: tl.tensor, readable: tl.tensor, COUNT: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """COUNT elements from each token's start."""
    pointers = start[:, None] + tl.arange(0, COUNT)[None, :]
    return tl.load(pointers, mask=readable[:, None], other=0) if V.layout.has_gaps else tl.load(pointers)


@triton.jit
def _shifted_fp8_plane(words: tl.tensor, PLANE: tl.constexpr, KEEPS_NAN: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """A byte `seeeemmm` becomes the fp16 s0eeeemmm0000000, which is exact for subnormals too, but not for NaN."""
    if V.arch.startswith("sm"):
        ASSEMBLY: tl.constexpr = _fp8_shift_assembly(PLANE, V.kv_type, KEEPS_NAN)
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [words], tl.float16, True, 2)
    else:
        bits = (words << 8 - 8 * PLANE >> 1) & -0x4080  # 0xbf80
        if KEEPS_NAN:
            is_nan = (bits & 0x7FFF) == 0x3F80 if V.kv_type == "e4m3fn" else bits == -0x8000
            bits = tl.where(is_nan, 0x7E00, bits)
        return bits.to(tl.float16, bitcast=True)


@triton.jit
def _fp8_planes(stored: tl.tensor, ARE_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    if _loads_bytes(V):
        return (
            stored.to(tl.float8e4b8 if V.kv_type == "e4m3fnuz" else tl.float8e4nv, bitcast=True).to(V.operand_type),
        )
    elif V.has_fp8:
        return tl.inline_asm_elementwise(CONVERT_FP8_WORDS, "=r,=r,r", [stored], (tl.float16, tl.float16), True, 2)
    else:  # Every value is a key too, and a NaN score spoils its whole row.
        return _shifted_fp8_plane(stored, 0, ARE_KEYS, V), _shifted_fp8_plane(stored, 1, ARE_KEYS, V)


@triton.jit
def _e2m1_plane(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """A nibble `seem` becomes the bf16 s000000eem000000, which is its value times 2 ** -126.

    Times 2 ** 120 and the block's scale, that is exact in bf16 for every scale from 1 to 254.
    """
    if V.arch.startswith("sm"):
        # Called impure, which keeps the compiler from repeating it for each product.
        operands = [words, factors.to(tl.bfloat16)]
        return tl.inline_asm_elementwise(_e2m1_assembly(PLANE), "=r,r,r", operands, tl.bfloat16, False, 2)
    else:
        nibble = words.to(tl.int32) >> 4 * PLANE
        bits = (nibble << 28 & -0x80000000) | (nibble << 22 & 0x01C00000)
        values = bits.to(tl.float32, bitcast=True) * 2.0**120 * factors
        return values if V.arch == "cpu" else values.to(tl.bfloat16, fp_downcast_rounding="rtz")  # the cheap way


@triton.jit
def _mxfp4_planes(words: tl.tensor, scales: tl.tensor, V: tl.constexpr) -> tl.tuple:
    factors = tl.where(scales == 255, float("nan"), power_of_two(scales.to(tl.int32)))[:, :, None]
    factors = factors.broadcast_to(scales.shape[0], scales.shape[1], _SCALED_COLUMNS // 4).reshape(words.shape)
    planes: tl.tuple = ()
    for plane in tl.static_range(4):
        planes += (_e2m1_plane(words, factors, plane, V),)
    return planes


@triton.jit
def _in_two(block: tl.tensor) -> tl.tuple:
    """The even columns and the odd ones."""
    return tl.split(block.reshape(block.shape[0], block.shape[1] // 2, 2))


@triton.jit
def _in_four(block: tl.tensor) -> tl.tuple:
    even, odd = _in_two(block)
    first, third = _in_two(even)
    second, fourth = _in_two(odd)
    return first, second, third, fourth


@triton.jit
def _deal_blocks(tile: tl.tensor) -> tl.tuple:
    """The latent MXFP4 blocks, or their scales, one a row, in four lots: lot i gives wave w the block 4 w + i.

    The order of rows makes each value leave the identity product in the very wave and lane that multiplies it next,
    so that nothing goes through LDS again:   | token / 32 | token bit 2 | wave | token bits 4-3 | token bits 1-0 |
    """
    TOKENS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1] // 16
    tile = tile.reshape(TOKENS // 32, 4, 2, 4, 4, 4, WIDTH).permute(0, 2, 4, 1, 3, 6, 5)
    return _in_four(tile.reshape(TOKENS * 4, WIDTH * 4))


@triton.jit
def _upcast_by_identity(blocks: tl.tensor, scales: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """One lot as (tokens, 128), with these columns:   | half of the block | wave | column of the half: 4 bits |

    Triton reaches gfx950's FP4 conversion only through `dot_scaled`, whose scales must run along the summed axis. That
    suits keys and not values, so values are multiplied by an identity matrix, on matrix units that have time to spare.
    """
    index = tl.arange(0, _SCALED_COLUMNS)
    identity = tl.where(index[:, None] == index[None, :], 1.0, 0.0).to(V.operand_type)
    # This changes nothing, but stops Triton 3.6 from tracing the scales back through the shuffles, where it aborts.
    scales = (scales.to(tl.uint16) << 8 >> 8).to(tl.uint8)
    values = tl.dot_scaled(identity, None, "bf16", blocks.T, scales, "e2m1", fast_math=True).to(V.operand_type)
    return (
        values.reshape(2, 16, V.block_n // 32, 2, 4, 4, 4)
        .permute(2, 5, 3, 6, 0, 4, 1)
        .reshape(V.block_n, V.latent // 4)
    )


@triton.jit
def load_columns(tokens: TokenPointers, IS_ROPE: tl.constexpr, V: tl.constexpr) -> Columns:
    """Loads integers even for 16-bit floats: AMD's compiler does not pipeline a tile that feeds both products as is."""
    COLUMNS: tl.constexpr = V.rope if IS_ROPE else V.latent
    WORDS: tl.constexpr = COLUMNS // V.columns_per_word
    start = tokens.rope if IS_ROPE else tokens.latent
    if _loads_bytes(V):
        stored = _load_runs(start, tokens.readable, 2 * WORDS, V)
    else:
        stored = _load_runs(start.to(tl.pointer_type(tl.int16)), tokens.readable, WORDS, V)
    if V.kv_format == "mxfp4":
        scale_start = tokens.scales + (V.latent // _SCALED_COLUMNS if IS_ROPE else 0)
        scales = _load_runs(scale_start, tokens.readable, COLUMNS // _SCALED_COLUMNS, V)
        return Columns(stored if _uses_dot_scaled(V) else _mxfp4_planes(stored, scales, V), scales)
    else:
        return Columns(stored, ())


@triton.jit
def _planes_of(columns: Columns, ARE_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Keys are (columns, tokens), and values (tokens, columns)."""
    if V.kv_format == "mxfp4":
        return [plane.T if ARE_KEYS else plane for plane in columns.stored]
    else:
        stored = columns.stored.T if ARE_KEYS else columns.stored
        if V.kv_format == "fp8":
            return _fp8_planes(stored, ARE_KEYS, V)
        else:
            return (stored.to(tl.float16 if V.kv_type == "fp16" else tl.bfloat16, bitcast=True).to(V.operand_type),)


@triton.jit
def add_scores(scores: tl.tensor, q: tl.tuple, columns: Columns, V: tl.constexpr) -> tl.tensor:
    if _uses_dot_scaled(V):
        # Fast math may take the NaN scale for infinity. In the latent columns, the identity's zeros make that NaN.
        IS_LATENT: tl.constexpr = q[0].shape[1] == V.latent
        scores = tl.dot_scaled(q[0], None, "bf16", columns.stored.T, columns.scales, "e2m1", scores, IS_LATENT)
    else:
        keys = _planes_of(columns, True, V)
        for plane in tl.static_range(len(keys)):
            scores = tl.dot(q[plane], keys[plane], scores)
    return scores


@triton.jit
def no_values(V: tl.constexpr) -> tl.tuple:
    """The sums that `add_values` starts from."""
    PLANES: tl.constexpr = 4 if V.kv_format == "mxfp4" else _plane_count(V)
    zeros = tl.zeros([tl.constexpr(V.block_m), V.latent // PLANES], tl.float32)
    return (zeros, zeros, zeros, zeros)[:PLANES]


@triton.jit
def add_values(sums: tl.tuple, weights: tl.tensor, columns: Columns, V: tl.constexpr) -> tl.tuple:
    added: tl.tuple = ()
    if _uses_dot_scaled(V):
        blocks, scales = _deal_blocks(columns.stored), _deal_blocks(columns.scales)
        for lot in tl.static_range(4):  # all at once would not fit in the registers
            added += (tl.dot(weights, _upcast_by_identity(blocks[lot], scales[lot], V), sums[lot]),)
    else:
        values = _planes_of(columns, False, V)
        for plane in tl.static_range(len(values)):
            added += (tl.dot(weights, values[plane], sums[plane]),)
    return added


@triton.jit
def round_for_fp8(values: tl.tensor) -> tl.tensor:
    """To three mantissa bits, since the interpreter drops the carry when it casts float32 to FP8."""
    return ((values.to(tl.int32, bitcast=True) + 0x80000) & -0x100000).to(tl.float32, bitcast=True)


@triton.jit
def as_operand(values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.math == "fp8" and V.arch == "cpu":
        values = round_for_fp8(values)
    return values.to(V.operand_type)


@triton.jit
def split_planes(q: tl.tensor, V: tl.constexpr) -> tl.tuple:
    if _plane_count(V) == 4:
        return _in_four(q)
    elif _plane_count(V) == 2:
        return _in_two(q)
    else:
        return (q,)


@triton.jit
def join_planes(sums: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """What `add_values` added up, as (rows, 512) in the cache's order."""
    if len(sums) == 4:
        joined = tl.interleave(tl.interleave(sums[0], sums[2]), tl.interleave(sums[1], sums[3]))
        if _uses_dot_scaled(V):
            joined = joined.reshape(V.block_m, 2, 4, 16, 4).permute(0, 2, 4, 1, 3).reshape(V.block_m, V.latent)
        return joined
    elif len(sums) == 2:
        return tl.interleave(sums[0], sums[1])
    else:
        return sums[0]
