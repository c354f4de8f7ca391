"""FP8 and MXFP4 as operands for the tensor cores.

They are read as 16-bit words, which `ldmatrix` can transpose, and dequantised in registers. A word holds two or four
columns, so that gives as many planes, each with the shape and layout of the words.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# A register holds bytes a b c d. For keys, any order of columns will do if Q has it too: (a b) and (c d).
# For values, a b are one token's and c d the next one's, so CONVERT_FP8_WORDS pairs them by column instead.
_FP8_KEYS = gl.constexpr(
    "{ .reg .b16 x, y; mov.b32 {x, y}, $2; cvt.rn.f16x2.e4m3x2 $0, x; cvt.rn.f16x2.e4m3x2 $1, y; }"
)
CONVERT_FP8_WORDS = gl.constexpr(
    "{ .reg .b16 x, y; .reg .b32 w; prmt.b32 w, $2, 0, 0x3120; mov.b32 {x, y}, w;"
    " cvt.rn.f16x2.e4m3x2 $0, x; cvt.rn.f16x2.e4m3x2 $1, y; }"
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


@gluon.jit
def _convert_fp8(words: gl.tensor, ASSEMBLY: gl.constexpr) -> gl.tuple:
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [words], (gl.float16, gl.float16), True, 2)


@gluon.jit
def _convert_mxfp4(words: gl.tensor, factors: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(
        _E2M1, "=r,=r,=r,=r,r,r", [words, factors], (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2
    )


@gluon.jit
def interleave(planes: gl.tuple) -> gl.tensor:
    """A power of two of planes as one tensor with a new last axis."""
    if len(planes) == 1:
        joined = planes[0]
    else:
        joined = gl.join(interleave(planes[: len(planes) // 2]), interleave(planes[len(planes) // 2 :])).permute(
            0, 1, 3, 2
        )
    return joined.reshape([planes[0].shape[0], planes[0].shape[1], len(planes)])


@gluon.jit
def in_key_order(q: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Q's columns in the order of `key_operand`: for each run of 8 words, plane by plane."""
    ROWS: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    if V.columns_per_word == 2:
        return q.reshape([ROWS, COLUMNS // 16, 4, 2, 2]).permute(0, 1, 3, 2, 4).reshape([ROWS, COLUMNS])
    else:
        return q.reshape([ROWS, COLUMNS // 32, 8, 4]).permute(0, 1, 3, 2).reshape([ROWS, COLUMNS])


@gluon.jit
def _factors_for(
    words: gl.tensor, table: gl.shared_memory_descriptor, FIRST: gl.constexpr, AXIS: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """The factor of each word, from a (blocks, tokens) table. The words run along AXIS, from the FIRST."""
    BLOCK_WORDS: gl.constexpr = V.latent // V.columns_per_word // V.scale_blocks
    COUNT: gl.constexpr = words.shape[AXIS] // BLOCK_WORDS
    rows = table.slice(FIRST // BLOCK_WORDS, COUNT)
    if AXIS == 0:
        blocks = words.reshape([COUNT, BLOCK_WORDS, words.shape[1]])
    else:
        blocks = words.reshape([words.shape[0], COUNT, BLOCK_WORDS])
        rows = rows.permute([1, 0])
    factors = gl.expand_dims(rows.load(gl.SliceLayout(AXIS + 1, blocks.type.layout)), AXIS + 1)
    return gl.convert_layout(gl.broadcast(factors, blocks)[0].reshape(words.shape), words.type.layout, True)


@gluon.jit
def key_operand(
    words: gl.tensor, factors: gl.shared_memory_descriptor, FIRST: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """(tokens, columns) from (tokens, words), which begin at that word of a row."""
    TOKENS: gl.constexpr = words.shape[0]
    WORDS: gl.constexpr = words.shape[1]
    if V.kv_format == "mxfp4":
        planes = _convert_mxfp4(words, _factors_for(words, factors, FIRST, 1, V))
    else:
        planes = _convert_fp8(words, _FP8_KEYS)
    keys = interleave(planes).reshape([TOKENS, WORDS // 8, 8, len(planes)]).permute(0, 1, 3, 2)
    return gl.convert_layout(keys.reshape([TOKENS, WORDS * len(planes)]), words.type.layout, True)


@gluon.jit
def value_operands(
    words: gl.tensor, factors: gl.shared_memory_descriptor, FIRST: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Planes of (words, tokens)."""
    if V.kv_format == "mxfp4":
        return _convert_mxfp4(words, _factors_for(words, factors, FIRST, 0, V))
    elif V.scale_blocks:
        factor = _factors_for(words, factors, FIRST, 0, V)
        return [plane * factor for plane in _convert_fp8(words, CONVERT_FP8_WORDS)]
    else:
        return _convert_fp8(words, CONVERT_FP8_WORDS)
