"""The vector ALU: instructions in which each lane computes one result from its own sources."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from mixed_mla_cli.emulator.assembly import EXEC, VCC, Instruction
from mixed_mla_cli.emulator.isa import integers
from mixed_mla_cli.emulator.isa.cross_lane import with_dpp
from mixed_mla_cli.emulator.isa.operands import Reader, read_sources, read_vector, write_vector
from mixed_mla_cli.emulator.isa.operation import Run, any_of, decodes
from mixed_mla_cli.emulator.numerics import DTYPES, Array, as_bits, exponent_of, fma, from_bf16, from_f16, to_bf16
from mixed_mla_cli.emulator.waves import LANE, Cohort

Function = Callable[..., Array]

_LOWER_LANES = (np.uint64(1) << LANE.astype(np.uint64)) - 1
_SMALLEST_NORMAL = 2.0**-126


def _is_denormal(x: Array) -> Array:
    return (x != 0) & (np.abs(x) < _SMALLEST_NORMAL)


def _transcendental(function: Function) -> Function:
    """These flush float32 denormals, in and out."""

    def flushed(x: Array) -> Array:
        return x * (np.abs(x) >= _SMALLEST_NORMAL)

    return lambda x: flushed(function(flushed(x).astype(np.float64))).astype(x.dtype)


def _low_24(x: Array) -> Array:
    return x << 8 >> 8


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0-7 name a byte of the pair, 8-11 the sign of an odd one, 12 zero, and the others 0xFF."""
    result: Array = np.zeros(1, np.uint32)
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 255
        is_sign = selector >= 8
        position = np.where(is_sign, 2 * selector + 1 & 7, selector)
        if position.min() == position.max():  # as it nearly always is
            byte = (high if position.flat[0] >= 4 else low) >> 8 * (position.flat[0] & 3) & 255
        else:
            byte = np.where(position >= 4, high, low) >> 8 * (position & 3) & 255
        if is_sign.any():
            byte = np.where(is_sign, np.where(selector >= 12, selector > 12, byte >> 7) * np.uint32(255), byte)
        result = result | byte << shift
    return result


def _fix_up_quotient(quotient: Array, denominator: Array, numerator: Array) -> Array:
    is_special = ~np.isfinite(denominator) | ~np.isfinite(numerator) | (denominator == 0) | (numerator == 0)
    is_special |= np.frexp(numerator)[1] - np.frexp(denominator)[1] < -150
    magnitude = np.where(np.isnan(quotient), np.inf, quotient)
    return np.where(is_special, numerator / denominator, np.copysign(magnitude, numerator * np.sign(denominator)))


def _truncate_to(kind: str) -> Function:
    limits = np.iinfo(DTYPES[kind])
    return lambda x: np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(limits.dtype)


def _cast_to(kind: str) -> Function:
    return lambda x: x.astype(DTYPES[kind])


def _dot2(widen: Function) -> Function:
    return lambda a, b, c: (widen(a).astype(np.float64) * widen(b) + widen(a >> 16) * widen(b >> 16) + c).astype(
        c.dtype
    )


def _of_three(function: Function) -> Function:
    return lambda a, b, c: function(function(a, b), c)


def _median(a: Array, b: Array, c: Array) -> Array:
    """With a NaN among them, the least of the others."""
    return np.where(
        (a != a) | (b != b) | (c != c), _of_three(np.fmin)(a, b, c), np.clip(c, np.fmin(a, b), np.fmax(a, b))
    )


def _conditional_mask(a: Array, b: Array, mask: Array) -> Array:
    return np.where(mask, b, a)


def _align(high: Array, low: Array, bits: Array) -> Array:
    return ((high.astype(np.uint64) << 32 | low) >> (bits & 31)).astype(np.uint32)


# Each entry has its sources' types, of which the last repeats, and a function whose result has the right type.
ELEMENTWISE: dict[str, tuple[str, Function]] = {
    **dict.fromkeys(("mov_b32", "accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"), ("u32", lambda a: a)),
    "mov_b64": ("u64", lambda a: a),
    "cndmask_b32": ("u32 u32 mask", _conditional_mask),
    # Bits
    "not_b32": ("u32", operator.invert),
    "and_b32": ("u32", operator.and_),
    "or_b32": ("u32", operator.or_),
    "xor_b32": ("u32", operator.xor),
    "xnor_b32": ("u32", lambda a, b: ~(a ^ b)),
    "or3_b32": ("u32", _of_three(operator.or_)),
    "and_or_b32": ("u32", lambda a, b, c: a & b | c),
    "lshl_or_b32": ("u32", lambda a, b, c: integers.shift_left(a, b) | c),
    "bfe_u32": ("u32", lambda a, b, c: integers.bit_field(a, b, c & 31)),
    "bfe_i32": ("i32 u32", lambda a, b, c: integers.bit_field(a, b, c & 31)),
    "bfi_b32": ("u32", lambda mask, a, b: mask & a | ~mask & b),
    "bfm_b32": ("u32", integers.bit_mask),
    "bfrev_b32": ("u32", integers.reverse_bits),
    "bcnt_u32_b32": ("u32", lambda a, b: integers.count_ones(a) + b),
    "ffbl_b32": ("u32", integers.trailing_zeros),
    "ffbh_u32": ("u32", integers.leading_zeros),
    "ffbh_i32": ("i32", integers.leading_sign_bits),
    "mbcnt_lo_u32_b32": ("u32", lambda a, b: integers.count_ones(a & _LOWER_LANES.astype(np.uint32)) + b),
    "mbcnt_hi_u32_b32": ("u32", lambda a, b: integers.count_ones(a & (_LOWER_LANES >> 32).astype(np.uint32)) + b),
    "perm_b32": ("u32", _permute_bytes),
    "alignbit_b32": ("u32", _align),
    "alignbyte_b32": ("u32", lambda a, b, c: _align(a, b, 8 * c)),
    "pack_b32_f16": ("f16", lambda a, b: as_bits(b).astype(np.uint32) << 16 | as_bits(a)),
    # Integers
    "add3_u32": ("u32", _of_three(operator.add)),
    "xad_u32": ("u32", lambda a, b, c: (a ^ b) + c),
    "lshl_add_u32": ("u32", lambda a, b, c: integers.shift_left(a, b) + c),
    "lshl_add_u64": ("u64 u32 u64", lambda a, b, c: integers.shift_left(a, b & 7) + c),
    "add_lshl_u32": ("u32", lambda a, b, c: integers.shift_left(a + b, c)),
    "mul_lo_u16": ("u16", operator.mul),
    "mul_lo_u32": ("u32", operator.mul),
    "mad_legacy_u16": ("u16", lambda a, b, c: a * b + c),
    "mad_u32_u16": ("u16 u16 u32", lambda a, b, c: a.astype(np.uint32) * b + c),
    "mad_i32_i16": ("i16 i16 i32", lambda a, b, c: a.astype(np.int32) * b + c),
    # Floats
    "div_fixup_f32": ("f32", _fix_up_quotient),
    "div_fixup_f16": ("f16", _fix_up_quotient),
    "rcp_iflag_f32": ("f32", _transcendental(np.reciprocal)),
    "sin_f32": ("f32", _transcendental(lambda turns: np.sin(2 * np.pi * turns))),
    "cos_f32": ("f32", _transcendental(lambda turns: np.cos(2 * np.pi * turns))),
    **{f"frexp_mant_{kind}": (kind, lambda a: np.frexp(a)[0]) for kind in ("f32", "f64")},
    **{f"frexp_exp_i32_{kind}": (kind, lambda a: np.frexp(a)[1]) for kind in ("f32", "f64")},
    "maximum3_f32": ("f32", _of_three(np.maximum)),
    "minimum3_f32": ("f32", _of_three(np.minimum)),
    **dict.fromkeys(("fmamk_f32", "fmaak_f32"), ("f32", fma)),  # their constant is printed in its place
    **dict.fromkeys(("dot2_f32_f16", "dot2c_f32_f16"), ("u32 u32 f32", _dot2(from_f16))),
    **dict.fromkeys(("dot2_f32_bf16", "dot2c_f32_bf16"), ("u32 u32 f32", _dot2(from_bf16))),
    # Conversions that no mode affects
    "cvt_f32_bf16": ("u32", from_bf16),
    "cvt_pk_bf16_f32": ("f32", lambda a, b: to_bf16(a) | to_bf16(b) << 16),
    **{f"cvt_f32_ubyte{n}": ("u32", lambda a, n=n: (a >> 8 * n & 255).astype(np.float32)) for n in range(4)},
    **{f"cvt_f32_{kind}": (kind, _cast_to("f32")) for kind in ("f16", "f64", "i32", "u32")},
    **{f"cvt_f64_{kind}": (kind, _cast_to("f64")) for kind in ("f32", "i32", "u32")},
    **{f"cvt_f16_{kind}": (kind, _cast_to("f16")) for kind in ("i16", "u16")},
    **{f"cvt_{kind}_{source}": (source, _truncate_to(kind)) for kind in ("i32", "u32") for source in ("f32", "f64")},
    **{f"cvt_{kind}_f16": ("f16", _truncate_to(kind)) for kind in ("i16", "u16")},
}
for _bits in (16, 32, 64):
    _count = "u16" if _bits == 16 else "u32"
    ELEMENTWISE |= {
        f"lshlrev_b{_bits}": (f"{_count} u{_bits}", lambda count, x: integers.shift_left(x, count)),
        f"lshrrev_b{_bits}": (f"{_count} u{_bits}", lambda count, x: integers.shift_right(x, count)),
        f"ashrrev_i{_bits}": (f"{_count} i{_bits}", lambda count, x: integers.shift_right(x, count)),
    }
for _kind in ("u16", "i16", "f16", "u32", "i32", "f32", "f64"):
    ELEMENTWISE |= {
        f"add_{_kind}": (_kind, operator.add),
        f"sub_{_kind}": (_kind, operator.sub),
        f"subrev_{_kind}": (_kind, lambda a, b: b - a),
        f"min_{_kind}": (_kind, np.fmin),
        f"max_{_kind}": (_kind, np.fmax),
        f"min3_{_kind}": (_kind, _of_three(np.fmin)),
        f"max3_{_kind}": (_kind, _of_three(np.fmax)),
        f"med3_{_kind}": (_kind, _median),
    }
for _sign in "ui":
    ELEMENTWISE |= {
        f"mad_{_sign}16": (f"{_sign}16", lambda a, b, c: a * b + c),
        f"mul_hi_{_sign}32": (f"{_sign}32", integers.high_product),
        f"mul_{_sign}32_{_sign}24": (f"{_sign}32", lambda a, b: _low_24(a) * _low_24(b)),
        f"mul_hi_{_sign}32_{_sign}24": (f"{_sign}32", lambda a, b: integers.high_product(_low_24(a), _low_24(b))),
        f"mad_{_sign}32_{_sign}24": (f"{_sign}32", lambda a, b, c: _low_24(a) * _low_24(b) + c),
    }
for _kind in ("f16", "f32", "f64"):
    ELEMENTWISE |= {
        f"mul_{_kind}": (_kind, operator.mul),
        f"fma_{_kind}": (_kind, fma),
        f"fmac_{_kind}": (_kind, fma),
        f"ldexp_{_kind}": (f"{_kind} {'i16' if _kind == 'f16' else 'i32'}", np.ldexp),
        f"floor_{_kind}": (_kind, np.floor),
        f"ceil_{_kind}": (_kind, np.ceil),
        f"trunc_{_kind}": (_kind, np.trunc),
        f"rndne_{_kind}": (_kind, np.rint),
    }
for _kind in ("f16", "f32"):
    ELEMENTWISE |= {
        f"exp_{_kind}": (_kind, _transcendental(np.exp2)),
        f"log_{_kind}": (_kind, _transcendental(np.log2)),
        f"rcp_{_kind}": (_kind, _transcendental(np.reciprocal)),
        f"sqrt_{_kind}": (_kind, _transcendental(np.sqrt)),
        f"rsq_{_kind}": (_kind, _transcendental(lambda x: 1 / np.sqrt(x))),
    }


def with_output_modifiers(instruction: Instruction, function: Function, is_float: bool) -> Function:
    gain = instruction.number("mul", 1) / instruction.number("div", 1)
    scaled = function if gain == 1 else lambda *sources: function(*sources) * gain
    if not instruction.flag("clamp"):
        return scaled
    return (lambda *sources: np.fmin(np.fmax(scaled(*sources), 0), 1)) if is_float else integers.saturated(function)


def _apply(function: Function, sources: list[Reader]) -> Reader:
    """Spelled out for each count of sources, since most instructions come through here."""
    match sources:
        case [a]:
            return lambda waves: function(a(waves))
        case [a, b]:
            return lambda waves: function(a(waves), b(waves))
    a, b, c = sources
    return lambda waves: function(a(waves), b(waves), c(waves))


def _elementwise(instruction: Instruction, kinds: str, function: Function) -> Run:
    target, *operands = instruction.operands
    sources, half = read_sources(instruction, kinds), None
    if "op_sel" in instruction.modifiers and kinds[1:3] == "16":  # the halves of the sources, then of the result
        selected, names = instruction.digits("op_sel"), kinds.split()
        for position, operand in enumerate(operands):
            if selected[position]:
                sources[position] = read_vector(operand, names[min(position, len(names) - 1)], "WORD_1")
        half = "WORD_1" if selected[len(operands)] else None
    if instruction.opcode.startswith(("v_fmac", "v_dot2c")):
        sources.append(read_vector(target, kinds.split()[-1]))
    function = with_output_modifiers(instruction, function, is_float="f" in kinds or "cvt_f" in instruction.opcode)
    write = write_vector(instruction, half)
    if "row_mask" in instruction.modifiers:
        return with_dpp(instruction, function, sources, write)
    compute = _apply(function, sources)
    return lambda waves: write(waves, compute(waves))


@decodes(f"v_{any_of(ELEMENTWISE)}")
def _from_table(instruction: Instruction, name: str) -> Run:
    return _elementwise(instruction, *ELEMENTWISE[name])


@decodes(r"v_bitop3_b(16|32)")
def _truth_table(instruction: Instruction, bits: str) -> Run:
    """Bit 4a + 2b + c of the table is the result for the source bits a, b and c."""
    table = instruction.number("bitop3")
    terms = [term for term in range(8) if table >> term & 1]

    def function(a: Array, b: Array, c: Array) -> Array:
        either = (~a, a), (~b, b), (~c, c)
        products = (either[0][term >> 2] & either[1][term >> 1 & 1] & either[2][term & 1] for term in terms)
        return functools.reduce(operator.or_, products, a & 0)

    return _elementwise(instruction, f"u{bits}", function)


def _is_in_class(x: Array, classes: Array) -> Array:
    """The bits are signalling and quiet NaN, then -infinity, -normal, -denormal, -0 and their mirror image."""
    limits = np.finfo(x.dtype)
    size = (x != 0).astype(np.uint32) + (np.abs(x) >= limits.smallest_normal) + np.isinf(x)
    position = np.where(np.isnan(x), as_bits(x) >> limits.nmant - 1 & 1, np.where(np.signbit(x), 5 - size, 6 + size))
    return classes >> position & 1 == 1


@decodes(rf"v_cmp(x?)_(n(?!e_))?{any_of([*integers.COMPARISONS, 'class'])}_([iuf](?:16|32|64))")
def _compare(instruction: Instruction, sets_exec: str, is_negated: str | None, relation: str, kind: str) -> Run:
    test = _is_in_class if relation == "class" else integers.COMPARISONS[relation]
    compute = _apply(test, read_sources(instruction, f"{kind} u32" if relation == "class" else kind))
    target = instruction.operands[0].first

    def run(waves: Cohort) -> None:
        flags = ~compute(waves) if is_negated else compute(waves)
        waves.set_mask(target, flags)
        if sets_exec:
            waves.set_mask(EXEC, flags)

    return run


def _with_flag(instruction: Instruction, kinds: str, function: Callable[..., tuple[Array, Array]]) -> Run:
    """An instruction whose second operand receives a flag from each lane."""
    sources, write = read_sources(instruction, kinds, first=2), write_vector(instruction)
    flag_target = instruction.operands[1].first

    def run(waves: Cohort) -> None:
        result, flags = function(*[read(waves) for read in sources])
        write(waves, result)
        waves.set_mask(flag_target, flags)

    return run


@decodes(r"v_(add|sub)[cb]?(rev)?_co_u32")
def _with_carry(instruction: Instruction, name: str, is_reversed: str | None) -> Run:
    def function(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
        a, b = (b, a) if is_reversed else (a, b)
        exact = a.astype(np.int64) + b + carry if name == "add" else a.astype(np.int64) - b - carry
        return exact.astype(np.uint32), exact >> 32 != 0

    return _with_flag(instruction, "u32 u32 mask", function)


@decodes(r"v_mad_([ui])64_[ui]32")
def _wide_multiply_add(instruction: Instruction, sign: str) -> Run:
    def function(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
        product = integers.widened(a) * b
        result = product + c
        return result, (as_bits(result) < as_bits(c)) ^ (product < 0) ^ (c < 0)  # bit 64 of the exact sum

    return _with_flag(instruction, f"{sign}32 {sign}32 {sign}64", function)


@decodes(r"v_div_scale_f32")
def _scale_for_division(instruction: Instruction) -> Run:
    """Keeps the steps of a division clear of denormals. The flag tells v_div_fmas to undo it."""

    def function(x: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
        up, down, exact = np.ldexp(x, 64), np.ldexp(x, -64), denominator.astype(np.float64)
        is_huge, quotient_is_tiny = _is_denormal(1 / exact), _is_denormal(numerator / exact)
        cases = [
            ((numerator == 0) | (denominator == 0), x * np.nan, False),
            (exponent_of(numerator) - exponent_of(denominator) >= 96, np.where(x == denominator, up, x), True),
            (_is_denormal(denominator), up, False),
            (is_huge & quotient_is_tiny, np.where(x == denominator, down, x), True),
            (is_huge, down, False),
            (quotient_is_tiny, np.where(x == numerator, up, x), True),
            (exponent_of(numerator) <= 23, up, False),
        ]
        conditions, results, flags = zip(*cases, strict=True)
        return np.select(conditions, results, x), np.select(conditions, flags, False)

    return _with_flag(instruction, "f32", function)


@decodes(r"v_div_fmas_f32")
def _last_step_of_division(instruction: Instruction) -> Run:
    sources, write = read_sources(instruction, "f32"), write_vector(instruction)

    def run(waves: Cohort) -> None:
        a, b, c = (read(waves) for read in sources)
        gain = np.where(waves.mask(VCC), np.where(exponent_of(c) > 127, 2.0**64, 2.0**-64), 1)
        write(waves, ((a.astype(np.float64) * b + c) * gain).astype(np.float32))

    return run
