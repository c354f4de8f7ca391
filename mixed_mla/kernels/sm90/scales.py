"""Block scales, which the loading threads turn into small tables beside each tile.

MXFP4: a block's factor is its scale over `token_scale`, the token's largest, times the 2 ** 126 that dequantising
leaves out. bf16 holds that for any scales. The scores and p are multiplied by `token_scale`.

fp8_ds_mla: the scores are summed in units of the current block's scale, and converted from one block to the next, which
rounds only float32. `key_scales` are for that, so none is zero. For the values, a factor is the scale times
`token_scale`, a power of two that brings the token's largest just under 128. Its inverse joins p by way of the bias, so
that the running maximum keeps the product within fp16 however much the tokens' scales differ.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.indexing import TokenPointers
from mixed_mla.kernels.common.softmax import INFINITY, exponent_of, fitting_scales, power_of_two
from mixed_mla.kernels.sm90.pipeline import Shared, at, in_each_warp

_LEAST_SCALE = gl.constexpr(2.0**-80)  # keeps row_sum, which is multiplied by `token_scale`, within float32


@gluon.constexpr_function
def scale_layout(blocks: int) -> gl.BlockedLayout:
    """Two threads a token."""
    return gl.BlockedLayout([1, max(blocks // 2, 1)], [16, 2], [4, 1], [1, 0])


@gluon.jit
def _load_run(start: gl.tensor, readable: gl.tensor, COUNT: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    block = gl.arange(0, COUNT, gl.SliceLayout(0, scale_layout(V.scale_blocks)))
    return gl.load(start[:, None] + block[None, :], mask=readable[:, None], other=0)


@gluon.jit
def load_tables(tokens: TokenPointers, V: gl.constexpr) -> gl.tuple:
    """The bias, and then any block scales, as they are stored. Padding is never read."""
    tables: gl.tuple = (gl.where(tokens.readable, 0.0, gl.where(tokens.out_of_bounds, float("nan"), -INFINITY)),)
    if V.kv_format == "fp8_ds_mla":
        tables += (_load_run((tokens.latent + V.latent).to(gl.pointer_type(gl.float32)), tokens.readable, 4, V),)
    elif V.kv_format == "mxfp4":
        tables += (_load_run(tokens.scales, tokens.readable, V.scale_blocks, V),)
        if V.rope:
            tables += (_load_run(tokens.scales + V.scale_blocks, tokens.readable, V.rope // 32, V),)
    return tables


@gluon.jit
def _store_mxfp4_tables(shared: Shared, tile: gl.tensor, scales: gl.tuple, V: gl.constexpr) -> None:
    largest = gl.maximum(gl.max(scales[0].to(gl.int32), 1), 1)
    if V.rope:
        largest = gl.maximum(largest, gl.max(scales[1].to(gl.int32), 1))
    for part in gl.static_range(len(scales)):
        exponents = gl.maximum(scales[part].to(gl.int32) - largest[:, None] + 253, 0)
        factors = (exponents << 7).to(gl.int16).to(gl.bfloat16, bitcast=True).permute(1, 0)
        at(shared.factors, tile).slice(part * V.scale_blocks, factors.shape[0]).store(factors)
    at(shared.token_scale, tile).store(gl.where(largest == 255, float("nan"), power_of_two(largest)))


@gluon.jit
def store_tables(shared: Shared, tile: gl.tensor, tables: gl.tuple, V: gl.constexpr) -> None:
    bias, scales = tables[0], tables[1:]
    if V.kv_format == "fp8_ds_mla":
        grow, shrink = fitting_scales(gl.maximum(gl.max(gl.abs(scales[0]), 1), _LEAST_SCALE), 7)
        bias += (exponent_of(shrink) - 127).to(gl.float32)
        at(shared.token_scale, tile).store(grow)
        least = shrink[:, None] * 2.0**-30  # next to the token's largest, this is lost in rounding
        at(shared.key_scales, tile).store(gl.where(gl.abs(scales[0]) < least, least, scales[0]).permute(1, 0))
        at(shared.factors, tile).store((scales[0] * grow[:, None]).to(gl.float16).permute(1, 0))
    elif V.kv_format == "mxfp4":
        _store_mxfp4_tables(shared, tile, scales, V)
    at(shared.bias, tile).store(gl.full([1], bias, gl.float32, in_each_warp(1, 4)) if V.has_one_bias else bias)


@gluon.jit
def token_scales(shared: Shared, tile: gl.tensor, like: gl.tensor) -> gl.tensor:
    """For a (tokens, rows) block."""
    return at(shared.token_scale, tile).load(gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def change_of_scale(shared: Shared, tile: gl.tensor, BLOCK: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """(tokens, 1): from sums in units of that fp8_ds_mla block to those of the next. The rope columns' unit is 1."""
    scales = at(shared.key_scales, tile)
    change = scales.slice(BLOCK, 1).permute([1, 0]).load(LAYOUT)
    if BLOCK < 3:
        change /= scales.slice(BLOCK + 1, 1).permute([1, 0]).load(LAYOUT)
    return change
