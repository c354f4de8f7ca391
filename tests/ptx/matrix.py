"""Where the matrix instructions find their elements, for the 128 threads of a warpgroup."""

import numpy as np

from ptx.arithmetic import bits_of, decode

THREAD = np.arange(128)
_ROW, _COLUMN = THREAD // 32 * 16 + THREAD % 32 // 4, THREAD % 4 * 2


def fragment_addresses(row_addresses, matrix, is_transposed):
    """For ldmatrix and stmatrix: (threads, 4), the bytes of each thread's register of that 8 x 8 matrix."""
    rows, lane = THREAD // 32 * 32 + matrix * 8, THREAD % 32
    if is_transposed:
        pair = [row_addresses[rows + lane % 4 * 2 + i] + lane // 4 * 2 for i in (0, 1)]
    else:
        pair = [row_addresses[rows + lane // 4] + lane % 4 * 4 + 2 * i for i in (0, 1)]
    return np.stack([pair[0], pair[0] + 1, pair[1], pair[1] + 1], 1)


def operand_addresses(descriptor, size, kind, is_transposed):
    """(size, K, bytes of an element), from a wgmma descriptor."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, each = {1: 128, 2: 64, 3: 32}[descriptor >> 62], bits_of(kind) // 8
    index, k = np.arange(size)[:, None], np.arange(32 // each)
    if is_transposed:
        address = start + index * each // width * leading + index * each % width + k % 8 * width + k // 8 * stride
    else:
        address = start + index // 8 * stride + index % 8 * width + k * each
    return (address ^ (address >> 3 & width - 16))[..., None] + np.arange(each)


def operand_from_bytes(stored, kind):
    return decode(stored.view(f"u{stored.shape[-1]}")[..., 0], kind)


def operand_from_registers(registers, kind):
    assert bits_of(kind) == 16
    operand = np.empty((64, 16), np.float32)
    for i, register in enumerate(registers):
        for half in (0, 1):
            operand[_ROW + i % 2 * 8, _COLUMN + i // 2 * 8 + half] = decode(register >> np.uint64(16 * half), kind)
    return operand


def accumulator_places(registers):
    """The row and the column that each (register, thread) holds."""
    i = np.arange(registers)[:, None]
    return _ROW + (i >> 1 & 1) * 8, _COLUMN + i // 4 * 8 + i % 2


def _exponent(x):
    return np.where(x == 0, -50, np.frexp(x)[1] - 1)


def fp8_product(a, b, sums):
    """sums + a @ b.T as FP8 wgmma adds: each term, and the result, is cut to 13 bits after the largest one's first."""
    largest = np.maximum((_exponent(a)[:, None] + _exponent(b)).max(2), _exponent(sums))
    unit = np.ldexp(1.0, largest - 13)
    total = (np.trunc(a[:, None] * b / unit[..., None]).sum(2) + np.trunc(sums / unit)) * unit
    unit = np.ldexp(1.0, _exponent(total) - 13)
    return np.trunc(total / unit) * unit
