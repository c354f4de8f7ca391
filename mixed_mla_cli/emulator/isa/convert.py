"""Conversions to and from FP8, BF8 and FP4, and to float16. A scale is a float32 of which only the exponent counts."""

import functools
from collections.abc import Callable

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction
from mixed_mla_cli.emulator.isa.operands import read_sources, write_vector
from mixed_mla_cli.emulator.isa.operation import Run, decodes
from mixed_mla_cli.emulator.numerics import (
    E8M0,
    MINIFLOATS,
    Array,
    as_bits,
    exponent_of,
    from_bf16,
    from_f16,
    to_bf16,
    to_f16,
)
from mixed_mla_cli.emulator.waves import Cohort

_UNSCALED = 127
_BITS_OF: dict[str, Callable[[Array], Array]] = {"f32": as_bits, "bf16": to_bf16, "f16": lambda x: to_f16(x, False)}


@functools.cache
def _upcasts(source: str, result: str) -> Array:
    """The result's bits, by (scale's exponent, code)."""
    with np.errstate(all="ignore"):
        return _BITS_OF[result](E8M0[:, None] * MINIFLOATS[source].values)


@functools.lru_cache(64)
def _pair_upcasts(source: str, result: str, exponent: int | None) -> Array:
    """Two 16-bit results in one look-up: by both codes, or if `exponent` is None by (exponent, both codes)."""
    singles = _upcasts(source, result)[slice(None) if exponent is None else exponent]
    return (singles[..., :, None] << 16 | singles[..., None, :]).ravel()


@decodes(r"v_cvt_(scalef32_)?pk_(f32|bf16|f16)_(fp8|bf8|fp4)")
def _upcast_pair(instruction: Instruction, is_scaled: str | None, result: str, source: str) -> Run:
    bits, target = MINIFLOATS[source].bits, instruction.operands[0].first
    read_codes, *read_scale = read_sources(instruction, "u32 f32")
    selected = instruction.digits("op_sel")
    shift = 16 * selected[0] if bits == 8 else 8 * selected[0] + 16 * selected[1]
    pair_mask = (1 << 2 * bits) - 1

    def run(waves: Cohort) -> None:
        codes = read_codes(waves) >> shift & pair_mask
        exponents = exponent_of(read_scale[0](waves)) if is_scaled else np.array([[_UNSCALED]])
        if result != "f32" and exponents.size == 1:
            waves.set_vgpr(target, _pair_upcasts(source, result, exponents.item()).take(codes))
        elif result != "f32" and bits == 4:
            waves.set_vgpr(target, _pair_upcasts(source, result, None).take(as_bits(exponents) << 8 | codes))
        else:
            table, rows = _upcasts(source, result).ravel(), exponents << bits
            low, high = table.take(rows + (codes & (1 << bits) - 1)), table.take(rows + (codes >> bits))
            waves.set_vgprs(target, np.stack([low, high]) if result == "f32" else (low | high << 16)[None])

    return run


@decodes(r"v_cvt_(scalef32_)?f32_(fp8|bf8)")
def _upcast_one(instruction: Instruction, is_scaled: str | None, source: str) -> Run:
    read_codes, *read_scale = read_sources(instruction, "u32 f32")
    selected = instruction.digits("op_sel") if is_scaled else [0, 0]
    shift, write = 8 * selected[0] + 16 * selected[1], write_vector(instruction)

    def run(waves: Cohort) -> None:
        exponents = exponent_of(read_scale[0](waves)) if is_scaled else _UNSCALED
        write(waves, _upcasts(source, "f32")[exponents, read_codes(waves) >> shift & 255])

    return run


@decodes(r"v_cvt_(scalef32_)?pk_(fp8|bf8|fp4)_(f32|bf16|f16)")
def _downcast_pair(instruction: Instruction, is_scaled: str | None, result: str, source: str) -> Run:
    """Divides by the scale, and leaves the rest of the register as it was."""
    number_format, sources = MINIFLOATS[result], read_sources(instruction, "f32")
    selected = instruction.digits("op_sel")
    field = f"BYTE_{selected[2] + 2 * selected[3]}" if result == "fp4" else f"WORD_{selected[len(sources)]}"
    write, widen = write_vector(instruction, field), from_bf16 if source == "bf16" else from_f16

    def run(waves: Cohort) -> None:
        values = [read(waves) for read in sources]
        scale = E8M0[exponent_of(values.pop())].astype(np.float64) if is_scaled else 1.0
        if source != "f32":
            values = [widen(as_bits(values[0])), widen(as_bits(values[0]) >> 16)]
        low, high = (number_format.encode(value / scale, waves.saturates) for value in values)
        write(waves, low | high << number_format.bits)

    return run


@decodes(r"v_cvt_(pk_|pkrtz_)?f16_f32")
def _to_half(instruction: Instruction, form: str | None) -> Run:
    sources, write = read_sources(instruction, "f32"), write_vector(instruction)

    def convert(x: Array, saturates: Array) -> Array:
        bits = to_f16(x, saturates)
        return bits - (np.abs(from_f16(bits)) > np.abs(x)) if form == "pkrtz_" else bits

    def run(waves: Cohort) -> None:
        low, *high = (convert(read(waves), waves.saturates) for read in sources)
        write(waves, low | high[0] << 16 if high else low)

    return run
