"""Hopper: each cache format as operands for the tensor cores.

A 16-bit cache is multiplied straight from shared memory. FP8 and MXFP4 are read as 16-bit words, which `ldmatrix` can
transpose, and widened in registers. A word holds two or four columns, so widening gives that many planes, each with
the shape and layout of the words.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.indexing import locate_tokens, pages_of
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem
from mixed_mla.kernels.common.softmax import power_of_two
from mixed_mla.kernels.portable.dequantize import CONVERT_FP8_WORDS
from mixed_mla.kernels.sm90.ring import TILE

# A register holds bytes a b c d. For keys, any order of columns will do if Q has it too: (a b) and (c d).
# For values, a b are one token's and c d the next one's, so CONVERT_FP8_WORDS pairs them by column instead.
_FP8_KEYS = gl.constexpr(
    "{ .reg .b16 x, y; mov.b32 {x, y}, $2; cvt.rn.f16x2.e4m3x2 $0, x; cvt.rn.f16x2.e4m3x2 $1, y; }"
)
# One multiplication copies a nibble `seem` to bits 15-12 and 9-6. Masked to s000000eem000000, it is the bf16 of the
# value times 2 ** -126, subnormals too, and the block's factor brings it back.
_E2M1 = gl.constexpr(
    "{ .reg .b32 h, a, b, c, d; shr.b32 h, $4, 8;"
    " and.b32 a, $4, 0x000f000f; mul.lo.u32 a, a, 0x1040; and.b32 a, a, 0x81c081c0; mul.rn.bf16x2 a, a, $5;"
    " and.b32 b, $4, 0x00f000f0; mul.lo.u32 b, b, 0x0104; and.b32 b, b, 0x81c081c0; mul.rn.bf16x2 b, b, $5;"
    " and.b32 c, h, 0x000f000f; mul.lo.u32 c, c, 0x1040; and.b32 c, c, 0x81c081c0; mul.rn.bf16x2 c, c, $5;"
    " and.b32 d, h, 0x00f000f0; mul.lo.u32 d, d, 0x0104; and.b32 d, d, 0x81c081c0; mul.rn.bf16x2 $3, d, $5;"
    " mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; }"
)
_BLOCK_WORDS = gl.constexpr(8)  # the 32 columns that share an MXFP4 scale
_BLOCKS = gl.constexpr(16)  # among the latent columns; the rope columns have two more
_FACTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _upcast(words: gl.tensor, factors: gl.tensor, FP8_ASSEMBLY: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    if V.is_fp8:
        return gl.inline_asm_elementwise(FP8_ASSEMBLY, "=r,=r,r", [words], (gl.float16, gl.float16), True, 2)
    else:
        TYPES: gl.constexpr = (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16)
        return gl.inline_asm_elementwise(_E2M1, "=r,=r,=r,=r,r,r", [words, factors], TYPES, True, 2)


@gluon.jit
def interleave(planes: gl.tuple) -> gl.tensor:
    """Two or four planes as one tensor with a new last axis."""
    if len(planes) == 2:
        return gl.join(planes[0], planes[1])
    else:
        joined = gl.join(gl.join(planes[0], planes[2]), gl.join(planes[1], planes[3]))
        return joined.reshape([joined.shape[0], joined.shape[1], 4])


@gluon.jit
def in_key_order(q: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Q's columns in the order of `key_operand`: for each run of 8 words, plane by plane."""
    ROWS: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    if V.is_fp8:
        q = q.reshape([ROWS, COLUMNS // 16, 4, 2, 2]).permute(0, 1, 3, 2, 4).reshape([ROWS, COLUMNS])
    elif V.cache == "mxfp4":
        q = q.reshape([ROWS, COLUMNS // 32, 8, 4]).permute(0, 1, 3, 2).reshape([ROWS, COLUMNS])
    return q


@gluon.jit
def _factors_for(
    words: gl.tensor, table: gl.shared_memory_descriptor, FIRST_WORD: gl.constexpr, WORD_AXIS: gl.constexpr
) -> gl.tensor:
    """The block factor of each word."""
    COUNT: gl.constexpr = words.shape[WORD_AXIS] // _BLOCK_WORDS
    rows = table.slice(FIRST_WORD // _BLOCK_WORDS, COUNT)
    if WORD_AXIS == 0:
        blocks = words.reshape([COUNT, _BLOCK_WORDS, TILE])
    else:
        blocks = words.reshape([TILE, COUNT, _BLOCK_WORDS])
        rows = rows.permute([1, 0])
    factors = gl.expand_dims(rows.load(gl.SliceLayout(WORD_AXIS + 1, blocks.type.layout)), WORD_AXIS + 1)
    return gl.convert_layout(gl.broadcast(factors, blocks)[0].reshape(words.shape), words.type.layout, True)


@gluon.jit
def read_words(words: gl.shared_memory_descriptor, MMA: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Starts the words on their way to registers, if they need widening."""
    return words if V.columns_per_word == 1 else words.load(gl.DotOperandLayout(0, MMA, 2))


@gluon.jit
def key_operand(
    words: gl.tensor, table: gl.shared_memory_descriptor, FIRST_WORD: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """(tokens, columns) from (tokens, words)."""
    if V.columns_per_word == 1:
        return words
    else:
        WORDS: gl.constexpr = words.shape[1]
        factors = _factors_for(words, table, FIRST_WORD, 1) if V.cache == "mxfp4" else words
        keys = interleave(_upcast(words, factors, _FP8_KEYS, V))
        keys = keys.reshape([TILE, WORDS // 8, 8, V.columns_per_word]).permute(0, 1, 3, 2)
        return gl.convert_layout(keys.reshape([TILE, WORDS * V.columns_per_word]), words.type.layout, True)


@gluon.jit
def value_operands(
    words: gl.tensor, table: gl.shared_memory_descriptor, FIRST_WORD: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Planes of (words, tokens)."""
    if V.columns_per_word == 1:
        return (words,)
    else:
        factors = _factors_for(words, table, FIRST_WORD, 0) if V.cache == "mxfp4" else words
        return _upcast(words, factors, CONVERT_FP8_WORDS, V)


@gluon.jit
def allocate_factor_table() -> gl.shared_memory_descriptor:
    """(block, token), for MXFP4 alone. The row after the blocks holds each token's largest scale."""
    return gl.allocate_shared_memory(gl.bfloat16, [2 * _BLOCKS, TILE], _FACTOR_LAYOUT)


@gluon.jit
def load_block_scales(params: KernelParams, work: WorkItem, first: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A tile's E8M0 bytes for the latent and the rope columns, two threads a token. Padding is never read."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    token = first + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
    _, scales, readable = locate_tokens(params, work, token, pages_of(params, work, token, V), V)
    block = gl.arange(0, _BLOCKS, gl.SliceLayout(0, LAYOUT))[None, :]
    rope_block = _BLOCKS + gl.arange(0, 2, gl.SliceLayout(0, LAYOUT))[None, :]
    return (
        gl.load(scales[:, None] + block, mask=readable[:, None], other=0),
        gl.load(scales[:, None] + rope_block, mask=readable[:, None], other=0),
    )


@gluon.jit
def _as_bf16(exponent: gl.tensor) -> gl.tensor:
    return (gl.maximum(exponent, 0) << 7).to(gl.int16).to(gl.bfloat16, bitcast=True)


@gluon.jit
def store_factors(table: gl.shared_memory_descriptor, scales: gl.tuple) -> None:
    """A block's factor is 2 ** 126 times its scale over the token's largest, which bf16 holds for any scales."""
    latent, rope = scales[0].to(gl.int32), scales[1].to(gl.int32)
    largest = gl.maximum(gl.maximum(gl.max(latent, 1), gl.max(rope, 1)), 1)[:, None]
    table.slice(0, _BLOCKS).store(_as_bf16(latent - largest + 253).permute(1, 0))
    table.slice(_BLOCKS, 2).store(_as_bf16(rope - largest + 253).permute(1, 0))
    table.slice(_BLOCKS + 2, 1).store(largest.to(gl.int16).to(gl.bfloat16, bitcast=True).permute(1, 0))


@gluon.jit
def token_scales(table: gl.shared_memory_descriptor, MMA: gl.constexpr) -> gl.tensor:
    """(tokens, 1): what the factors leave out. The byte 255 means NaN."""
    largest = table.slice(_BLOCKS + 2, 1).permute([1, 0]).load(MMA).to(gl.int16, bitcast=True).to(gl.int32)
    return gl.where(largest == 255, float("nan"), power_of_two(largest))
