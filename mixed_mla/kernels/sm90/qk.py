"""A tile's product with Q. Each step multiplies some columns while it dequantises the next and reads the ones after."""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixed_mla.kernels.sm90.compat import free_earlier_operands, reinterpret
from mixed_mla.kernels.sm90.dequantize import key_operand
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, at, swizzled
from mixed_mla.kernels.sm90.query import Query
from mixed_mla.kernels.sm90.variant import HopperVariant


@dataclass
class _Step:
    """Some of the latent or rope columns. The steps of a group add into one accumulator."""

    is_rope: bool
    first: int
    count: int
    group: int
    is_packed: bool  # so they pass through registers, to be dequantised
    opens: bool = False  # its group
    closes: bool = False
    releases_p: bool = False


@gluon.constexpr_function
def _steps(V: HopperVariant) -> list[_Step]:
    group = V.latent
    if V.scale_blocks == 4:
        group = 128
    elif V.key_type == tl.float8e4nv:
        # FP8 products are summed with about 14 bits. On an H100, for logits of deviation 16, that costs the output
        # 0.68% over 512 columns, 0.29% over 256 and 0.11% over 128.
        group = 256 if V.is_wide else 128
    size = V.key_step if V.dequantizes_keys else 128
    steps = [_Step(False, first, size, first // group, V.dequantizes_keys) for first in range(0, V.latent, size)]
    size = min(size, V.rope) if V.dequantizes_rope else V.rope
    for first in range(0, V.rope, size or 1):
        steps.insert(0, _Step(True, first, size, -1 if V.scale_blocks == 4 else 0, V.dequantizes_rope))
    for step, before, after in zip(steps, [None, *steps], [*steps[1:], None], strict=False):
        step.opens = before is None or before.group != step.group
        step.closes = after is None or after.group != step.group
        step.releases_p = (
            V.stagger > 0 and not step.is_rope and step.first < V.latent - V.stagger + 1 <= step.first + step.count
        )
    return steps


@gluon.constexpr_function
def _count_steps(V: HopperVariant) -> int:
    return len(_steps(V))


@gluon.constexpr_function
def _step(index: int, V: HopperVariant) -> _Step:
    return _steps(V)[index]


@gluon.constexpr_function
def score_layout(V: HopperVariant, bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.block_m, 256 // bits])


@gluon.jit
def _read_keys(shared: Shared, tile: gl.tensor, STEP: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Packed words on their way to registers, or else columns that the tensor cores read for themselves."""
    stored = at(shared.rope if STEP.is_rope else shared.latent, tile)
    if STEP.is_packed:
        words = stored.slice(STEP.first // V.columns_per_word, STEP.count // V.columns_per_word, 1)
        return words.load(gl.DotOperandLayout(0, score_layout(V), 2))
    elif V.key_type == gl.float8e4nv:
        COLUMNS: gl.constexpr = 2 * stored.shape[1]
        return reinterpret(stored, gl.float8e4nv, [TILE, COLUMNS], swizzled(COLUMNS, 8)).slice(
            STEP.first, STEP.count, 1
        )
    else:
        return stored.slice(STEP.first, STEP.count, 1)


@gluon.jit
def _add_groups(
    total: gl.tuple, pending: gl.tuple, shared: Shared, tile: gl.tensor, LAST: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Waits for the groups up to the LAST, and adds them to `total`, which is empty or holds one tensor."""
    done = hopper.warpgroup_mma_wait(0, deps=pending)
    for i in gl.static_range(len(pending)):
        scores = gl.convert_layout(done[i] if len(pending) > 1 else done, score_layout(V), True)
        if V.scale_blocks == 4 and LAST + 1 + i >= len(pending):
            scale = at(shared.key_scales, tile).slice(LAST + 1 + i - len(pending), 1).permute([1, 0])
            scores = gl.fma(scores, scale.load(score_layout(V)), total[0])
        elif len(total) > 0:
            scores += total[0]
        total = (scores,)
    return total


@gluon.jit
def _multiply(
    shared: Shared,
    tile: gl.tensor,
    keys: gl.tensor,
    query: Query,
    group: gl.tensor,
    STEP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    if STEP.is_packed:
        factors = at(shared.factors, tile) if V.kv_format == "mxfp4" else ()
        keys = key_operand(keys, factors, (STEP.first + STEP.is_rope * V.latent) // V.columns_per_word, V)
    q = (query.rope if STEP.is_rope else query.latent).slice(STEP.first, STEP.count, 1).permute([1, 0])
    return hopper.warpgroup_mma(keys, q, group, use_acc=not STEP.opens, is_async=True)


@gluon.jit
def start_scores(shared: Shared, tile: gl.tensor, query: Query, holds_p: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """For `finish_scores`. If `holds_p`, it hands over the tile before on the way: see `V.stagger`."""
    ROWS: gl.constexpr = V.block_m
    STEPS: gl.constexpr = _count_steps(V)
    zeros = gl.zeros([TILE, ROWS], gl.float32, score_layout(V, V.key_type.primitive_bitwidth))
    total: gl.tuple = ()
    pending: gl.tuple = ()
    ahead = _read_keys(shared, tile, _step(0, V), V)
    for i in gl.static_range(STEPS):
        keys = ahead
        if i + 1 < STEPS:
            ahead = _read_keys(shared, tile, _step(i + 1, V), V)
        if _step(i, V).opens:
            group = hopper.warpgroup_mma_init(zeros)
        group = _multiply(shared, tile, keys, query, group, _step(i, V), V)
        if _step(i, V).releases_p:
            mbarrier.arrive(at(shared.scored, tile - 1), pred=holds_p)
        if _step(i, V).closes:
            pending += (group,)
        # A wide loop has registers for two accumulators.
        if _step(i, V).closes and i + 1 < STEPS and V.is_wide and len(total) + len(pending) == 2:
            total, pending = _add_groups(total, pending, shared, tile, _step(i, V).group, V), ()
        elif _step(i, V).is_packed and i + 1 < STEPS:
            free_earlier_operands(V.key_depth)
    return total, pending


@gluon.jit
def finish_scores(started: gl.tuple, shared: Shared, tile: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Unscaled scores, (tokens, rows)."""
    return _add_groups(started[0], started[1], shared, tile, _step(_count_steps(V) - 1, V).group, V)[0]
