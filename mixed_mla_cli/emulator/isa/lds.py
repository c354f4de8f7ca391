"""Reads and writes of the local data share."""

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction
from mixed_mla_cli.emulator.hazards import HazardKind
from mixed_mla_cli.emulator.isa.operands import register_bytes, write_loaded
from mixed_mla_cli.emulator.isa.operation import LdsUse, Operation, Queue, decodes
from mixed_mla_cli.emulator.numerics import Array
from mixed_mla_cli.emulator.waves import LANES, Cohort


def _locate(
    waves: Cohort, instruction: Instruction, addresses: Array, live: Array | None, extent: int
) -> tuple[Array, Array | None]:
    """Offsets into the batch's LDS of accesses `extent` bytes long, and the lanes that make them (None for all)."""
    resources = waves.batch.resources
    last = resources.lds_bytes - extent
    if last < 0 or addresses.max() > last:
        inside = addresses.astype(np.int64) <= last
        if len(outside := addresses[~inside if live is None else ~inside & live]):
            detail = f"reaches byte {int(outside[0]) + extent:,} of LDS, which has {resources.lds_bytes:,}"
            waves.report(HazardKind.OUT_OF_BOUNDS, instruction, detail)
        live = inside if live is None else inside & live
    signed = addresses.view(np.int32)
    waves.lds_addresses.append(signed if live is None else np.where(live, signed, -1))
    return addresses + (waves.members // resources.waves * resources.lds_bytes)[:, None], live


def write_lds(
    waves: Cohort, instruction: Instruction, addresses: Array, live: Array | None, pieces: list[tuple[int, Array]]
) -> None:
    """`addresses` is a new uint32 array. Each piece is an offset from them, and uint8 (waves, 64, size)."""
    extent = max(start + data.shape[-1] for start, data in pieces)
    offsets, live = _locate(waves, instruction, addresses, live, extent)
    for start, data in pieces:
        if live is None:
            waves.batch.lds.write(offsets + start, data)
        else:
            waves.batch.lds.write(offsets[live] + start, data[live])


def _read_lds(waves: Cohort, instruction: Instruction, addresses: Array, starts: list[int], size: int) -> list[Array]:
    offsets, live = _locate(waves, instruction, addresses, waves.active, max(starts) + size)
    if live is None:
        return [waves.batch.lds.read(offsets + start, size) for start in starts]
    pieces = np.zeros((len(starts), waves.count, LANES, size), np.uint8)
    for piece, start in zip(pieces, starts, strict=True):
        piece[live] = waves.batch.lds.read(offsets[live] + start, size)
    return list(pieces)


def _offsets(instruction: Instruction, pair: str | None, size: int) -> tuple[int, list[int]]:
    """The lowest offset in bytes, and each piece's from there. The sum with a lane's address wraps at 32 bits."""
    if not pair:
        return instruction.number("offset"), [0]
    offsets = [instruction.number(f"offset{n}") * size * (64 if pair == "2st64" else 1) for n in range(2)]
    return min(offsets), [offset - min(offsets) for offset in offsets]


def _use(is_write: bool, starts: list[int], size: int) -> LdsUse:
    return LdsUse(is_write, (np.array(starts)[:, None] + np.arange(size)).ravel())


def _transposed(data: Array, bits: int) -> Array:
    """What 16 lanes read, end to end, is a matrix of 16 columns. Each of them receives one column."""
    if bits == 4:
        nibbles = np.stack([data & 15, data >> 4], -1).reshape(-1, 16, 16).transpose(0, 2, 1)
        return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).reshape(data.shape)
    columns = data.view(f"u{bits // 8}").reshape(-1, 64 // bits, 16).transpose(0, 2, 1)
    return np.ascontiguousarray(columns).view(np.uint8).reshape(data.shape)


@decodes(r"ds_read(2|2st64)?_([bui])(8|16|32|64|96|128)(_d16|_d16_hi)?(?:(?<=b64)_tr_b(4|8|16))?")
def _read(
    instruction: Instruction, pair: str | None, kind: str, bits: str, half: str | None, element_bits: str | None
) -> Operation:
    size, (target, address) = int(bits) // 8, instruction.operands
    base, starts = _offsets(instruction, pair, size)

    def run(waves: Cohort) -> None:
        for n, data in enumerate(_read_lds(waves, instruction, waves.vgpr(address.first) + base, starts, size)):
            data = _transposed(data, int(element_bits)) if element_bits else data
            write_loaded(waves, target.first + n * size // 4, data, kind == "i", half)

    return Operation(run, Queue.LDS, returns=True, lds=_use(False, starts, size))


@decodes(r"ds_write(2|2st64)?_b(8|16|32|64|96|128)(_d16_hi)?")
def _write(instruction: Instruction, pair: str | None, bits: str, is_high: str | None) -> Operation:
    size, (address, *sources) = int(bits) // 8, instruction.operands
    base, starts = _offsets(instruction, pair, size)

    def run(waves: Cohort) -> None:
        values = [register_bytes(waves, source, size, skip=2 if is_high else 0) for source in sources]
        pieces = list(zip(starts, values, strict=True))
        write_lds(waves, instruction, waves.vgpr(address.first) + base, waves.active, pieces)

    return Operation(run, Queue.LDS, lds=_use(True, starts, size))
