"""A tile's product with Q, in steps of some columns each.

A step multiplies its columns while the next one's are dequantised, if they need that, and the ones after are read.
Where blocks of columns are summed apart, a block joins the float32 total while later ones are being multiplied.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.sm90.compat import computed_here, free_earlier_operands, reinterpret
from mixed_mla.kernels.sm90.dequantize import key_operand
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, at, swizzled
from mixed_mla.kernels.sm90.query import Query
from mixed_mla.kernels.sm90.scales import block_scales, token_scales
from mixed_mla.kernels.sm90.variant import HopperVariant


@dataclass
class _Step:
    """Some of the latent or rope columns."""

    is_rope: bool
    first: int
    count: int
    is_packed: bool  # so they pass through registers, to be dequantised
    opens: bool  # a new accumulator


@gluon.constexpr_function
def _steps(V: HopperVariant) -> list[_Step]:
    # fp8_ds_mla has a scale for 128 columns. And FP8 products are summed with about 14 bits: on an H100, for logits of
    # deviation 16, that costs the output 0.68% over 512 columns, 0.29% over 256 and 0.11% over 128.
    has_blocks = V.key_type == tl.float8e4nv or V.kv_format == "fp8_ds_mla"
    size = V.key_step if V.dequantizes_keys else 128
    count = min(size, V.rope) if V.dequantizes_rope else V.rope
    steps = [_Step(True, first, count, V.dequantizes_rope, first == 0) for first in range(0, V.rope, count or 1)]
    for first in range(0, V.latent, size):
        opens = not steps or (has_blocks and first % 128 == 0)
        steps.append(_Step(False, first, size, V.dequantizes_keys, opens))
    return steps


@gluon.constexpr_function
def _count_steps(V: HopperVariant) -> int:
    return len(_steps(V))


@gluon.constexpr_function
def _step(index: int, V: HopperVariant) -> _Step:
    return _steps(V)[index]


@gluon.constexpr_function
def _score_layout(V: HopperVariant, is_rope: bool = False) -> gl.NVMMADistributedLayout:
    bits = (V.rope_type if is_rope else V.key_type).primitive_bitwidth
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.block_m, 256 // bits])


@gluon.jit
def zero_scores(V: gl.constexpr, IS_ROPE: gl.constexpr = False) -> gl.tensor:
    ROWS: gl.constexpr = V.block_m
    return gl.zeros([TILE, ROWS], gl.float32, _score_layout(V, IS_ROPE))


@gluon.jit
def _read_keys(shared: Shared, tile: gl.tensor, STEP: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Packed words on their way to registers, or else columns that the tensor cores read for themselves."""
    stored = at(shared.rope if STEP.is_rope else shared.latent, tile)
    if STEP.is_packed:
        words = stored.slice(STEP.first // V.columns_per_word, STEP.count // V.columns_per_word, 1)
        return words.load(gl.DotOperandLayout(0, _score_layout(V), 2))
    else:
        if (V.rope_type if STEP.is_rope else V.key_type) == gl.float8e4nv:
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
    parts = query.rope if STEP.is_rope else query.latent
    for part in gl.static_range(len(parts)):
        q = parts[part].slice(STEP.first, STEP.count, 1)
        a, b = (keys, q) if V.transposes_qk else (q, keys)
        acc = hopper.warpgroup_mma(a, b.permute([1, 0]), acc, use_acc=part > 0 or not STEP.opens, is_async=True)
    return acc


@gluon.constexpr_function
def _opening_step(block: int, V: HopperVariant) -> _Step:
    return [step for step in _steps(V) if step.opens][block]


@gluon.constexpr_function
def _products_after(block: int, issued: int, V: HopperVariant) -> int:
    """Of the first `issued` steps, those of later blocks. They may stay in flight."""
    steps = _steps(V)[:issued]
    opened = [i for i, step in enumerate(steps) if step.opens] + [issued]
    return (issued - opened[block + 1]) * (1 + V.splits_q)


@gluon.jit
def _scores_of_block(
    shared: Shared, tile: gl.tensor, sums: gl.tensor, STEP: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    sums = gl.convert_layout(sums, _score_layout(V), True)
    if V.kv_format == "fp8_ds_mla" and not STEP.is_rope:
        sums *= block_scales(shared, tile, STEP.first // 128, sums, V)
    return sums


@gluon.jit
def _last(values: gl.tuple) -> gl.tensor:
    return values[len(values) - 1]


@gluon.jit
def multiply_keys(shared: Shared, tile: gl.tensor, query: Query, V: gl.constexpr) -> gl.tensor:
    """Scores before the scales of Q and of the whole cache: (rows, tokens), unless they are transposed."""
    STEPS: gl.constexpr = _count_steps(V)
    totals: gl.tuple = ()  # after each block
    pending: gl.tuple = ()  # the accumulators of the blocks in flight
    ahead, sums = _read_keys(shared, tile, _step(0, V), V), zero_scores(V)
    for i in gl.static_range(STEPS + 1):
        for _ in gl.static_range(len(pending) if i == STEPS else len(pending) // V.key_sums * _step(i, V).opens):
            sums = hopper.warpgroup_mma_wait(_products_after(len(totals), i, V), deps=[pending[0]])
            scores = _scores_of_block(shared, tile, sums, _opening_step(len(totals), V), V)
            totals += (computed_here(_last(totals) + scores) if len(totals) else scores,)
            pending = pending[1:]
        if i < STEPS:
            keys = ahead
            if i + 1 < STEPS:
                ahead = _read_keys(shared, tile, _step(i + 1, V), V)
            if _step(i, V).opens:
                zeros = zero_scores(V, _step(i, V).is_rope)
                # Neither is read. Naming the sums that were just added makes ptxas reuse their registers.
                pending += (hopper.warpgroup_mma_init(sums if len(totals) > 1 else zeros),)
            acc = _multiply(shared, tile, keys, query, pending[len(pending) - 1], _step(i, V), V)
            pending = pending[: len(pending) - 1] + (acc,)  # noqa: RUF005 (Gluon has no starred expressions)
            if _step(i, V).is_packed and i + 1 < STEPS:
                free_earlier_operands()
    scores = _last(totals)
    return scores * token_scales(shared, tile, scores) if V.kv_format == "mxfp4" else scores
