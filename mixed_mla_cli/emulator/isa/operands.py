"""Turns operands into functions that read and write them. Types are named as in opcodes: u32, i16, f32 and so on."""

from collections.abc import Callable

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction, Operand
from mixed_mla_cli.emulator.numerics import DTYPES, Array, as_bits
from mixed_mla_cli.emulator.waves import Cohort

Reader = Callable[[Cohort], Array]
Writer = Callable[[Cohort, Array], None]

# SDWA's fields of a register: (first bit, mask).
_FIELDS = {"DWORD": (0, 2**32 - 1), "WORD_0": (0, 0xFFFF), "WORD_1": (16, 0xFFFF)}
_FIELDS |= {f"BYTE_{byte}": (8 * byte, 0xFF) for byte in range(4)}


def _constant_bits(operand: Operand, kind: str) -> Array:
    """An inline float takes the type of its instruction, and a literal is the high half of a float64."""
    bits = int(kind[1:])
    if isinstance(operand.value, float):
        value = int(as_bits(np.array([operand.value], DTYPES["f32" if kind in ("u16", "i16") else f"f{bits}"]))[0])
    else:
        is_high_half = kind == "f64" and operand.text.startswith("0x") and operand.value < 2**32
        value = operand.value << 32 if is_high_half else operand.value
    return np.array([value % 2 ** max(bits, 32)], np.uint64 if bits == 64 else np.uint32)


def _scalar_bits(operand: Operand, kind: str) -> Reader:
    index = operand.first
    if operand.kind == "constant":
        value = _constant_bits(operand, kind)
        return lambda waves: value
    if operand.kind != "scalar":
        raise NotImplementedError(f"its operand {operand.text}")
    return (lambda waves: waves.sgpr_pair(index)) if kind.endswith("64") else (lambda waves: waves.sgpr(index))


def read_scalar(operand: Operand, kind: str = "u32") -> Reader:
    """Gives (waves,), or (1,) for a constant."""
    read, dtype = _scalar_bits(operand, kind), DTYPES[kind]
    return read if dtype.kind == "u" else lambda waves: read(waves).view(dtype)


def read_bits(operand: Operand, kind: str = "u32") -> Reader:
    """Whole registers as uint32 or uint64, in a shape that broadcasts to (waves, 64). Modifiers are not applied."""
    index = operand.first
    if operand.kind != "vector":
        read = _scalar_bits(operand, kind)
        return lambda waves: read(waves)[:, None]
    if operand.relative:
        return lambda waves: waves.relative_vgpr(index)
    if kind.endswith("64"):
        return lambda waves: waves.vgpr(index + 1).astype(np.uint64) << 32 | waves.vgpr(index)
    return lambda waves: waves.vgpr(index)


def _then(read: Reader, step: Callable[[Array], Array]) -> Reader:
    return lambda waves: step(read(waves))


def read_vector(operand: Operand, kind: str = "u32", field: str | None = None) -> Reader:
    """A source of a vector instruction. The kind "mask" gives a flag for each lane."""
    if kind == "mask":
        if operand.kind == "scalar":
            return lambda waves: waves.mask(operand.first)
        constant = _scalar_bits(operand, "u64")
        return _then(constant, lambda bits: np.unpackbits(bits.view(np.uint8), bitorder="little").view(bool)[None])
    read, dtype = read_bits(operand, kind), DTYPES[kind]
    if field and field != "DWORD":
        shift, mask = _FIELDS[field]
        sign = mask // 2 + 1 if operand.sign_extended else 0
        read = _then(read, lambda bits: (bits >> shift & mask ^ sign) - sign)
    if dtype.itemsize == 2:
        read = _then(read, lambda bits: bits.astype(np.uint16))
    if operand.absolute or operand.negated:
        sign_bit = 1 << 8 * dtype.itemsize - 1
        keep, flip = (sign_bit << (not operand.absolute)) - 1, sign_bit * operand.negated
        read = _then(read, lambda bits: bits & keep ^ flip)
    return read if dtype.kind == "u" else _then(read, lambda bits: bits.view(dtype))


def read_sources(instruction: Instruction, kinds: str, first: int = 1) -> list[Reader]:
    """The operands from `first` on, with SDWA's selections. `kinds` is such as "u32 u64"; the last one repeats."""
    names = kinds.split()
    return [
        read_vector(operand, names[min(position, len(names) - 1)], instruction.modifier(f"src{position}_sel"))
        for position, operand in enumerate(instruction.operands[first:])
    ]


def write_vector(instruction: Instruction, preserved_field: str | None = None) -> Writer:
    """Writes a result of any type to the first operand: to one field of it, if that or SDWA's dst_sel names one."""
    target = instruction.operands[0]
    index = target.first
    shift, mask = _FIELDS[preserved_field or instruction.modifier("dst_sel") or "DWORD"]
    unused = instruction.modifier("dst_unused")
    if unused == "UNUSED_SEXT":
        raise NotImplementedError("its modifier UNUSED_SEXT")
    if target.relative:
        return lambda waves, value: waves.set_relative_vgpr(index, as_bits(value))
    if target.width == 2:
        return lambda waves, value: waves.set_vgprs(index, value[..., None].view(np.uint32).transpose(2, 0, 1))
    if mask == 2**32 - 1:
        return lambda waves, value: waves.set_vgpr(index, as_bits(value))
    kept = (2**32 - 1) ^ mask << shift if preserved_field or unused == "UNUSED_PRESERVE" else 0

    def write_field(waves: Cohort, value: Array) -> None:
        waves.set_vgpr(index, (as_bits(value).astype(np.uint32) & mask) << shift | waves.vgpr(index) & kept)

    return write_field


def register_bytes(waves: Cohort, operand: Operand, size: int, skip: int = 0) -> Array:
    """What a store takes from its data operand: uint8 (waves, 64, size)."""
    words = np.ascontiguousarray(waves.vgprs(operand.first, operand.width).transpose(1, 2, 0))
    return words.view(np.uint8)[..., skip : skip + size]


def write_loaded(waves: Cohort, index: int, data: Array, is_signed: bool = False, half: str | None = None) -> None:
    """Puts uint8 (waves, 64, size) in registers. `half` is a load's suffix _d16 or _d16_hi."""
    size = data.shape[-1]
    if size >= 4:
        waves.set_vgprs(index, data.view(np.uint32).transpose(2, 0, 1))
        return
    value: Array = data.view(f"{'i' if is_signed else 'u'}{size}")[..., 0].astype(np.uint32)
    if half:  # with ECC on, as it is on this chip, the other half is cleared
        value = value << 16 if half.endswith("hi") else value & 0xFFFF
    waves.set_vgpr(index, value)
