"""The scalar ALU."""

import operator
from collections.abc import Callable

import numpy as np

from mixed_mla_cli.emulator.assembly import EXEC, Instruction, Operand
from mixed_mla_cli.emulator.isa import integers
from mixed_mla_cli.emulator.isa.operands import Reader, read_scalar
from mixed_mla_cli.emulator.isa.operation import Run, any_of, decodes
from mixed_mla_cli.emulator.numerics import Array
from mixed_mla_cli.emulator.waves import Cohort

_LOGIC: dict[str, Callable[[Array, Array], Array]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def _with_overflow(exact: Array, like: Array) -> tuple[Array, Array]:
    """For unsigned operands that is the carry or borrow."""
    result = exact.astype(like.dtype)
    return result, result != exact


def _select(a: Array, b: Array, scc: Array) -> Array:
    return np.where(scc, a, b)


def _add(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
    return _with_overflow(a.astype(np.int64) + b + carry, a)


def _subtract(a: Array, b: Array, borrow: Array | int = 0) -> tuple[Array, Array]:
    return _with_overflow(a.astype(np.int64) - b - borrow, a)


def _packed_bit_field(x: Array, field: Array) -> Array:
    return integers.bit_field(x, field, field >> 16 & 127)


def _bit(position: Array) -> Array:
    return integers.shift_left(np.ones(1, np.uint32), position)


# Each entry has its sources' types and a function of them. "scc" and "dst" are read without being listed as sources.
_KEEP_SCC: dict[str, tuple[str, Callable[..., Array]]] = {
    "movk_i32": ("i32", lambda a: a),
    "mul_i32": ("u32 u32", operator.mul),
    "mulk_i32": ("dst i32", lambda a, b: a.view(np.int32) * b),
    "cmovk_i32": ("dst i32 scc", lambda old, a, scc: np.where(scc, a, old.view(np.int32))),
    "mul_hi_u32": ("u32 u32", integers.high_product),
    "mul_hi_i32": ("i32 i32", integers.high_product),
    "bfm_b32": ("u32 u32", integers.bit_mask),
    "bitset0_b32": ("dst u32", lambda old, position: old & ~_bit(position)),
    "bitset1_b32": ("dst u32", lambda old, position: old | _bit(position)),
    "sext_i32_i8": ("u32", lambda a: a.astype(np.int8).astype(np.int32)),
    "sext_i32_i16": ("u32", lambda a: a.astype(np.int16).astype(np.int32)),
    "flbit_i32": ("i32", integers.leading_sign_bits),
    "flbit_i32_i64": ("i64", integers.leading_sign_bits),
    "pack_ll_b32_b16": ("u32 u32", lambda a, b: a & 0xFFFF | b << 16),
    "pack_lh_b32_b16": ("u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
    "pack_hh_b32_b16": ("u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000),
}
_SCC_IF_NONZERO: dict[str, tuple[str, Callable[..., Array]]] = {"abs_i32": ("i32", np.abs)}
_OWN_SCC: dict[str, tuple[str, Callable[..., tuple[Array, Array]]]] = {
    "addc_u32": ("u32 u32 scc", _add),
    "subb_u32": ("u32 u32 scc", _subtract),
    "addk_i32": ("dst i32", lambda a, b: _add(a.view(np.int32), b)),
    **{
        f"lshl{n}_add_u32": ("u32 u32", lambda a, b, n=n: _with_overflow((a.astype(np.int64) << n) + b, a))
        for n in range(1, 5)
    },
}
for _kind in ("u32", "i32"):
    _OWN_SCC |= {
        f"add_{_kind}": (f"{_kind} {_kind}", _add),
        f"sub_{_kind}": (f"{_kind} {_kind}", _subtract),
        f"min_{_kind}": (f"{_kind} {_kind}", lambda a, b: (np.minimum(a, b), a < b)),
        f"max_{_kind}": (f"{_kind} {_kind}", lambda a, b: (np.maximum(a, b), a >= b)),
    }
for _bits in (32, 64):
    _KEEP_SCC |= {
        f"mov_b{_bits}": (f"u{_bits}", lambda a: a),
        f"cselect_b{_bits}": (f"u{_bits} u{_bits} scc", _select),
        f"brev_b{_bits}": (f"u{_bits}", integers.reverse_bits),
        f"ff1_i32_b{_bits}": (f"u{_bits}", integers.trailing_zeros),
        f"flbit_i32_b{_bits}": (f"u{_bits}", integers.leading_zeros),
    }
    _SCC_IF_NONZERO |= {
        **{f"{name}_b{_bits}": (f"u{_bits} u{_bits}", function) for name, function in _LOGIC.items()},
        f"not_b{_bits}": (f"u{_bits}", operator.invert),
        f"lshl_b{_bits}": (f"u{_bits} u32", integers.shift_left),
        f"lshr_b{_bits}": (f"u{_bits} u32", integers.shift_right),
        f"ashr_i{_bits}": (f"i{_bits} u32", integers.shift_right),
        f"bfe_u{_bits}": (f"u{_bits} u32", _packed_bit_field),
        f"bfe_i{_bits}": (f"i{_bits} u32", _packed_bit_field),
        f"bcnt1_i32_b{_bits}": (f"u{_bits}", integers.count_ones),
    }


def _short_constant(operand: Operand, kind: str) -> Operand:
    """The 16 bits of an opcode that ends in k."""
    bits = int(operand.value) & 0xFFFF
    return operand._replace(value=bits - (bits >> 15 << 16) if kind.startswith("i") else bits)


def _sources(instruction: Instruction, kinds: str) -> list[Reader]:
    target, *listed = instruction.operands
    if instruction.opcode.endswith("k_i32"):
        listed = [_short_constant(listed[0], "i32")]
    unlisted: dict[str, Reader] = {"dst": read_scalar(target), "scc": lambda waves: waves.scc}
    return [unlisted.get(kind) or read_scalar(listed.pop(0), kind) for kind in kinds.split()]


@decodes(f"s_{any_of(_KEEP_SCC | _SCC_IF_NONZERO)}")
def _arithmetic(instruction: Instruction, name: str) -> Run:
    sets_scc = name in _SCC_IF_NONZERO
    kinds, function = (_SCC_IF_NONZERO if sets_scc else _KEEP_SCC)[name]
    sources, target = _sources(instruction, kinds), instruction.operands[0].first

    def run(waves: Cohort) -> None:
        result = function(*[read(waves) for read in sources])
        if sets_scc:
            waves.scc = result != 0
        waves.set_sgpr(target, result)

    return run


@decodes(f"s_{any_of(_OWN_SCC)}")
def _arithmetic_with_scc(instruction: Instruction, name: str) -> Run:
    kinds, function = _OWN_SCC[name]
    sources, target = _sources(instruction, kinds), instruction.operands[0].first

    def run(waves: Cohort) -> None:
        result, waves.scc = function(*[read(waves) for read in sources])
        waves.set_sgpr(target, result)

    return run


def _set_scc(test: Callable[[Array, Array], Array], first: Reader, second: Reader) -> Run:
    def run(waves: Cohort) -> None:
        waves.scc = test(first(waves), second(waves))

    return run


@decodes(rf"s_cmp(k?)_{any_of(integers.COMPARISONS)}_([iu]32|u64)")
def _compare(instruction: Instruction, is_short: str, relation: str, kind: str) -> Run:
    first, second = instruction.operands
    second = _short_constant(second, kind) if is_short else second
    return _set_scc(integers.COMPARISONS[relation], read_scalar(first, kind), read_scalar(second, kind))


@decodes(r"s_bitcmp([01])_b(32|64)")
def _test_bit(instruction: Instruction, expected: str, bits: str) -> Run:
    value, position = instruction.operands
    return _set_scc(
        lambda x, at: integers.shift_right(x, at) & 1 == int(expected),
        read_scalar(value, f"u{bits}"),
        read_scalar(position),
    )


@decodes(f"s_{any_of(_LOGIC)}_saveexec_b64")
def _save_exec(instruction: Instruction, name: str) -> Run:
    target, source = instruction.operands[0].first, read_scalar(instruction.operands[1], "u64")

    def run(waves: Cohort) -> None:
        old = waves.sgpr_pair(EXEC)
        new = _LOGIC[name](source(waves), old)
        waves.set_sgpr(target, old)
        waves.set_sgpr(EXEC, new)
        waves.scc = new != 0

    return run
