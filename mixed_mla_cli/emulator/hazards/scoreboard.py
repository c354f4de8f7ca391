"""Missing waits within a wave, and LDS races between the waves of a workgroup.

Both follow from the instructions that each wave ran and the LDS addresses that it used, whatever the values and however
the waves were interleaved. Those repeat from tile to tile and from workgroup to workgroup, so a wave's state is an
interned value and each transition is worked out once.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction
from mixed_mla_cli.emulator.hazards import Hazard, HazardKind
from mixed_mla_cli.emulator.isa.operation import Operation, Queue
from mixed_mla_cli.emulator.kernel import Block
from mixed_mla_cli.emulator.waves import LANES

_MAX_IN_FLIGHT = {Queue.VMEM: 63, Queue.LDS: 15}  # what vmcnt and lgkmcnt can count; a further instruction stalls
_CACHE_SIZE = 8192


@dataclass(frozen=True, eq=False)
class _LdsAccess:
    instruction: Instruction
    is_write: bool
    footprint: int  # a bit for each byte


class _InFlight(NamedTuple):
    instruction: Instruction
    queue: Queue
    registers: int  # that it will write
    access: _LdsAccess | None


@dataclass(frozen=True, eq=False)
class WaveState:
    in_flight: tuple[_InFlight, ...]  # oldest first
    accesses: frozenset[_LdsAccess]  # those not known to have finished before the last barrier


_interned = functools.lru_cache(_CACHE_SIZE)(WaveState)
IDLE = _interned((), frozenset())


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


@functools.lru_cache(_CACHE_SIZE)
def _lds_access(instruction: Instruction, operation: Operation, addresses: bytes) -> _LdsAccess:
    assert operation.lds is not None
    starts = np.frombuffer(addresses, np.int32)
    touched = (starts[starts >= 0, None] + operation.lds.offsets).ravel()
    flags = np.zeros(touched.max(initial=0) + 1, bool)
    flags[touched] = True
    footprint = int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
    return _LdsAccess(instruction, operation.lds.is_write, footprint)


def _retire(in_flight: list[_InFlight], queue: Queue, limit: int) -> list[_InFlight]:
    """What may be left of `queue` when its counter is at most `limit`. Only scalar loads return out of order."""
    positions = [position for position, entry in enumerate(in_flight) if entry.queue is queue]
    if len(positions) <= limit or (queue is Queue.SMEM and limit):
        return in_flight
    finished = set(positions[: len(positions) - limit])
    return [entry for position, entry in enumerate(in_flight) if position not in finished]


def _early_uses(
    instruction: Instruction, operation: Operation, access: _LdsAccess | None, in_flight: list[_InFlight]
) -> Iterable[Hazard]:
    masks = [operand.registers for operand in instruction.operands]
    everything, sources = _union(masks), _union(masks[operation.returns :])
    for entry in in_flight:
        # Results of one queue arrive in order, so a load may have the destination of an earlier one.
        in_order = entry.queue is operation.queue and entry.queue is not Queue.SMEM
        if entry.registers & (sources if in_order else everything):
            yield Hazard(HazardKind.MISSING_WAIT, instruction, f"uses a register that {entry.instruction} is loading")
        elif access and entry.access and entry.queue is Queue.VMEM and not in_order:
            if access.footprint & entry.access.footprint:
                yield Hazard(HazardKind.MISSING_WAIT, instruction, f"uses LDS that {entry.instruction} is loading")


@functools.lru_cache(_CACHE_SIZE)
def after_block(state: WaveState, block: Block, addresses: bytes) -> tuple[WaveState, tuple[Hazard, ...]]:
    """`addresses` is an int32 for each lane of each LDS access in the block, or -1 where a lane made none."""
    in_flight, accesses = list(state.in_flight), set(state.accesses)
    hazards: list[Hazard] = []
    chunks = (addresses[start : start + 4 * LANES] for start in range(0, len(addresses), 4 * LANES))
    for instruction, operation in zip(block.instructions, block.operations, strict=True):
        for queue, limit in operation.waits:
            in_flight = _retire(in_flight, queue, limit)
        access = _lds_access(instruction, operation, next(chunks)) if operation.lds else None
        hazards += _early_uses(instruction, operation, access, in_flight)
        if access:
            accesses.add(access)
        if operation.queue:
            registers = instruction.operands[0].registers if operation.returns else 0
            in_flight.append(_InFlight(instruction, operation.queue, registers, access))
            if operation.queue in _MAX_IN_FLIGHT:
                in_flight = _retire(in_flight, operation.queue, _MAX_IN_FLIGHT[operation.queue])
    return _interned(tuple(in_flight), frozenset(accesses)), tuple(hazards)


def _races(writer: WaveState, other: WaveState) -> Iterable[Hazard]:
    writes = sorted((access for access in writer.accesses if access.is_write), key=lambda a: a.instruction.line)
    written = _union(write.footprint for write in writes)
    for access in sorted(other.accesses, key=lambda a: a.instruction.line):
        if not access.footprint & written:
            continue
        for write in writes:
            # Waves that hold copies of a value store it with one instruction, and either may win.
            if write.footprint & access.footprint and write.instruction is not access.instruction:
                detail = f"and another wave's {write.instruction} use the same LDS, with no wait and barrier between"
                yield Hazard(HazardKind.MISSING_BARRIER, access.instruction, detail)
                break


@functools.lru_cache(_CACHE_SIZE)
def after_barrier(states: tuple[WaveState, ...]) -> tuple[tuple[WaveState, ...], tuple[Hazard, ...]]:
    """For the waves of one workgroup, at a barrier or at its end. A barrier does not wait for what is in flight."""
    hazards = [hazard for pair in itertools.permutations(states, 2) for hazard in _races(*pair)]
    released = [
        _interned(state.in_flight, frozenset(entry.access for entry in state.in_flight if entry.access))
        for state in states
    ]
    return tuple(released), tuple(hazards)
