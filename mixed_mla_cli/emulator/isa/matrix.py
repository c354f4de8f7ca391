"""MFMA: D = A B + C over a whole wave, summed in float32.

With M = 16 or 32, the lanes form 64 / M groups of M. Lane i of a group holds a piece of row i of A, and of column i of
B, C and D. In C and D, each four registers hold four adjacent rows, and the groups take such fours in turn.
"""

import functools

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction, Operand
from mixed_mla_cli.emulator.isa.operands import Reader, read_bits
from mixed_mla_cli.emulator.isa.operation import Run, decodes
from mixed_mla_cli.emulator.numerics import E8M0, MINIFLOATS, Array, from_f16
from mixed_mla_cli.emulator.waves import LANES, Cohort

_FORMAT_CODES = {0: "fp8", 1: "bf8", 4: "fp4"}  # of cbsz for A, and blgp for B
_SCALE_BLOCK = 32


@functools.cache
def _halfword_values(kind: str) -> Array:
    """The float32 values that each 16 bits stand for, low bits first."""
    words = np.arange(1 << 16)
    if kind == "f16":
        return from_f16(words)[:, None]
    if kind == "i8":
        return words.astype(np.uint16)[:, None].view(np.int8).astype(np.float32)
    bits, values, *_ = MINIFLOATS[kind]
    return values[words[:, None] >> np.arange(0, 16, bits) & len(values) - 1]


def _read_factor(operand: Operand, kind: str, size: int) -> Reader:
    """(waves, K, M). Along K, the groups take turns with up to four registers each."""
    index, width, groups = operand.first, operand.width, LANES // size

    def read_bf16(waves: Cohort) -> Array:
        """In another order along K, which is quicker, and does no harm since both factors share it."""
        words = waves.vgprs(index, width).transpose(1, 0, 2)
        values = np.empty((waves.count, 2, width, LANES), np.uint32)
        np.left_shift(words, 16, out=values[:, 0])
        np.bitwise_and(words, 0xFFFF0000, out=values[:, 1])
        return values.view(np.float32).reshape(waves.count, -1, size)

    def read(waves: Cohort) -> Array:
        words = waves.vgprs(index, width).reshape(-1, min(width, 4), waves.count, groups, size)
        rows = np.ascontiguousarray(words.transpose(2, 4, 0, 3, 1)).reshape(waves.count, size, -1)
        values = rows.view(np.float32) if kind == "f32" else _halfword_values(kind).take(rows.view(np.uint16), axis=0)
        return values.reshape(waves.count, size, -1).transpose(0, 2, 1)

    return read_bf16 if kind == "bf16" else read


def _scaled(read_factor: Reader, scales: Operand, byte: int, size: int) -> Reader:
    """Group g holds each row's E8M0 scale for the g-th 32 of K."""
    read_scales = read_bits(scales)

    def read(waves: Cohort) -> Array:
        factors = np.broadcast_to(E8M0.take(read_scales(waves) >> 8 * byte & 255), (waves.count, LANES))
        blocks = read_factor(waves).transpose(0, 2, 1).reshape(waves.count, size, -1, _SCALE_BLOCK)
        blocks *= factors.reshape(waves.count, -1, size, 1).transpose(0, 2, 1, 3)
        return blocks.reshape(waves.count, size, -1).transpose(0, 2, 1)

    return read


def _factor_kinds(instruction: Instruction, name: str) -> list[str]:
    if name != "f8f6f4":
        return (name.split("_") * 2)[:2]
    codes = [instruction.number("cbsz"), instruction.number("blgp")]
    if not set(codes) <= _FORMAT_CODES.keys():
        raise NotImplementedError("its 6-bit format")
    return [_FORMAT_CODES[code] for code in codes]


@decodes(r"v_mfma(_scale)?_([fi])32_(16|32)x\3x\d+_(bf16|f16|f32|i8|[fb][pf]8_[fb][pf]8|f8f6f4)")
def _mfma(instruction: Instruction, is_scaled: str | None, result: str, rows: str, name: str) -> Run:
    size, dtype = int(rows), np.dtype(f"{result}4")
    d, a, b, c, *scales = instruction.operands
    factors = [_read_factor(x, kind, size) for x, kind in zip((a, b), _factor_kinds(instruction, name), strict=True)]
    if is_scaled:
        low, high = instruction.digits("op_sel"), instruction.digits("op_sel_hi")
        factors = [_scaled(factors[n], scales[n], low[n] + 2 * high[n], size) for n in range(2)]
    read_a, read_b = factors
    read_c: Reader = (lambda waves: waves.vgprs(c.first, c.width)) if c.kind == "vector" else read_bits(c)

    def run(waves: Cohort) -> None:
        product = (read_a(waves).transpose(0, 2, 1) @ read_b(waves)).astype(dtype, copy=False)
        fours = product.reshape(waves.count, -1, LANES // size, 4, size).transpose(1, 3, 0, 2, 4)
        registers = np.ascontiguousarray(fours).reshape(d.width, waves.count, LANES)
        registers += read_c(waves).view(dtype)
        waves.set_vgprs(d.first, registers.view(np.uint32), every_lane=True)

    return run
