"""Runs a launch.

Workgroups start in batches. Within a batch, the waves at the earliest block run it together, so waves that part at a
branch meet again. A workgroup that polls memory in a loop steps aside until all others have had a turn.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mixed_mla_cli.emulator.abi import Dispatch, Grid
from mixed_mla_cli.emulator.errors import EmulationError
from mixed_mla_cli.emulator.hazards import Hazard, HazardKind, HazardLog, scoreboard
from mixed_mla_cli.emulator.hazards.ordering import MAX_WAVES, Ordering
from mixed_mla_cli.emulator.kernel import Block, Kernel
from mixed_mla_cli.emulator.launch import Launch
from mixed_mla_cli.emulator.memory import Buffer, GlobalMemory
from mixed_mla_cli.emulator.numerics import Array
from mixed_mla_cli.emulator.waves import MAX_LDS_BYTES, Batch, Cohort, Resources, Shared, Status

COMPUTE_UNITS = 256
_BATCH_WAVES = 128  # enough to hide numpy's overhead, and few enough for the host's caches


class Schedule(NamedTuple):
    """The freedoms that hardware has, and the limits past which a kernel is taken to hang."""

    resident: int | None = None  # workgroups that run at once; by default as many as an idle chip holds
    reverse: bool = False  # start the last workgroup first
    max_polls: int = 10_000  # of every running workgroup, while memory stays the same
    max_instructions: int = 10_000_000  # of one wave


class _Hang(Exception):
    pass


class _BatchRunner:
    def __init__(self, kernel: Kernel, batch: Batch, visits: Array, schedule: Schedule) -> None:
        self._kernel, self._batch, self._visits, self._schedule = kernel, batch, visits, schedule
        self._waves, count = batch.resources.waves, len(batch.ids)
        self._states = [scoreboard.IDLE] * count
        self._executed = np.zeros(count, np.int64)
        self._has_polled = np.zeros(count, bool)
        self._is_aside = np.zeros(count, bool)
        self.last_poll = kernel.code[0]

    @property
    def live_workgroups(self) -> int:
        return int((self._by_workgroup(self._batch.status) != Status.ENDED).any(1).sum())

    def take_turn(self) -> None:
        """Until every workgroup has ended or stepped aside."""
        batch = self._batch
        self._is_aside[:] = False
        while len(ready := np.flatnonzero((batch.status == Status.RUNNING) & ~self._is_aside)):
            places = batch.pc[ready]
            start = int(places[self._executed[ready].argmin()] if self._kernel.hand_scheduled else places.min())
            self._run_block(Cohort(batch, ready[places == start]), start)

    def _by_workgroup(self, values: Array) -> Array:
        return values.reshape(-1, self._waves)

    def _run_block(self, waves: Cohort, start: int) -> None:
        batch, block, select = self._batch, self._kernel.block_at(start), waves.select
        batch.pc[select] = block.end
        for operation in block.operations:
            operation.run(waves)
        self._visits[waves.ids, block.number] += 1
        self._executed[select] += len(block.operations)
        if not self._kernel.hand_scheduled:
            self._check_waits(waves, block)
        if block.polls:
            self._has_polled[select] = True
            pairs = zip(block.instructions, block.operations, strict=True)
            self.last_poll = next(instruction for instruction, operation in pairs if operation.polls)
        if batch.status[waves.members[0]] != Status.RUNNING:
            self._release_barriers(waves)
        elif len(looping := waves.members[batch.pc[select] <= start]):
            if self._executed.max() > (limit := self._schedule.max_instructions):
                raise _Hang(
                    Hazard(HazardKind.HANG, block.instructions[-1], f"still loops after {limit:,} instructions")
                )
            polling = looping[self._has_polled[looping]]
            self._has_polled[polling] = False
            self._by_workgroup(self._is_aside)[polling // self._waves] = True

    def _check_waits(self, waves: Cohort, block: Block) -> None:
        addresses = np.hstack(waves.lds_addresses) if waves.lds_addresses else None
        for row, member in enumerate(waves.members.tolist()):
            trace = b"" if addresses is None else addresses[row].tobytes()
            self._states[member], hazards = scoreboard.after_block(self._states[member], block, trace)
            self._report(hazards)

    def _release_barriers(self, waves: Cohort) -> None:
        """Waves that have ended are not waited for."""
        batch, status = self._batch, self._by_workgroup(self._batch.status)
        arrived = np.unique(waves.members // self._waves)
        complete = arrived[(status[arrived] != Status.RUNNING).all(1)]
        status[complete] = np.where(status[complete] == Status.ENDED, Status.ENDED, Status.RUNNING)
        batch.shared.ordering.barrier(self._by_workgroup(batch.ids)[complete])
        for first in (complete * self._waves).tolist():
            members = slice(first, first + self._waves)
            self._states[members], hazards = scoreboard.after_barrier(tuple(self._states[members]))
            self._report(hazards)

    def _report(self, hazards: tuple[Hazard, ...]) -> None:
        for hazard in hazards:
            self._batch.shared.log.add(hazard)


def _idle_chip_holds(kernel: Kernel, resources: Resources) -> int:
    """A CU has four SIMDs, each with room for eight waves and 512 registers a lane, handed out eight at a time."""
    registers = 8 * math.ceil(max(kernel.descriptor.get("next_free_vgpr", 1), 1) / 8)
    by_registers = 4 * min(512 // registers, 8) // resources.waves
    return COMPUTE_UNITS * max(min(by_registers, MAX_LDS_BYTES // max(resources.lds_bytes, 1)), 1)


def _take_turns(
    start: Callable[[Array], _BatchRunner], order: Array, batch_size: int, memory: GlobalMemory, schedule: Schedule
) -> Iterator[None]:
    """Runs the workgroups in `order`, and yields after each turn."""
    assert schedule.resident is not None
    runners: deque[_BatchRunner] = deque()
    live = idle_turns = 0
    while len(order) or runners:
        if count := min(batch_size, schedule.resident - live, len(order)):
            runners.appendleft(start(order[:count]))
            order, live = order[count:], live + count
        runner = runners.popleft()
        workgroups, changes = runner.live_workgroups, memory.changes
        runner.take_turn()
        if runner.live_workgroups:
            runners.append(runner)
        ended = workgroups - runner.live_workgroups
        live -= ended
        idle_turns = 0 if ended or memory.changes > changes else idle_turns + 1
        if idle_turns > schedule.max_polls * max(len(runners), 1):
            detail = f"still waits after {schedule.max_polls:,} polls, with {len(order):,} workgroups yet to start"
            raise _Hang(Hazard(HazardKind.HANG, runner.last_poll, detail))
        yield


def run_kernel(
    kernel: Kernel,
    grid: Grid,
    waves: int,
    arguments: bytes,
    buffers: Sequence[Buffer],
    *,
    lds_bytes: int = 0,
    schedule: Schedule = Schedule(),  # noqa: B008 (it is immutable)
    on_progress: Callable[[], None] = lambda: None,
) -> Launch:
    """`buffers` is all the memory that it may touch. `lds_bytes` is on top of what its descriptor asks for."""
    workgroups, descriptor = math.prod(grid), kernel.descriptor
    if workgroups * waves > MAX_WAVES:
        raise EmulationError(f"expected a grid of at most {MAX_WAVES:,} waves, got {grid} x {waves} for {kernel.name}")
    lds_bytes += descriptor.get("group_segment_fixed_size", 0)
    resources = Resources(waves, lds_bytes, descriptor.get("private_segment_fixed_size", 0))
    schedule = schedule._replace(resident=schedule.resident or _idle_chip_holds(kernel, resources))
    dispatch, log = Dispatch(kernel, grid, waves, arguments), HazardLog()
    shared = Shared(GlobalMemory([*buffers, *dispatch.buffers]), Ordering(workgroups, waves, log), log)
    visits = np.zeros((workgroups * waves, len(kernel.block_starts)), np.int32)

    def start(numbers: Array) -> _BatchRunner:
        batch = Batch(numbers, resources, kernel.vgprs, shared)
        dispatch.start(batch)
        return _BatchRunner(kernel, batch, visits, schedule)

    order = np.arange(workgroups)[:: -1 if schedule.reverse else 1]
    try:
        with np.errstate(all="ignore"):
            for _ in _take_turns(start, order, max(_BATCH_WAVES // waves, 1), shared.memory, schedule):
                on_progress()
    except _Hang as hang:
        log.add(hang.args[0])
    return Launch(kernel, grid, log.to_list(), visits.reshape(workgroups, waves, len(kernel.block_starts)))
