"""How the accumulating warps store rows and combine partials: the members of `common.tiling.Tiling`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.tiling import Box
from mixed_mla.kernels.sm90.compat import barrier


@gluon.constexpr_function
def _store_layout(layout: gl.DistributedLinearLayout, bits: int) -> gl.DistributedLinearLayout:
    """Each thread stores at least 32 bits at a time. For that, one without neighbouring columns trades with a lane."""
    registers, lanes = layout.reg_bases, layout.lane_bases
    if bits == 16 and [0, 1] in lanes:
        registers = [[0, 1] if basis == [0, 8] else basis for basis in registers]
        lanes = [[0, 8] if basis == [0, 1] else basis for basis in lanes]
    return gl.DistributedLinearLayout(sorted(registers), lanes, layout.warp_bases, [], layout.shape)


@gluon.jit
def store_block(pointer: gl.tensor, values: gl.tensor, rows: gl.tensor, RUN: gl.constexpr) -> None:
    if RUN > 0:
        values = (
            values.reshape([values.shape[0], 4 // RUN, 8, 2, 8, RUN]).permute(0, 2, 4, 1, 3, 5).reshape(values.shape)
        )
    TYPE: gl.constexpr = pointer.dtype.element_ty
    LAYOUT: gl.constexpr = _store_layout(gl.to_linear_layout(values.type.layout, values.shape), TYPE.primitive_bitwidth)
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(pointer + row * values.shape[1] + column, gl.convert_layout(values.to(TYPE), LAYOUT), mask=row < rows)


@gluon.constexpr_function
def _count_groups(vectors: int, warps: int) -> int:
    return max(8 * warps // vectors, 1)


@gluon.constexpr_function
def _load_layout(vectors: int, columns: int, warps: int) -> gl.BlockedLayout:
    """Threads take different vectors if there are enough. If not, up to four lanes share one, which keeps loads 128
    bytes wide, and after that each warp takes a group of the partials."""
    lanes, groups = min(max(32 * warps // vectors, 1), 4), _count_groups(vectors, warps)
    spread = [groups, 1, warps // groups, 1]
    return gl.BlockedLayout([1, 1, 1, columns], [1, lanes, 32 // lanes, 1], spread, [3, 2, 1, 0])


@gluon.constexpr_function
def _gathered_layout(vectors: int, columns: int, warps: int) -> gl.BlockedLayout:
    """A thread takes one column of every group."""
    if _count_groups(vectors, warps) == 1:
        return _load_layout(vectors, columns, warps)
    return gl.BlockedLayout([1, 1, 1, 1], [1, 1, 32 // columns, columns], [1, 1, warps, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _axis(layout: gl.BlockedLayout, *dropped: int) -> gl.SliceLayout:
    for axis in dropped:
        layout = gl.SliceLayout(axis, layout)
    return layout


@gluon.jit
def _vectors_and_columns(VECTORS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    vector = gl.arange(0, VECTORS, _axis(LAYOUT, 3, 0, 0))[None, :][None, :, :]
    return vector, gl.arange(0, COLUMNS, _axis(LAYOUT, 0, 0, 0))[None, :][None, :, :][None, :, :, :]


@gluon.jit
def combine_box(PARTIALS: gl.constexpr, VECTORS: gl.constexpr, V: gl.constexpr) -> Box:
    COLUMNS: gl.constexpr = V.partial_vector
    GROUPS: gl.constexpr = _count_groups(VECTORS, gl.num_warps())
    LOAD: gl.constexpr = _load_layout(VECTORS, COLUMNS, gl.num_warps())
    group = gl.arange(0, GROUPS, _axis(LOAD, 3, 2, 1))[:, None] * (PARTIALS // GROUPS)
    partial = (group + gl.arange(0, PARTIALS // GROUPS, _axis(LOAD, 3, 2, 0))[None, :])[:, :, None]
    vector, column = _vectors_and_columns(VECTORS, COLUMNS, LOAD)
    out_vector, out_column = _vectors_and_columns(VECTORS, COLUMNS, _gathered_layout(VECTORS, COLUMNS, gl.num_warps()))
    return Box(partial, vector, column, out_vector, out_column)


@gluon.jit
def gather_groups(acc: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor) -> gl.tuple:
    """In one trip through shared memory, where reducing across warps would take three."""
    if acc.shape[0] > 1:
        OUT: gl.constexpr = _gathered_layout(acc.shape[2], acc.shape[3], gl.num_warps())
        BY_VECTOR: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
        shared_acc = gl.allocate_shared_memory(
            gl.float32, acc.shape, gl.SwizzledSharedLayout(1, 1, 1, [3, 2, 1, 0]), acc
        )
        shared_max = gl.allocate_shared_memory(gl.float32, row_max.shape, BY_VECTOR, row_max)
        shared_sum = gl.allocate_shared_memory(gl.float32, row_sum.shape, BY_VECTOR, row_sum)
        barrier()
        return shared_acc.load(OUT), shared_max.load(_axis(OUT, 3)), shared_sum.load(_axis(OUT, 3))
    else:
        return acc, row_max, row_sum
