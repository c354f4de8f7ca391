"""Loads of global memory that are not ordered after another wave's store, found with vector clocks.

Each of gfx950's eight dies has its own L2. A store reaches another workgroup only through all of:

    release   the store, s_waitcnt and s_barrier (if another wave goes on), buffer_wbl2, s_waitcnt, an atomic
    acquire   an atomic on that address, s_waitcnt, buffer_inv, s_barrier (if another wave goes on), the load

An access with sc1 is coherent, as atomics are: it goes past the caches, needs no buffer_wbl2 or buffer_inv, and can
stand for the atomic. Within a workgroup, whose waves share an L1, a barrier is enough.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction
from mixed_mla_cli.emulator.hazards import Hazard, HazardKind, HazardLog
from mixed_mla_cli.emulator.memory import Buffer
from mixed_mla_cli.emulator.numerics import Array

# A wave numbers its vector memory instructions from 1. A writer is 2 x wave + whether the store was coherent.
# A store is named by the bits   | writer: 26 | number: 27 |   which leave room above for a reader's place in a cohort.
Clock = dict[int, int]  # writer -> its stores up to this number; never changed once made
_NUMBER_BITS, _STORE_BITS = 27, 53
MAX_WAVES = 1 << _STORE_BITS - _NUMBER_BITS - 1


def _join(clocks: Iterable[Clock]) -> Clock:
    first, *others = sorted({id(clock): clock for clock in clocks}.values(), key=len, reverse=True)
    newer: Clock = {}
    for clock in others:
        newer |= {key: number for key, number in clock.items() if number > max(first.get(key, 0), newer.get(key, 0))}
    return first | newer if newer else first


@dataclass
class _View:
    """What one wave knows of other waves' stores."""

    published: Clock = field(default_factory=dict)  # they have left their die's L2
    acquired: Clock = field(default_factory=dict)  # and this CU's caches hold nothing older
    arriving: list[tuple[int, Clock]] = field(default_factory=list)  # published, once that instruction completes


class Ordering:
    """For one launch. `ids` are always the numbers of a cohort's waves in the grid, and `rows` index them."""

    def __init__(self, workgroups: int, waves: int, log: HazardLog) -> None:
        self._waves, self._log = waves, log
        self._issued, self._completed, self._issued_at_barrier, self._completed_at_barrier = np.zeros(
            (4, workgroups * waves), np.int64
        )
        self._views: dict[int, list[_View]] = {}  # by workgroup, from its first release or acquire
        self._released: dict[int, Clock] = {}  # what a coherent store passes on to those who read it

    def issue(self, ids: Array) -> None:
        self._issued[ids] += 1

    def wait(self, ids: Array, vmcnt: int) -> None:
        self._completed[ids] = np.maximum(self._completed[ids], self._issued[ids] - vmcnt)

    def barrier(self, ids: Array) -> None:
        """`ids` is (workgroups, waves)."""
        self._issued_at_barrier[ids], self._completed_at_barrier[ids] = self._issued[ids], self._completed[ids]
        for waves in ids.tolist() if self._views else ():
            if waves[0] // self._waves in self._views:
                views = [self._view(wave) for wave in waves]
                published, acquired = _join(v.published for v in views), _join(v.acquired for v in views)
                for view in views:
                    view.published, view.acquired = published, acquired

    def write_back(self, ids: Array) -> None:
        for wave in ids.tolist():
            own = {2 * wave: int(self._issued[wave]), 2 * wave + 1: int(self._issued[wave])}
            self._expect(wave, self._finished_in_workgroup(wave, coherent=False) | own)

    def invalidate(self, ids: Array) -> None:
        for wave in ids.tolist():
            view = self._view(wave)
            view.acquired = view.published

    def store(self, ids: Array, rows: Array, buffer: Buffer, offsets: Array, size: int, coherent: bool) -> None:
        stores = (2 * ids + coherent) << _NUMBER_BITS | self._issued[ids]
        buffer.is_written = True
        buffer.last_stores[_dwords(offsets, size)] = stores[rows, None]
        for row in np.unique(rows).tolist() if coherent else ():
            wave = int(ids[row])
            finished = self._finished_in_workgroup(wave, coherent=True)
            self._released[int(stores[row])] = _join([self._view(wave).published, finished])

    def load(
        self, at: Instruction, ids: Array, rows: Array, buffer: Buffer, offsets: Array, size: int, coherent: bool
    ) -> None:
        for wave, store in _stores_read(ids, rows, buffer, offsets, size):
            self._check(at, wave, store, buffer, coherent)
            if coherent and store in self._released:
                self._expect(wave, self._released[store])

    def exchange(self, at: Instruction, ids: Array, rows: Array, buffer: Buffer, offsets: Array, size: int) -> None:
        """Atomics, wave after wave. Each passes on what the one before it released."""
        for row in np.unique(rows).tolist():
            own = rows == row
            inherited = []
            for wave, store in _stores_read(ids, rows[own], buffer, offsets[own], size):
                self._check(at, wave, store, buffer, coherent=True)
                inherited.append(self._released.get(store, {}))
            self.store(ids, rows[own], buffer, offsets[own], size, coherent=True)
            store = int(buffer.last_stores[offsets[own][0] >> 2])
            self._released[store] = _join([self._released[store], *inherited])
            self._expect(int(ids[row]), self._released[store])

    def _view(self, wave: int) -> _View:
        workgroup, position = divmod(wave, self._waves)
        if workgroup not in self._views:
            self._views[workgroup] = [_View() for _ in range(self._waves)]
        view = self._views[workgroup][position]
        while view.arriving and view.arriving[0][0] <= self._completed[wave]:
            view.published = _join([view.published, view.arriving.pop(0)[1]])
        return view

    def _expect(self, wave: int, clock: Clock) -> None:
        self._view(wave).arriving.append((int(self._issued[wave]), clock))

    def _finished_in_workgroup(self, wave: int, coherent: bool) -> Clock:
        """The stores of one kind that `wave` knows to have completed."""
        first = wave - wave % self._waves
        numbers = dict(enumerate(self._completed_at_barrier[first : first + self._waves].tolist(), first))
        numbers[wave] = int(self._completed[wave])
        return {2 * other + coherent: number for other, number in numbers.items()}

    def _check(self, at: Instruction, wave: int, store: int, buffer: Buffer, coherent: bool) -> None:
        writer, number = divmod(store, 1 << _NUMBER_BITS)
        other, was_coherent = divmod(writer, 2)
        if other == wave or (coherent and was_coherent):
            return
        if other // self._waves == wave // self._waves:
            if number <= self._issued_at_barrier[other]:
                return
            kind, reason = HazardKind.MISSING_BARRIER, "no barrier lies between"
        else:
            view = self._view(wave)
            if number <= (view.published if coherent else view.acquired).get(writer, 0):
                return
            if number <= view.published.get(writer, 0):
                kind, reason = HazardKind.MISSING_ACQUIRE, "no buffer_inv follows the atomic and its wait"
            else:
                kind, reason = HazardKind.MISSING_RELEASE, "no wait, buffer_wbl2 and atomic passed it on"
        reader, origin = ("wave {1} of workgroup {0}".format(*divmod(w, self._waves)) for w in (wave, other))
        self._log.add(Hazard(kind, at, f"in {reader} reads what {origin} stored in {buffer.name}, and {reason}"))


def _dwords(offsets: Array, size: int) -> Array:
    return (offsets >> 2)[:, None] + np.arange(max(size // 4, 1))


def _stores_read(ids: Array, rows: Array, buffer: Buffer, offsets: Array, size: int) -> Iterator[tuple[int, int]]:
    """Each pair of a wave and a store of this launch that it reads."""
    if buffer.is_written:
        stores = buffer.last_stores[_dwords(offsets, size)]
        waves = ids.tolist()
        for pair in np.unique((rows[:, None] << _STORE_BITS | stores)[stores > 0]).tolist():
            row, store = divmod(pair, 1 << _STORE_BITS)
            yield waves[row], store
