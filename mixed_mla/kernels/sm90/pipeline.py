"""The shared memory through which the Hopper loop's three roles hand on tiles and work items.

Tiles and items are counted from 0 over a program's whole run, and go round rings. Each place in a ring has an mbarrier
for every hand-over:

    tile:     load --loaded--> score;   accumulate --released--> load
    scores:   score --scored--> accumulate --taken--> score;   their ring has one place
    item:     load --announced--> both others
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixed_mla.kernels.common.scheduler import WorkItem
from mixed_mla.kernels.sm90.compat import barrier, opaque, reinterpret

TILE = gl.constexpr(64)  # tokens: the M of a warpgroup's matrix instruction
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_ITEM_WORDS = gl.constexpr(16)


class Shared(NamedTuple):
    # For each tile. What a variant has no use for is an empty tuple.
    latent: Any  # (tokens, 16-bit words), as the cache stores them
    rope: Any
    bias: Any  # (tokens,): added to the logits; -inf where there is no token, and NaN where its page is out of range
    token_scale: Any  # (tokens,); this and the next two are described in `scales`
    key_scales: Any  # (blocks, tokens)
    factors: Any  # (blocks, tokens)
    p: Any  # (rows, tokens)
    loaded: Any
    released: Any
    # For one tile at a time.
    scores: Any  # their second half: see `scores`
    row_scale: Any  # (rows,): from those to logits
    alpha: Any  # (rows,)
    scored: Any
    taken: Any
    # For each work item.
    work: Any
    announced: Any
    staged: Any  # once: the first Q is in shared memory


@gluon.constexpr_function
def swizzled(columns: int, bits: int = 16) -> gl.NVMMASharedLayout:
    """For rows that the tensor cores or `ldmatrix` read."""
    return gl.NVMMASharedLayout(min(columns * bits // 8, 128), bits)


@gluon.jit
def _tiles(TYPE: gl.constexpr, WORDS: gl.constexpr, V: gl.constexpr) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = V.stages
    return gl.allocate_shared_memory(TYPE, [STAGES, TILE, WORDS], swizzled(WORDS))


@gluon.jit
def _vectors(TYPE: gl.constexpr, COUNT: gl.constexpr, SIZE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(TYPE, [COUNT, SIZE], FLAT)


@gluon.jit
def _tables(TYPE: gl.constexpr, COUNT: gl.constexpr, BLOCKS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(TYPE, [COUNT, BLOCKS, TILE], ROW_MAJOR)


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())


@gluon.jit
def allocate_shared(V: gl.constexpr) -> Shared:
    STAGES: gl.constexpr = V.stages
    ITEMS: gl.constexpr = V.items
    ROWS: gl.constexpr = V.block_m
    IS_MXFP4: gl.constexpr = V.kv_format == "mxfp4"
    return Shared(
        latent=_tiles(V.value_type if V.columns_per_word == 1 else gl.int16, V.latent // V.columns_per_word, V),
        rope=_tiles(V.rope_type if V.rope_bytes == 2 * V.rope else gl.int16, V.rope_bytes // 2, V) if V.rope else (),
        bias=_vectors(gl.float32, STAGES, 1 if V.has_one_bias else TILE),
        token_scale=_vectors(gl.float32, STAGES, TILE) if V.scale_blocks else (),
        key_scales=_tables(gl.float32, STAGES, 4) if V.kv_format == "fp8_ds_mla" else (),
        factors=_tables(V.value_type, STAGES, 32 if IS_MXFP4 else 4) if V.scale_blocks else (),
        p=() if V.p_replaces_rope else gl.allocate_shared_memory(V.value_type, [STAGES, ROWS, TILE], swizzled(TILE)),
        loaded=_barriers(STAGES),
        released=_barriers(STAGES),
        scores=gl.allocate_shared_memory(gl.float32, [ROWS, TILE // 2], swizzled(TILE // 2, 32)),
        row_scale=gl.allocate_shared_memory(gl.float32, [ROWS], FLAT),
        alpha=gl.allocate_shared_memory(gl.float32, [ROWS], FLAT),
        scored=_barriers(1),
        taken=_barriers(1),
        work=_vectors(gl.int32, ITEMS, _ITEM_WORDS),
        announced=_barriers(ITEMS),
        staged=_barriers(1),
    )


@gluon.jit
def init_tile_barriers(shared: Shared) -> None:
    """Each takes some 60 cycles, so two roles share the work."""
    mbarrier.init(shared.taken.index(0), count=1)
    for stage in gl.static_range(gl.constexpr(shared.loaded.shape[0])):
        mbarrier.init(shared.loaded.index(stage), count=128 + 1)  # each loading thread's copies, and the tables
        mbarrier.init(shared.released.index(stage), count=1)


@gluon.jit
def init_item_barriers(shared: Shared) -> None:
    mbarrier.init(shared.scored.index(0), count=1)
    mbarrier.init(shared.staged.index(0), count=1)
    for place in gl.static_range(gl.constexpr(shared.announced.shape[0])):
        mbarrier.init(shared.announced.index(place), count=1)


@gluon.jit
def place_in(ring: gl.shared_memory_descriptor, count: gl.tensor) -> gl.tensor:
    """LLVM would spread the remainder's subtraction over every address that uses it."""
    return opaque((count.to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def at(ring: gl.shared_memory_descriptor, count: gl.tensor) -> gl.shared_memory_descriptor:
    """The place of that tile or item."""
    return ring.index(place_in(ring, count))


@gluon.jit
def wait_for(barriers: gl.shared_memory_descriptor, count: gl.tensor, LAPS_BACK: gl.constexpr = 0) -> None:
    """For the hand-over of that tile or item, or of the last one in its place. Before the first, there is no wait."""
    lap = (count.to(gl.uint32) // barriers.shape[0]).to(gl.int32)
    mbarrier.wait(at(barriers, count), (lap + LAPS_BACK) & 1)


@gluon.jit
def hand_over(barriers: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    """One thread arrives for its role, once all have come this far."""
    barrier()
    mbarrier.arrive(at(barriers, count))


@gluon.jit
def p_of(shared: Shared, tile: gl.tensor, V: gl.constexpr) -> gl.shared_memory_descriptor:
    if V.p_replaces_rope:
        return reinterpret(at(shared.rope, tile), V.value_type, [TILE, TILE], swizzled(TILE))
    else:
        return at(shared.p, tile)


@gluon.constexpr_function
def in_each_warp(each: int, warps: int) -> gl.SliceLayout:
    """Every warp holds the whole vector, so reducing it needs no barrier."""
    return gl.SliceLayout(0, gl.BlockedLayout([1, each], [1, 32], [warps, 1], [1, 0]))


@gluon.jit
def load_word(word: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.sum(word.load(in_each_warp(1, gl.num_warps())), 0)


@gluon.jit
def announce(shared: Shared, item: gl.tensor, work: WorkItem, scales: gl.tuple) -> None:
    """`scales` are the two of `indexing.fold_scales`."""
    fields = [scale.to(gl.int32, bitcast=True) for scale in scales]
    gl.static_assert(len(work) + len(fields) <= _ITEM_WORDS)
    index = gl.arange(0, _ITEM_WORDS, in_each_warp(1, gl.num_warps()))
    words = index
    for field in gl.static_range(len(work) + len(fields)):
        words = gl.where(index == field, work[field] if field < len(work) else fields[field - len(work)], words)
    at(shared.work, item).store(words)
    hand_over(shared.announced, item)


@gluon.jit
def read_scales(shared: Shared, item: gl.tensor) -> gl.tuple:
    FIRST: gl.constexpr = len(WorkItem._fields)
    words = at(shared.work, item)
    return [load_word(word).to(gl.float32, bitcast=True) for word in (words.slice(FIRST, 1), words.slice(FIRST + 1, 1))]


@gluon.jit
def read_work(shared: Shared, item: gl.tensor) -> WorkItem:
    """Of an item that has been announced. Only the fields that are then used are loaded."""
    fields: gl.tuple = ()
    for field in gl.static_range(len(WorkItem._fields)):
        fields += (load_word(at(shared.work, item).slice(field, 1)),)
    return WorkItem(*fields)


@gluon.jit
def receive(shared: Shared, item: gl.tensor) -> gl.tensor:
    """Waits for an item, and returns whether the program has that many."""
    wait_for(shared.announced, item)
    return read_work(shared, item).rows > 0
