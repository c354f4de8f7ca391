"""Global memory: loads into registers or LDS, stores, atomics and cache control. Also scratch, where spills go."""

from collections.abc import Callable, Iterator

import numpy as np

from mixed_mla_cli.emulator.assembly import M0, Instruction, Operand
from mixed_mla_cli.emulator.hazards import HazardKind
from mixed_mla_cli.emulator.isa.lds import write_lds
from mixed_mla_cli.emulator.isa.operands import read_bits, read_scalar, register_bytes, write_loaded
from mixed_mla_cli.emulator.isa.operation import LdsUse, Operation, Queue, Run, any_of, decodes
from mixed_mla_cli.emulator.memory import POISON, Part
from mixed_mla_cli.emulator.numerics import Array, from_bf16, to_bf16
from mixed_mla_cli.emulator.waves import LANE, LANES, MAX_LDS_BYTES, Cohort

_SIZES = {"byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2, "dword": 4}
_SIZES |= {f"dwordx{count}": 4 * count for count in (2, 3, 4, 8, 16)}
_SIZE = any_of(_SIZES)

# Gives int64 addresses (waves, 64), and for a buffer the bytes from there to its end.
Addressing = Callable[[Cohort], tuple[Array, Array | None]]


def _global_addressing(instruction: Instruction, lanes: Operand, base: Operand) -> Addressing:
    offset = instruction.number("offset")
    if base.text == "off":
        read_address = read_bits(lanes, "u64")
        return lambda waves: (read_address(waves).view(np.int64) + offset, None)
    read_base = read_scalar(base, "i64")
    return lambda waves: (waves.vgpr(lanes.first) + (read_base(waves) + offset)[:, None], None)


def _buffer_addressing(instruction: Instruction, lanes: Operand, resource: Operand, base_offset: Operand) -> Addressing:
    """A raw buffer: 48 bits of address, and a size in bytes past which loads give 0 and stores are dropped."""
    offset, read_base_offset = instruction.number("offset"), read_scalar(base_offset)
    has_lane_offsets = instruction.flag("offen")

    def addressing(waves: Cohort) -> tuple[Array, Array]:
        offsets = waves.vgpr(lanes.first) if has_lane_offsets else np.zeros((waves.count, LANES), np.uint32)
        offsets = (offsets + offset).astype(np.int64)
        base = (waves.sgpr_pair(resource.first) & 2**48 - 1).view(np.int64) + read_base_offset(waves)
        return offsets + base[:, None], waves.sgpr(resource.first + 2)[:, None] - offsets

    return addressing


def _addressing(instruction: Instruction, space: str, data_after_address: bool) -> Addressing:
    instruction.flag("nt")  # hints to the caches, which are not modelled
    instruction.flag("sc0")
    operands = instruction.operands
    if space == "buffer":
        return _buffer_addressing(instruction, *operands[-3:])
    return _global_addressing(instruction, operands[-3 if data_after_address else -2], operands[-1])


def _parts(waves: Cohort, instruction: Instruction, addresses: Array, live: Array | None, size: int) -> Iterator[Part]:
    lanes = np.arange(addresses.size) if live is None else np.flatnonzero(live)
    return waves.memory.locate(
        addresses.ravel() if live is None else addresses[live],
        lanes,
        size,
        lambda place: waves.report(HazardKind.OUT_OF_BOUNDS, instruction, f"touches {place}"),
    )


def _pieces(waves: Cohort, room: Array | None, size: int) -> list[tuple[int, int, Array | None]]:
    """(first byte, size, live lanes) for the pieces of an access: a buffer's range is checked a dword at a time."""
    if room is None or room.min() >= size:
        return [(0, size, waves.active)]
    step = 4 if size > 4 and ((room > 0) & (room < size)).any() else size
    return [(start, step, waves.active_lanes() & (room >= start + step)) for start in range(0, size, step)]


def _gather(
    waves: Cohort, instruction: Instruction, addresses: Array, live: Array | None, size: int, coherent: bool
) -> Array:
    """uint8 (waves, lanes, size): zeros where a lane is not live, and poison where it is out of bounds."""
    data = None
    for buffer, lanes, offsets in _parts(waves, instruction, addresses, live, size):
        if buffer.is_written:
            rows = lanes // addresses.shape[1]
            waves.ordering.load(instruction, waves.ids, rows, buffer, offsets, size, coherent)
        if len(lanes) == addresses.size:
            return buffer.read(offsets, size).reshape(*addresses.shape, size)
        data = _unread(addresses, live, size) if data is None else data
        data.reshape(-1, size)[lanes] = buffer.read(offsets, size)
    return _unread(addresses, live, size) if data is None else data


def _unread(addresses: Array, live: Array | None, size: int) -> Array:
    data = np.zeros((*addresses.shape, size), np.uint8)
    data[... if live is None else live] = POISON
    return data


def _counted(run: Run) -> Run:
    def counted(waves: Cohort) -> None:
        waves.ordering.issue(waves.ids)
        run(waves)

    return counted


@decodes(rf"(global|buffer)_load(_lds)?_{_SIZE}(_d16|_d16_hi)?")
def _load(instruction: Instruction, space: str, to_lds: str | None, name: str, half: str | None) -> Operation:
    size, coherent = _SIZES[name], instruction.flag("sc1")
    addressing = _addressing(instruction, space, data_after_address=False)

    def load(waves: Cohort) -> Array:
        addresses, room = addressing(waves)
        pieces = [
            _gather(waves, instruction, addresses + start if start else addresses, live, step, coherent)
            for start, step, live in _pieces(waves, room, size)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, -1)

    if to_lds or instruction.flag("lds"):
        return _load_to_lds(instruction, load, size)
    target, is_signed = instruction.operands[0].first, name in ("sbyte", "sshort")
    run = _counted(lambda waves: write_loaded(waves, target, load(waves), is_signed, half))
    return Operation(run, Queue.VMEM, returns=True, polls=coherent)


def _load_to_lds(instruction: Instruction, load: Callable[[Cohort], Array], size: int) -> Operation:
    """The lanes' data lie end to end from M0, in places of 4 or 16 bytes."""
    if size < 4:
        raise NotImplementedError("its size")
    lane_offsets = (instruction.number("offset") + LANE * (4 if size == 4 else 16)).astype(np.uint32)

    def run(waves: Cohort) -> None:
        base, live = waves.sgpr(M0)[:, None] & 0x3FFFF, waves.active
        if base.max() >= MAX_LDS_BYTES:  # Triton's way to switch a wave's load off
            live = waves.active_lanes() & (base < MAX_LDS_BYTES)
        write_lds(waves, instruction, base + lane_offsets, live, [(0, load(waves))])

    return Operation(_counted(run), Queue.VMEM, lds=LdsUse(True, np.arange(size)))


@decodes(rf"(global|buffer)_store_{_SIZE}(_d16_hi)?")
def _store(instruction: Instruction, space: str, name: str, is_high: str | None) -> Operation:
    size, coherent = _SIZES[name], instruction.flag("sc1")
    addressing = _addressing(instruction, space, data_after_address=True)
    source = instruction.operands[0 if space == "buffer" else 1]

    def run(waves: Cohort) -> None:
        addresses, room = addressing(waves)
        data = register_bytes(waves, source, size, skip=2 if is_high else 0).reshape(-1, size)
        for start, step, live in _pieces(waves, room, size):
            for buffer, lanes, offsets in _parts(waves, instruction, addresses + start, live, step):
                buffer.write(offsets, data[lanes, start : start + step])
                waves.memory.changes += 1
                waves.ordering.store(waves.ids, lanes // LANES, buffer, offsets, step, coherent)

    return Operation(_counted(run), Queue.VMEM)


def _add_bf16(old: Array, new: Array) -> Array:
    return to_bf16(from_bf16(old) + from_bf16(new)).astype(np.uint16)


# The type, which _x2 doubles, and the new value from the old and the operand. Both have a last axis of elements.
_ATOMICS: dict[str, tuple[str, Callable[[Array, Array], Array]]] = {
    "swap": ("u4", lambda old, new: new),
    "cmpswap": ("u4", lambda old, new: np.where(old == new[:, 1:], new[:, :1], old)),
    "add": ("u4", np.add),
    "sub": ("u4", np.subtract),
    "and": ("u4", np.bitwise_and),
    "or": ("u4", np.bitwise_or),
    "xor": ("u4", np.bitwise_xor),
    "umin": ("u4", np.minimum),
    "umax": ("u4", np.maximum),
    "smin": ("i4", np.minimum),
    "smax": ("i4", np.maximum),
    "add_f32": ("f4", np.add),
    "add_f64": ("f8", np.add),
    "pk_add_f16": ("f2", np.add),
    "pk_add_bf16": ("u2", _add_bf16),
}


@decodes(rf"(global|buffer)_atomic_{any_of(_ATOMICS)}(_x2)?")
def _atomic(instruction: Instruction, space: str, name: str, is_wide: str | None) -> Operation:
    """The lanes take effect in order, and so do the waves of a cohort."""
    kind, function = _ATOMICS[name]
    dtype = np.dtype(f"{kind[0]}8" if is_wide else kind)
    size, returns, synchronises = max(dtype.itemsize, 4), instruction.flag("sc0"), "add_" not in name
    instruction.flag("sc1")  # the system's scope, where the device's would do
    addressing = _addressing(instruction, space, data_after_address=True)
    source = instruction.operands[0 if space == "buffer" else -2]

    def combine(old: Array, new: Array) -> Array:
        return function(old.view(dtype), new.view(dtype)).view(np.uint8)

    def run(waves: Cohort) -> None:
        addresses, room = addressing(waves)
        live = waves.active_lanes() if room is None else waves.active_lanes() & (room >= size)
        data = register_bytes(waves, source, 4 * source.width).reshape(addresses.size, -1)
        found = _unread(addresses, live, size)
        for buffer, lanes, offsets in _parts(waves, instruction, addresses, live, size):
            found.reshape(-1, size)[lanes] = before = buffer.update(offsets, data[lanes], size, combine)
            waves.memory.changes += not np.array_equal(before, buffer.read(offsets, size))
            if synchronises:
                waves.ordering.exchange(instruction, waves.ids, lanes // LANES, buffer, offsets, size)
            else:
                waves.ordering.store(waves.ids, lanes // LANES, buffer, offsets, size, coherent=True)
        if returns:
            write_loaded(waves, instruction.operands[0].first, found)

    return Operation(_counted(run), Queue.VMEM, returns=returns, polls=returns and synchronises)


@decodes(r"buffer_(wbl2|inv)")
def _cache_control(instruction: Instruction, name: str) -> Operation:
    instruction.flag("sc0")
    reaches_other_dies = instruction.flag("sc1")

    def run(waves: Cohort) -> None:
        if reaches_other_dies:
            (waves.ordering.write_back if name == "wbl2" else waves.ordering.invalidate)(waves.ids)

    return Operation(_counted(run), Queue.VMEM)


@decodes(rf"s_load_{_SIZE}")
def _scalar_load(instruction: Instruction, name: str) -> Operation:
    target, base, offset = instruction.operands
    read_base, read_offset = read_scalar(base, "i64"), read_scalar(offset, "u32" if offset.kind == "scalar" else "i32")
    extra = instruction.number("offset")

    def run(waves: Cohort) -> None:
        addresses = (read_base(waves) + read_offset(waves) + extra & ~3)[:, None]
        words = _gather(waves, instruction, addresses, None, _SIZES[name], coherent=False).view(np.uint32)
        waves.batch.sgprs[waves.select, target.first : target.first + target.width] = words[:, 0]

    return Operation(run, Queue.SMEM, returns=True)


@decodes(rf"scratch_(load|store)_{_SIZE}(_d16|_d16_hi)?")
def _scratch(instruction: Instruction, action: str, name: str, half: str | None) -> Operation:
    first, second, base = instruction.operands
    data, lanes = (first, second) if action == "load" else (second, first)
    terms = [read_bits(operand) for operand in (lanes, base) if operand.text != "off"]
    size, offset = _SIZES[name], instruction.number("offset")

    def run(waves: Cohort) -> None:
        scratch, room = waves.batch.scratch, waves.batch.resources.scratch_bytes
        within = sum((read(waves).view(np.int32) for read in terms), np.full((waves.count, LANES), offset))
        live = waves.active_lanes() & (within >= 0) & (within <= room - size)
        if (live != waves.active_lanes()).any():
            waves.report(HazardKind.OUT_OF_BOUNDS, instruction, f"goes outside the lane's {room:,} bytes of scratch")
        offsets = (within + room * (LANES * waves.members[:, None] + LANE))[live]
        if action == "store":
            scratch.write(offsets, register_bytes(waves, data, size, skip=2 if half else 0)[live])
        else:
            loaded = np.zeros((waves.count, LANES, size), np.uint8)
            loaded[live] = scratch.read(offsets, size)
            write_loaded(waves, data.first, loaded, name in ("sbyte", "sshort"), half)

    return Operation(_counted(run), Queue.VMEM, returns=action == "load")
