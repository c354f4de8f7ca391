"""The portable loop: each cache format as operands for the matrix units.

A tile is loaded as integers, and upcast once for each product. Upcasting 16-bit words that hold n columns each gives n
planes, of which plane i has columns i, i + n, and so on. Q and acc are split to match.

The latent columns may come in groups, each multiplied apart. fp8_ds_mla has four, whose scales join the scores and p.
"""

import triton
import triton.language as tl

from mixed_mla.kernels.common.indexing import TokenPointers
from mixed_mla.kernels.common.softmax import power_of_two
from mixed_mla.kernels.portable.variant import PortableVariant

_SCALED_COLUMNS = tl.constexpr(32)  # share an MXFP4 scale


@triton.constexpr_function
def _fp8_convert_assembly(plane: int) -> str:
    """Takes two words in a register, and turns bytes (a b) (c d) into the fp16 pair (a c) or (b d).

    ptxas shares the permute. Given one block with both results, Triton 3.8 sends the second through shared memory.
    """
    code = f"prmt.b32 w, $1, 0, 0x3120; mov.b32 {{x, y}}, w; cvt.rn.f16x2.e4m3x2 $0, {'xy'[plane]};"
    return "{ .reg .b16 x, y; .reg .b32 w; " + code + " }"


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


@triton.constexpr_function
def _loads_bytes(V: PortableVariant) -> bool:
    """Bytes go to the hardware as they are. Words are for shifting, and for NVIDIA, which transposes no bytes."""
    return V.math == "fp8" or (V.has_fp8 and V.arch.startswith("gfx"))


@triton.constexpr_function
def _plane_count(V: PortableVariant, is_rope: bool = False) -> int:
    return 1 if _loads_bytes(V) or (is_rope and V.has_row_scales) else V.columns_per_word


@triton.constexpr_function
def upcast_factor(V: PortableVariant) -> float:
    """Stored values over upcast ones. Moving bits into a wider float leaves the difference of the exponent biases."""
    if _loads_bytes(V) or V.has_fp8:
        return 1.0
    return {"e4m3fn": 256.0, "e4m3fnuz": 128.0, "u8": 64.0}.get(V.element_type, 1.0)


@triton.constexpr_function
def rope_copies(V: PortableVariant) -> int:
    """`tl.dot` sums at least 16 terms, so narrower planes are repeated, and Q's are divided to match."""
    return max(16 * _plane_count(V, True) // V.rope, 1)


@triton.jit
def _load_if(pointers: tl.tensor, readable: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask=readable, other=0) if V.layout.has_gaps else tl.load(pointers)


@triton.jit
def _load_runs(
    start: tl.tensor, readable: tl.tensor, COUNT: tl.constexpr, COPIES: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """COUNT elements from each token's start."""
    offsets = tl.arange(0, COUNT) if COPIES == 1 else tl.arange(0, COUNT * COPIES) % COUNT
    return _load_if(start[:, None] + offsets[None, :], readable[:, None], V)


@triton.jit
def _shifted_fp8_plane(words: tl.tensor, PLANE: tl.constexpr, KEEPS_NAN: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """A byte `seeeemmm` becomes the fp16 s0eeeemmm0000000, which is exact for subnormals too, but not for NaN."""
    if V.sm:
        ASSEMBLY: tl.constexpr = _fp8_shift_assembly(PLANE, V.element_type, KEEPS_NAN)
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [words], tl.float16, True, 2)
    else:
        bits = (words << 8 - 8 * PLANE >> 1) & -0x4080  # 0xbf80
        if KEEPS_NAN:
            is_nan = (bits & 0x7FFF) == 0x3F80 if V.element_type == "e4m3fn" else bits == -0x8000
            bits = tl.where(is_nan, 0x7E00, bits)
        return bits.to(tl.float16, bitcast=True)


@triton.jit
def _fp8_planes(stored: tl.tensor, ARE_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    if _loads_bytes(V):
        return (
            stored.to(tl.float8e4b8 if V.kv_type == "e4m3fnuz" else tl.float8e4nv, bitcast=True).to(V.operand_type),
        )
    elif V.has_fp8:
        return (
            tl.inline_asm_elementwise(_fp8_convert_assembly(0), "=r,r", [stored], tl.float16, True, 2),
            tl.inline_asm_elementwise(_fp8_convert_assembly(1), "=r,r", [stored], tl.float16, True, 2),
        )
    else:  # Every value is a key too, and a NaN score spoils its whole row.
        return _shifted_fp8_plane(stored, 0, ARE_KEYS, V), _shifted_fp8_plane(stored, 1, ARE_KEYS, V)


@triton.jit
def _e2m1_plane(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """A nibble `seem` becomes the bf16 s000000eem000000, which is its value times 2 ** -126.

    Times 2 ** 120 and the block's scale, that is exact in bf16 for every scale from 1 to 254.
    """
    if V.sm >= 80:
        # Called impure, which keeps the compiler from repeating it for each product.
        operands = [words, factors.to(tl.bfloat16)]
        return tl.inline_asm_elementwise(_e2m1_assembly(PLANE), "=r,r,r", operands, tl.bfloat16, False, 2)
    else:
        nibble = words.to(tl.int32) >> 4 * PLANE
        bits = (nibble << 28 & -0x80000000) | (nibble << 22 & 0x01C00000)
        values = bits.to(tl.float32, bitcast=True) * 2.0**120 * factors
        return (
            values if V.operand_type == tl.float32 else values.to(tl.bfloat16, fp_downcast_rounding="rtz")
        )  # the cheap way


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
def load_columns(tokens: TokenPointers, GROUP: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """A group's (tokens, bytes or words), and its row scales or 0. The rope columns count as the group after the last.

    MXFP4 words take so long to upcast that their planes are returned instead.
    Loads integers even for 16-bit floats: AMD's compiler does not pipeline a tile that feeds both products as is.
    """
    IS_ROPE: tl.constexpr = GROUP == V.groups
    COLUMNS: tl.constexpr = V.rope if IS_ROPE else V.latent // V.groups
    BYTES: tl.constexpr = V.rope_bytes if IS_ROPE else 2 * COLUMNS // V.columns_per_word
    COPIES: tl.constexpr = rope_copies(V) if IS_ROPE else 1
    start = tokens.rope if IS_ROPE else tokens.latent + GROUP * BYTES
    if _loads_bytes(V) and not (IS_ROPE and V.has_row_scales):
        stored = _load_runs(start, tokens.readable, BYTES, COPIES, V)
    else:
        stored = _load_runs(start.to(tl.pointer_type(tl.int16)), tokens.readable, BYTES // 2, COPIES, V)
    if V.kv_format == "mxfp4":
        scale_start = tokens.scales + GROUP * (V.latent // V.groups // _SCALED_COLUMNS)
        scales = _load_runs(scale_start, tokens.readable, COLUMNS // _SCALED_COLUMNS, COPIES, V)
        return _mxfp4_planes(stored, scales, V), 0
    elif V.has_row_scales and not IS_ROPE:
        scale_start = (tokens.latent + V.latent).to(tl.pointer_type(tl.float32))
        return stored, _load_if(scale_start + GROUP, tokens.readable, V)
    else:
        return stored, 0


@triton.jit
def _planes_of(stored: tl.tensor, IS_ROPE: tl.constexpr, ARE_KEYS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Keys are (columns, tokens), and values (tokens, columns)."""
    if V.kv_format == "mxfp4":
        return [plane.T if ARE_KEYS else plane for plane in stored]
    else:
        stored = stored.T if ARE_KEYS else stored
        if V.kv_format == "fp8" or (V.has_row_scales and not IS_ROPE):
            return _fp8_planes(stored, ARE_KEYS, V)
        else:
            return (stored.to(tl.float16 if V.kv_type == "fp16" else tl.bfloat16, bitcast=True).to(V.rope_type),)


@triton.jit
def add_scores(scores: tl.tensor, q: tl.tuple, stored: tl.tensor, IS_ROPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    keys = _planes_of(stored, IS_ROPE, True, V)
    for plane in tl.static_range(len(keys)):
        scores = tl.dot(q[plane], keys[plane], scores)
    return scores


@triton.jit
def no_values(V: tl.constexpr) -> tl.tuple:
    """The acc that `add_values` starts from."""
    zeros = tl.zeros([tl.constexpr(V.block_m), V.latent // V.groups // _plane_count(V)], tl.float32)
    return (zeros, zeros, zeros, zeros)[: _plane_count(V)]


@triton.jit
def add_values(acc: tl.tuple, alpha: tl.tensor, p: tl.tensor, stored: tl.tensor, V: tl.constexpr) -> tl.tuple:
    added: tl.tuple = ()
    p, values = as_operand(p * V.acc_gain, V.operand_type, V), _planes_of(stored, False, False, V)
    for plane in tl.static_range(len(values)):
        added += (tl.dot(p, values[plane], acc[plane] * alpha),)
    return added


@triton.jit
def round_for_fp8(values: tl.tensor) -> tl.tensor:
    """To three mantissa bits, since the interpreter drops the carry when it casts float32 to FP8."""
    return ((values.to(tl.int32, bitcast=True) + 0x80000) & -0x100000).to(tl.float32, bitcast=True)


@triton.jit
def as_operand(values: tl.tensor, TYPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    if V.math == "fp8" and V.arch == "cpu":
        values = round_for_fp8(values)
    return values.to(TYPE)


@triton.jit
def split_planes(q: tl.tensor, IS_ROPE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    q = as_operand(q, V.rope_type if IS_ROPE else V.operand_type, V)
    if _plane_count(V, IS_ROPE) == 4:
        return _in_four(q)
    elif _plane_count(V, IS_ROPE) == 2:
        return _in_two(q)
    else:
        return (q,)


@triton.jit
def _interleave(parts: tl.tuple) -> tl.tensor:
    if len(parts) == 4:
        return tl.interleave(tl.interleave(parts[0], parts[2]), tl.interleave(parts[1], parts[3]))
    elif len(parts) == 2:
        return tl.interleave(parts[0], parts[1])
    else:
        return parts[0]


@triton.jit
def join_planes(acc: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """What `add_values` added up for each group, as (rows, latent) in the cache's order."""
    joined = _interleave([_interleave(planes) for planes in acc])
    if V.groups > 1:
        joined = joined.reshape(V.block_m, V.latent // V.groups, V.groups).permute(0, 2, 1)
    return joined.reshape(V.block_m, V.latent) * upcast_factor(V)
