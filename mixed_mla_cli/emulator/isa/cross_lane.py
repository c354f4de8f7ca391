"""Moving values between the lanes of a wave."""

import re
from collections.abc import Callable

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction
from mixed_mla_cli.emulator.isa.operands import Reader, Writer, read_scalar
from mixed_mla_cli.emulator.isa.operation import Operation, Queue, Run, decodes
from mixed_mla_cli.emulator.numerics import Array
from mixed_mla_cli.emulator.waves import LANE, LANES, Cohort

_ROW, _COLUMN = LANE & 48, LANE & 15  # DPP's rows are of 16 lanes

# The lane that each lane reads; one outside 0..63 has no source.
_DPP_PATTERNS: dict[str, Callable[[int], Array]] = {
    "row_shl": lambda n: np.where(_COLUMN + n < 16, LANE + n, -1),
    "row_shr": lambda n: np.where(_COLUMN >= n, LANE - n, -1),
    "row_ror": lambda n: _ROW + (_COLUMN - n) % 16,
    "wave_shl": lambda n: LANE + n,
    "wave_shr": lambda n: LANE - n,
    "wave_rol": lambda n: (LANE + n) % LANES,
    "wave_ror": lambda n: (LANE - n) % LANES,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda n: _ROW - 1 if n == 15 else np.where(LANE >= 32, 31, -1),
    "row_newbcast": lambda n: _ROW + n,
}


def _within_quads(lanes: list[int]) -> Array:
    return LANE & 60 | np.array(lanes)[LANE & 3]


def with_dpp(instruction: Instruction, function: Callable[..., Array], sources: list[Reader], write: Writer) -> Run:
    """The first source comes from another lane. If that is absent or inactive, bound_ctrl makes it 0."""
    target = instruction.operands[0]
    if target.width != 1:
        raise NotImplementedError("its 64-bit DPP")
    pattern = _within_quads(instruction.digits("quad_perm"))
    for name, lanes_for in _DPP_PATTERNS.items():
        if name in instruction.modifiers:
            pattern = lanes_for(int(instruction.modifier(name) or "0", 0))
    exists, source_lanes = (pattern >= 0) & (pattern < LANES), pattern % LANES
    rows, banks = instruction.number("row_mask"), instruction.number("bank_mask")
    is_enabled = (rows >> (LANE >> 4) & banks >> (_COLUMN >> 2) & 1) == 1
    reads_zero = instruction.flag("bound_ctrl")

    def run(waves: Cohort) -> None:
        first, *others = (read(waves) for read in sources)
        is_valid = exists if waves.active is None else exists & waves.active[:, source_lanes]
        result = function(np.where(is_valid, first[:, source_lanes], 0), *others)
        old = waves.vgpr(target.first).copy()
        write(waves, result)
        waves.set_vgpr(target.first, np.where(is_enabled & (is_valid | reads_zero), waves.vgpr(target.first), old))

    return run


@decodes(r"v_read(first)?lane_b32")
def _read_lane(instruction: Instruction, is_first: str | None) -> Run:
    target, source, *lane = instruction.operands
    read_lane: Reader = (lambda waves: waves.active_lanes().argmax(1)) if is_first else read_scalar(lane[0])
    return lambda waves: waves.set_sgpr(
        target.first, waves.vgpr(source.first)[np.arange(waves.count), read_lane(waves) & 63]
    )


@decodes(r"v_writelane_b32")
def _write_lane(instruction: Instruction) -> Run:
    target, value, lane = instruction.operands
    read_value, read_lane = read_scalar(value), read_scalar(lane)

    def run(waves: Cohort) -> None:
        waves.batch.vgprs[target.first, waves.members, read_lane(waves) & 63] = read_value(waves)

    return run


@decodes(r"v_swap_b32")
def _swap(instruction: Instruction) -> Run:
    first, second = (operand.first for operand in instruction.operands)

    def run(waves: Cohort) -> None:
        kept = waves.vgpr(first).copy()
        waves.set_vgpr(first, waves.vgpr(second))
        waves.set_vgpr(second, kept)

    return run


@decodes(r"v_permlane(16|32)_swap_b32")
def _swap_rows(instruction: Instruction, lanes: str) -> Run:
    """The odd rows of the first operand change places with the even rows of the second."""
    first, second = (operand.first for operand in instruction.operands)
    is_odd, partner = LANE & int(lanes) != 0, LANE ^ int(lanes)

    def run(waves: Cohort) -> None:
        a, b = waves.vgpr(first), waves.vgpr(second)
        a, b = np.where(is_odd, b[:, partner], a), np.where(is_odd, b, a[:, partner])
        waves.set_vgpr(first, a)
        waves.set_vgpr(second, b)

    return run


def _swizzle_pattern(text: str) -> Array:
    match re.findall(r"\w+", text)[1:]:
        case ["QUAD_PERM", *lanes]:
            return _within_quads([int(lane) for lane in lanes])
        case ["SWAP", size]:
            return LANE ^ int(size)
        case ["REVERSE", size]:
            return LANE ^ int(size) - 1
        case ["BROADCAST", size, lane]:
            return LANE & -int(size) | int(lane)
        case ["BITMASK_PERM", bits]:  # each bit of the lane is made 0 or 1, preserved or inverted
            kept, flipped = (sum((bit in which) << 4 - n for n, bit in enumerate(bits)) for which in ("pi", "1i"))
            return LANE & (32 | kept) ^ flipped
    raise NotImplementedError(f"its pattern {text}")


@decodes(r"ds_(swizzle|bpermute|permute)_b32")
def _through_crossbar(instruction: Instruction, name: str) -> Operation:
    """These use the LDS's wiring and queue, but none of its memory. An inactive lane gives 0."""
    target, *address, source = (operand.first for operand in instruction.operands)
    pattern = _swizzle_pattern(instruction.modifier("offset") or "")[None] if name == "swizzle" else None
    offset = instruction.number("offset") if address else 0

    def run(waves: Cohort) -> None:
        lanes = (waves.vgpr(address[0]) + offset >> 2 & 63) if pattern is None else pattern
        active, values = waves.active_lanes(), waves.vgpr(source)
        if name == "permute":  # each lane sends, where the others fetch
            result = np.zeros_like(values)
            result[active.nonzero()[0], lanes[active]] = values[active]
        else:
            result = (values * active).take(lanes + LANES * np.arange(waves.count)[:, None])
        waves.set_vgpr(target, result)

    return Operation(run, Queue.LDS, returns=True)
