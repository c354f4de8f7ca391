"""Byte-addressed storage, and global memory: the host's, within the buffers that a launch was given."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mixed_mla_cli.emulator.numerics import Array

POISON = 0xFF  # what memory and registers hold before they are written: NaN in every float format that has one


class Bytes:
    """Gathers and scatters runs of bytes at any alignment."""

    def __init__(self, data: Array) -> None:
        self.data = data
        self._runs: dict[int, Array] = {}

    def _runs_of(self, size: int) -> Array:
        """Element i is the `size` bytes from byte i on."""
        if size not in self._runs:
            self._runs[size] = np.ndarray(max(len(self.data) - size + 1, 0), f"V{size}", self.data, strides=(1,))
        return self._runs[size]

    def read(self, offsets: Array, size: int) -> Array:
        runs = self._runs_of(size)
        if size.bit_count() == 1 and not np.bitwise_or.reduce(offsets, None) % size:  # aligned, which is quicker
            return runs[::size].take(offsets >> size.bit_length() - 1)[..., None].view(np.uint8)
        return runs[offsets][..., None].view(np.uint8)

    def write(self, offsets: Array, values: Array) -> None:
        """`values` is uint8, with one more axis than `offsets`."""
        size = values.shape[-1]
        self._runs_of(size)[offsets] = np.ascontiguousarray(values).view(f"V{size}")[..., 0]

    def update(self, offsets: Array, operands: Array, size: int, combine: Callable[[Array, Array], Array]) -> Array:
        """Replaces each run by combine(run, operand), one after another. Returns what each update found."""
        found = np.empty((len(offsets), size), np.uint8)
        waiting = np.arange(len(offsets))
        while len(waiting):
            firsts = np.unique(offsets[waiting], return_index=True)[1]
            turn, waiting = waiting[firsts], np.delete(waiting, firsts)
            found[turn] = self.read(offsets[turn], size)
            self.write(offsets[turn], combine(found[turn], operands[turn]))
        return found


class Buffer(Bytes):
    """One allocation, which the caller keeps alive."""

    def __init__(self, address: int, size: int, name: str) -> None:
        super().__init__(np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)))
        self.address, self.size, self.name = address, size, name
        self.is_written = False

    @functools.cached_property
    def last_stores(self) -> Array:
        """For each dword, which store of this launch wrote it last, or 0."""
        return np.zeros(self.size // 4 + 1, np.int64)


class Part(NamedTuple):
    """The lanes of one access that fall in one buffer."""

    buffer: Buffer
    lanes: Array  # into the flattened (waves, lanes)
    offsets: Array


class GlobalMemory:
    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self._buffers = sorted({buffer.address: buffer for buffer in buffers}.values(), key=lambda b: b.address)
        self._starts = np.array([buffer.address for buffer in self._buffers])
        self.changes = 0  # grows with every store, and every atomic that changes something

    def locate(self, addresses: Array, lanes: Array, size: int, report: Callable[[str], None]) -> Iterator[Part]:
        """Lanes that are in no buffer are reported and left out."""
        if not len(lanes):
            return
        lowest = addresses.min()
        buffer = self._buffers[self._starts.searchsorted(lowest, "right") - 1]
        if buffer.address <= lowest and addresses.max() <= buffer.address + buffer.size - size:
            yield Part(buffer, lanes, addresses - buffer.address)
            return
        is_lost = np.ones(len(lanes), bool)
        for buffer in self._buffers:
            inside = (addresses >= buffer.address) & (addresses <= buffer.address + buffer.size - size)
            if inside.any():
                is_lost &= ~inside
                yield Part(buffer, lanes[inside], addresses[inside] - buffer.address)
        if is_lost.any():
            address = int(addresses[is_lost][0])
            near = min(self._buffers, key=lambda b: max(b.address - address, address - b.address - b.size))
            report(f"{size} bytes at byte {address - near.address:,} of {near.name}, which has {near.size:,}")
