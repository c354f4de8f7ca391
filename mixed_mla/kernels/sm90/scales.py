"""Block scales, which the loading threads turn into small tables beside each tile.

MXFP4: a block's factor is its scale over `token_scale`, the token's largest, times the 2 ** 126 that dequantising
leaves out. bf16 holds that for any scales. The scores and p are multiplied by `token_scale`.

fp8_ds_mla: each block's scores are summed apart and multiplied by `key_scales`, which is exact. For the values, a
factor is the scale times `token_scale`, a power of two that brings the token's largest just under 128. Its inverse
joins p by way of the bias, so that the running maximum keeps the product within fp16 however much the tokens' scales
differ.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.indexing import TokenPointers
from mixed_mla.kernels.common.softmax import INFINITY, exponent_of, fitting_scales, power_of_two
from mixed_mla.kernels.sm90.pipeline import Shared, at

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
def load_scales(tokens: TokenPointers, V: gl.constexpr) -> gl.tuple:
    """Padding is never read."""
    if V.kv_format == "fp8_ds_mla":
        return (_load_run((tokens.latent + V.latent).to(gl.pointer_type(gl.float32)), tokens.readable, 4, V),)
    elif V.kv_format == "mxfp4":
        scales: gl.tuple = (_load_run(tokens.scales, tokens.readable, V.scale_blocks, V),)
        if V.rope:
            scales += (_load_run(tokens.scales + V.scale_blocks, tokens.readable, V.rope // 32, V),)
        return scales
    else:
        return ()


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
def store_tables(shared: Shared, tile: gl.tensor, tokens: TokenPointers, scales: gl.tuple, V: gl.constexpr) -> None:
    """The bias too, which every format has."""
    bias = gl.where(tokens.readable, 0.0, gl.where(tokens.out_of_bounds, float("nan"), -INFINITY))
    if V.kv_format == "fp8_ds_mla":
        grow, shrink = fitting_scales(gl.maximum(gl.max(gl.abs(scales[0]), 1), _LEAST_SCALE), 7)
        bias += (exponent_of(shrink) - 127).to(gl.float32)
        at(shared.token_scale, tile).store(grow)
        at(shared.key_scales, tile).store(scales[0].permute(1, 0))
        at(shared.factors, tile).store((scales[0] * grow[:, None]).to(gl.float16).permute(1, 0))
    elif V.kv_format == "mxfp4":
        _store_mxfp4_tables(shared, tile, scales, V)
    at(shared.bias, tile).store(bias)
