"""A tile's product with Q. Each step multiplies some columns while it dequantises the next and reads the ones after."""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.sm90.compat import free_earlier_operands, reinterpret
from mixed_mla.kernels.sm90.dequantize import key_operand
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, at, swizzled
from mixed_mla.kernels.sm90.query import Query
from mixed_mla.kernels.sm90.scales import change_of_scale, token_scales
from mixed_mla.kernels.sm90.variant import HopperVariant


@dataclass
class _Step:
    """Some of the latent or rope columns."""

    is_rope: bool
    first: int
    count: int
    is_packed: bool  # so they pass through registers, to be dequantised
    opens: bool  # a new accumulator
    ended_block: int  # the block of fp8_ds_mla that ends just before it, or -1


@gluon.constexpr_function
def _steps(V: HopperVariant) -> list[_Step]:
    summed = V.latent  # columns an accumulator
    if V.key_type == tl.float8e4nv:
        # FP8 products are summed with about 14 bits. On an H100, for logits of deviation 16, that costs the output
        # 0.68% over 512 columns, 0.29% over 256 and 0.11% over 128. A wide loop has registers for two accumulators.
        summed = 256 if V.is_wide else 128
    size = V.key_step if V.dequantizes_keys else 128
    runs = [(False, first, size, V.dequantizes_keys) for first in range(0, V.latent, size)]
    size = min(size, V.rope) if V.dequantizes_rope else V.rope
    runs += [(True, first, size, V.dequantizes_rope) for first in range(0, V.rope, size or 1)]
    steps = []
    for is_rope, first, count, is_packed in runs:
        column = first + is_rope * V.latent
        ended_block = column // 128 - 1 if V.kv_format == "fp8_ds_mla" and column % 128 == 0 else -1
        steps.append(_Step(is_rope, first, count, is_packed, not is_rope and first % summed == 0, ended_block))
    return steps


@gluon.constexpr_function
def _count_steps(V: HopperVariant) -> int:
    return len(_steps(V))


@gluon.constexpr_function
def _step(index: int, V: HopperVariant) -> _Step:
    return _steps(V)[index]


@gluon.constexpr_function
def _score_layout(V: HopperVariant) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.block_m, 256 // V.key_type.primitive_bitwidth])


@gluon.jit
def _read_keys(shared: Shared, tile: gl.tensor, STEP: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Packed words on their way to registers, or else columns that the tensor cores read for themselves."""
    stored = at(shared.rope if STEP.is_rope else shared.latent, tile)
    if STEP.is_packed:
        words = stored.slice(STEP.first // V.columns_per_word, STEP.count // V.columns_per_word, 1)
        return words.load(gl.DotOperandLayout(0, _score_layout(V), 2))
    else:
        if V.key_type == gl.float8e4nv:
            COLUMNS: gl.constexpr = 2 * stored.shape[1]
            stored = reinterpret(stored, gl.float8e4nv, [TILE, COLUMNS], swizzled(COLUMNS, 8))
        return stored.slice(STEP.first, STEP.count, 1)


@gluon.jit
def _multiply(
    shared: Shared, tile: gl.tensor, keys: gl.tensor, query: Query, acc: gl.tensor, STEP: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    if STEP.is_packed:
        factors = at(shared.factors, tile) if V.kv_format == "mxfp4" else ()
        keys = key_operand(keys, factors, (STEP.first + STEP.is_rope * V.latent) // V.columns_per_word, V)
    if STEP.ended_block >= 0:
        change = change_of_scale(shared, tile, STEP.ended_block, _score_layout(V))
        acc = hopper.warpgroup_mma_wait(0, deps=[acc]) * change
    q = (query.rope if STEP.is_rope else query.latent).slice(STEP.first, STEP.count, 1).permute([1, 0])
    return hopper.warpgroup_mma(keys, q, acc, use_acc=not STEP.opens, is_async=True)


@gluon.jit
def multiply_keys(shared: Shared, tile: gl.tensor, query: Query, V: gl.constexpr) -> gl.tensor:
    """Scores, (tokens, rows), before the scales of Q and of the whole cache."""
    ROWS: gl.constexpr = V.block_m
    STEPS: gl.constexpr = _count_steps(V)
    pending: gl.tuple = ()
    ahead = _read_keys(shared, tile, _step(0, V), V)
    for i in gl.static_range(STEPS):
        keys = ahead
        if i + 1 < STEPS:
            ahead = _read_keys(shared, tile, _step(i + 1, V), V)
        if _step(i, V).opens:
            pending += (hopper.warpgroup_mma_init(gl.zeros([TILE, ROWS], gl.float32, _score_layout(V))),)
        acc = _multiply(shared, tile, keys, query, pending[len(pending) - 1], _step(i, V), V)
        pending = pending[: len(pending) - 1] + (acc,)  # noqa: RUF005 (Gluon has no starred expressions)
        if _step(i, V).is_packed and i + 1 < STEPS:
            free_earlier_operands()
    done = hopper.warpgroup_mma_wait(0, deps=pending)
    scores = done[0] if len(pending) > 1 else done
    for i in gl.static_range(1, len(pending)):
        scores += done[i]
    return scores * token_scales(shared, tile, scores) if V.kv_format == "mxfp4" else scores
