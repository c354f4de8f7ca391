"""What the Hopper loop needs and public Gluon does not give in every release from 3.6 on, each with its reason."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Renamed in 3.7.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

_HAS_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))

# Writes a 256-byte block's number at its start, for every block of shared memory from the thread's own on.
_NUMBER_BLOCKS = gl.constexpr(
    "{ .reg .pred p; .reg .b32 a, n, end; mov.u32 a, global_smem; mov.u32 end, %dynamic_smem_size;"
    " add.u32 end, end, a; mad.lo.u32 a, $1, 256, a;"
    + " setp.lt.u32 p, a, end; shr.u32 n, a, 8; @p st.shared.b16 [a], n; add.u32 a, a, 32768;" * 8
    + " }"
)


@gluon.jit
def reinterpret(
    buffer: gl.shared_memory_descriptor, TYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Private before 3.9."""
    if _HAS_REINTERPRET:
        return buffer.reinterpret(TYPE, SHAPE, LAYOUT)
    else:
        return buffer._reinterpret(TYPE, SHAPE, LAYOUT)


@gluon.jit
def find_addresses(rings: gl.tuple) -> gl.tuple:
    """Where these swizzled buffers of 16-bit words start, for `copy_tokens`. Only 3.9 can hand an address to assembly.

    Every block of shared memory is labelled with its address, and each buffer reads its own label. That holds wherever
    the compiler puts them, but it must come before anything is stored. It takes four warps.
    """
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.inline_asm_elementwise(_NUMBER_BLOCKS, "=r,r", [thread], gl.int32, is_pure=False, pack=1)
    barrier()
    addresses: gl.tuple = ()
    for i in gl.static_range(len(rings)):
        tile = rings[i].index(0)
        words = reinterpret(tile, gl.int16, [tile.shape[0] * tile.shape[1]], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        addresses += (gl.sum(words.slice(0, 1).load(thread.type.layout).to(gl.int32), 0) << 8,)
    barrier()
    return addresses


@gluon.constexpr_function
def _copy_assembly(size: int, whole_lines: bool) -> str:
    """For a thread's four tokens, 16 rows apart: 16 bytes of each slab. The first token's target gives the others'.

    In a row of under 128 bytes, a thread whose target is negative has nothing to copy.
    """
    copy = "@p cp.async.cg.shared.global.L2::cache_hint" + (".L2::128B" if whole_lines else "")
    copies = "".join(
        f" {copy} [$4+{start * 64 + token * 16 * min(size, 128)}], [${8 + token}+{start}], 16, ${12 + token}, $16;"
        for token in range(4)
        for start in range(0, size, 128)
    )
    return f"{{ .reg .pred p; setp.ge.s32 p, {'$4' if size < 128 else 0}, 0;{copies} }}"


@gluon.jit
def copy_tokens(
    tile: gl.tensor,
    start: gl.tensor,
    readable: gl.tensor,
    policy: gl.tensor,
    BYTES: gl.constexpr,
    WHOLE_LINES: gl.constexpr,
) -> None:
    """Starts copying BYTES from each of 64 tokens, eight threads a token, to the swizzled tile at that address.

    Tokens that are not readable arrive as zeros. Before 3.9, Gluon's own copies drop the L2 policy, which costs 6% on
    the leaderboard's shapes on an H100. A tile is made of slabs: 64 rows of up to 128 bytes.
    """
    WIDTH: gl.constexpr = min(BYTES, 128)
    row = gl.arange(0, 64, start.type.layout)[:, None]
    byte = gl.arange(0, 8, gl.SliceLayout(0, row.type.layout))[None, :] * 16
    place = row * WIDTH + byte
    # The XOR must come last: given a sum with a uniform term, ptxas 12.8 encodes a hinted copy as an illegal
    # instruction.
    target = (tile + place) ^ ((place >> 3) & (WIDTH - 16))
    if WIDTH < 128:
        target = gl.where(byte < WIDTH, target, -1)
    operands = [target, start[:, None] + byte, gl.where(readable, 16, 0)[:, None], policy]
    ASSEMBLY: gl.constexpr = _copy_assembly(BYTES, WHOLE_LINES)
    CONSTRAINTS: gl.constexpr = "=r,=r,=r,=r,r,r,r,r,l,l,l,l,r,r,r,r,l,l,l,l"
    gl.inline_asm_elementwise(ASSEMBLY, CONSTRAINTS, operands, gl.int32, is_pure=False, pack=4)


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same int32, which LLVM cannot see through."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [gl.to_tensor(value)], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _run(ASSEMBLY: gl.constexpr) -> None:
    gl.inline_asm_elementwise(ASSEMBLY, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def free_earlier_operands() -> None:
    """Waits for all products but the latest, so that ptxas may reuse their operands' registers.

    Gluon's own wait wants an accumulator to return, and the one at hand is still in use.
    """
    _run("wgmma.wait_group.sync.aligned 1;")


@gluon.jit
def meet_other_roles() -> None:
    """A barrier for all 16 warps. Gluon's is for one role, and it numbers those from 0."""
    _run("bar.sync 14, 512;")


@gluon.jit
def leave() -> None:
    """Ends a role's threads. Returning would first gather all roles, which takes 0.3 us."""
    _run("exit;")
