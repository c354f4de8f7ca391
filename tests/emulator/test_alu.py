"""Scalar and vector arithmetic, against Python's integers and floats one lane at a time."""

import math
import operator

import numpy as np
import pytest
from snippets import WAVES, Waves

from mixed_mla_cli.emulator.assembly import EXEC, VCC

EDGES = [0, 1, 2, 15, 16, 31, 32, 33, 63, 0x7FFF, 0x8000, 0xFFFF, 0x800000, 2**31 - 1, 2**31, 2**32 - 1]
ALL = 2**64 - 1


def signed(x, bits=32):
    x %= 2**bits
    return x - 2**bits if x >> bits - 1 else x


def integers(registers, seed=0):
    """Half are edge cases."""
    random = np.random.default_rng(seed)
    size = registers, WAVES, 64
    return np.where(random.random(size) < 0.5, random.choice(EDGES, size), random.integers(0, 2**32, size))


def per_lane(function, *sources):
    return [function(*values) for values in zip(*(source.ravel().tolist() for source in sources), strict=True)]


def flags_of(masks):
    return [bool(mask >> lane & 1) for mask in masks for lane in range(64)]


def permuted(a, b, selectors):
    data = (a << 32 | b).to_bytes(8, "little")
    choices = [*data, *(255 * (data[n] >> 7) for n in (1, 3, 5, 7)), 0]
    return sum((choices[s] if s <= 12 else 255) << 8 * n for n, s in enumerate(selectors.to_bytes(4, "little")))


def halves(low, high):
    return low % 2**16 | high << 16


INTEGER_CASES = {
    "v_mov_b32_e32 v0, -3": lambda a, b, c: -3,
    "v_mov_b32_e32 v0, 0.5": lambda a, b, c: 0x3F000000,
    "v_not_b32_e32 v0, v1": lambda a, b, c: ~a,
    "v_and_b32_e32 v0, 0xff00, v1": lambda a, b, c: a & 0xFF00,
    "v_xnor_b32_e32 v0, v1, v2": lambda a, b, c: ~(a ^ b),
    "v_or3_b32 v0, v1, v2, v3": lambda a, b, c: a | b | c,
    "v_and_or_b32 v0, v1, v2, v3": lambda a, b, c: a & b | c,
    "v_bitop3_b32 v0, v1, v2, v3 bitop3:0xde": lambda a, b, c: b | a ^ c,
    "v_bitop3_b16 v0, v1, v2, v3 bitop3:0x70": lambda a, b, c: a & ~(b & c) & 0xFFFF,
    "v_bfi_b32 v0, v1, v2, v3": lambda a, b, c: a & b | ~a & c,
    "v_bfm_b32 v0, v1, v2": lambda a, b, c: 2 ** (a % 32) - 1 << b % 32,
    "v_bfe_u32 v0, v1, v2, v3": lambda a, b, c: (a >> b % 32) % 2 ** (c % 32),
    "v_bfe_i32 v0, v1, v2, v3": lambda a, b, c: signed(signed(a) >> b % 32, c % 32) if c % 32 else 0,
    "v_bfrev_b32_e32 v0, v1": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "v_bcnt_u32_b32 v0, v1, v2": lambda a, b, c: a.bit_count() + b,
    "v_ffbh_u32_e32 v0, v1": lambda a, b, c: f"{a:032b}".find("1"),
    "v_ffbh_i32_e32 v0, v1": lambda a, b, c: f"{a:032b}".find("0" if a >> 31 else "1"),
    "v_ffbl_b32_e32 v0, v1": lambda a, b, c: f"{a:032b}"[::-1].find("1"),
    "v_perm_b32 v0, v1, v2, v3": permuted,
    "v_and_b32_e32 v4, 0xf0f0f0f, v3; v_perm_b32 v0, v1, v2, v4": lambda a, b, c: permuted(a, b, c & 0x0F0F0F0F),
    "s_mov_b32 s0, 0xc090502; v_perm_b32 v0, v1, v2, s0": lambda a, b, c: permuted(a, b, 0x0C090502),
    "v_alignbit_b32 v0, v1, v2, v3": lambda a, b, c: (a << 32 | b) >> c % 32,
    "v_alignbyte_b32 v0, v1, v2, v3": lambda a, b, c: (a << 32 | b) >> c % 4 * 8,
    "v_lshlrev_b32_e32 v0, v1, v2": lambda a, b, c: b << a % 32,
    "v_lshrrev_b32_e32 v0, v1, v2": lambda a, b, c: b >> a % 32,
    "v_ashrrev_i32_e32 v0, v1, v2": lambda a, b, c: signed(b) >> a % 32,
    "v_lshlrev_b16_e32 v0, v1, v2": lambda a, b, c: (b << a % 16) % 2**16,
    "v_ashrrev_i16_e32 v0, v1, v2": lambda a, b, c: (signed(b, 16) >> a % 16) % 2**16,
    "v_lshl_or_b32 v0, v1, v2, v3": lambda a, b, c: a << b % 32 | c,
    "v_lshl_add_u32 v0, v1, v2, v3": lambda a, b, c: (a << b % 32) + c,
    "v_add_lshl_u32 v0, v1, v2, v3": lambda a, b, c: a + b << c % 32,
    "v_xad_u32 v0, v1, v2, v3": lambda a, b, c: (a ^ b) + c,
    "v_add3_u32 v0, v1, v2, v3": lambda a, b, c: a + b + c,
    "v_subrev_u32_e32 v0, v1, v2": lambda a, b, c: b - a,
    "v_sub_u32_e64 v0, v1, v2 clamp": lambda a, b, c: max(a - b, 0),
    "v_add_i32 v0, v1, v2 clamp": lambda a, b, c: min(max(signed(a) + signed(b), -(2**31)), 2**31 - 1),
    "v_sub_u16_e32 v0, v1, v2": lambda a, b, c: (a - b) % 2**16,
    "v_mul_lo_u32 v0, v1, v2": lambda a, b, c: a * b,
    "v_mul_hi_u32 v0, v1, v2": lambda a, b, c: a * b >> 32,
    "v_mul_hi_i32 v0, v1, v2": lambda a, b, c: signed(a) * signed(b) >> 32,
    "v_mul_u32_u24_e32 v0, v1, v2": lambda a, b, c: a % 2**24 * (b % 2**24),
    "v_mul_hi_i32_i24_e32 v0, v1, v2": lambda a, b, c: signed(a, 24) * signed(b, 24) >> 32,
    "v_mad_i32_i24 v0, v1, v2, v3": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
    "v_mad_legacy_u16 v0, v1, v2, v3": lambda a, b, c: (a * b + c) % 2**16,
    "v_mad_u32_u16 v0, v1, v2, v3 op_sel:[1,0,0,0]": lambda a, b, c: (a >> 16) * (b % 2**16) + c,
    "v_mov_b32_e32 v0, v3; v_mad_u16 v0, v1, v2, 1 op_sel:[0,1,0,1]": lambda a, b, c: halves(c, a * (b >> 16) + 1),
    "v_min_u32_e32 v0, v1, v2": lambda a, b, c: min(a, b),
    "v_max3_i32 v0, v1, v2, v3": lambda a, b, c: max(map(signed, (a, b, c))),
    "v_med3_i32 v0, v1, v2, v3": lambda a, b, c: sorted(map(signed, (a, b, c)))[1],
    "v_pk_add_u16 v0, v1, v2": lambda a, b, c: halves(a + b, (a >> 16) + (b >> 16)),
    "v_pk_lshlrev_b16 v0, 3, v2 op_sel_hi:[0,1]": lambda a, b, c: halves(b << 3, b >> 16 << 3),
    "v_pk_max_i16 v0, v1, v2 op_sel:[1,0] op_sel_hi:[0,1]": lambda a, b, c: halves(
        max(signed(a >> 16, 16), signed(b, 16)), max(signed(a, 16), signed(b >> 16, 16))
    ),
    "v_add_u32_sdwa v0, sext(v1), v2 dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:BYTE_2 src1_sel:WORD_1": (
        lambda a, b, c: signed(a >> 16, 8) + (b >> 16)
    ),
    "v_or_b32_sdwa v0, v1, v2 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_0 src1_sel:DWORD": (
        lambda a, b, c: (a % 256 | b) << 16
    ),
    "v_mov_b32_e32 v0, v3; v_mov_b32_sdwa v0, v1 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_3": (
        lambda a, b, c: c & ~0xFF00 | a >> 24 << 8
    ),
    "v_cmp_lt_u32_e32 vcc, v1, v2; v_cndmask_b32_e64 v0, v3, -v1, vcc": lambda a, b, c: a ^ 2**31 if a < b else c,
    "v_accvgpr_write_b32 a1, v2; v_accvgpr_mov_b32 a2, a1; v_accvgpr_read_b32 v0, a2": lambda a, b, c: b,
    "s_mov_b32 s0, 2; s_set_gpr_idx_on s0, gpr_idx(SRC0); v_mov_b32_e32 v4, v1; s_set_gpr_idx_off;"
    "v_sub_u32_e32 v0, v4, v1": lambda a, b, c: c - a,
}


@pytest.mark.parametrize("assembly", INTEGER_CASES)
def test_integer_results(assembly):
    waves, sources = Waves(), integers(3)
    waves.v[1:4] = sources
    expected = [value % 2**32 for value in per_lane(INTEGER_CASES[assembly], *sources)]
    assert waves.run(assembly).v[0].ravel().tolist() == expected


# a is v[2:3] and b is v[4:5]. Each gives v[0:1], and the flag in VCC if it sets one.
WIDE_CASES = {
    "v_mov_b64_e32 v[0:1], -2": lambda a, b: (-2,),
    "v_lshlrev_b64 v[0:1], v2, v[4:5]": lambda a, b: (b << a % 64,),
    "v_ashrrev_i64 v[0:1], v2, v[4:5]": lambda a, b: (signed(b, 64) >> a % 64,),
    "v_lshl_add_u64 v[0:1], v[2:3], 3, v[4:5]": lambda a, b: (8 * a + b,),
    "v_pk_mov_b32 v[0:1], v[2:3], v[4:5] op_sel:[1,0]": lambda a, b: (a >> 32 | b << 32,),
    "v_mad_u64_u32 v[0:1], vcc, v2, v3, v[4:5]": lambda a, b: (total := a % 2**32 * (a >> 32) + b, total > ALL),
    "v_mad_i64_i32 v[0:1], vcc, v2, v3, v[4:5]": lambda a, b: (
        total := signed(a) * signed(a >> 32) + signed(b, 64),
        total < 0,
    ),
    "v_add_co_u32_e32 v0, vcc, v2, v4; v_addc_co_u32_e32 v1, vcc, v3, v5, vcc": lambda a, b: (a + b, a + b > ALL),
    "v_sub_co_u32_e32 v0, vcc, v2, v4; v_subb_co_u32_e32 v1, vcc, v3, v5, vcc": lambda a, b: (a - b, a < b),
    "v_subrev_co_u32_e32 v0, vcc, v2, v4; v_subbrev_co_u32_e32 v1, vcc, v3, v5, vcc": lambda a, b: (b - a, b < a),
    "v_mov_b64_e32 v[0:1], 0; v_cmp_le_i64_e32 vcc, v[2:3], v[4:5]": lambda a, b: (0, signed(a, 64) <= signed(b, 64)),
    "v_mov_b64_e32 v[0:1], 0; v_cmp_gt_i16_e32 vcc, v2, v4": lambda a, b: (0, signed(a, 16) > signed(b, 16)),
    "v_mov_b64_e32 v[0:1], 0; v_cmp_ne_u32_e32 vcc, v2, v4": lambda a, b: (0, a % 2**32 != b % 2**32),
}


@pytest.mark.parametrize("assembly", WIDE_CASES)
def test_wide_results_and_flags(assembly):
    waves, words = Waves(), integers(4)
    waves.v[2:6] = words
    cases = per_lane(lambda a0, a1, b0, b1: WIDE_CASES[assembly](a0 | a1 << 32, b0 | b1 << 32), *words)
    waves.run(assembly)
    assert per_lane(lambda low, high: low | high << 32, *waves.v[:2]) == [case[0] % 2**64 for case in cases]
    assert flags_of(waves.pair(VCC)) == [case[1] if len(case) > 1 else True for case in cases]


def floats(waves, first, count, dtype=np.float32):
    values = np.random.default_rng(1).normal(0, 3, (count, WAVES, 64)).astype(dtype)
    waves.v[first : first + count] = values.view(f"u{values.itemsize}")
    return values.astype(np.float64)


FLOAT_CASES = {
    "v_add_f32_e64 v0, -|v1|, 0.5": lambda a, b, c: 0.5 - abs(a),
    "v_subrev_f32_e32 v0, v1, v2": lambda a, b, c: b - a,
    "v_mul_f32_e64 v0, v1, v2 div:2": lambda a, b, c: a * b / 2,
    "v_mul_f32_e64 v0, v1, v2 clamp": lambda a, b, c: min(max(a * b, 0), 1),
    "v_fma_f32 v0, v1, -v2, v3": lambda a, b, c: c - a * b,
    "v_mov_b32_e32 v0, v3; v_fmac_f32_e32 v0, v1, v2": lambda a, b, c: a * b + c,
    "v_fmamk_f32 v0, v1, 0x40400000, v2": lambda a, b, c: 3 * a + b,
    "v_fmaak_f32 v0, v1, v2, 0x40400000": lambda a, b, c: a * b + 3,
    "v_max_f32_e32 v0, 0x7fc00000, v1": lambda a, b, c: a,
    "v_mov_b32_e32 v4, 0x7fc00000; v_maximum3_f32 v0, v1, v4, v2": lambda a, b, c: math.nan,
    "v_min3_f32 v0, v1, v2, v3": min,
    "v_med3_f32 v0, v1, v2, v3": lambda a, b, c: sorted((a, b, c))[1],
    "v_exp_f32_e32 v0, v1": lambda a, b, c: 2**a,
    "v_exp_f32_e32 v0, 0xc3020000": lambda a, b, c: 0,  # 2 ** -130 is flushed
    "v_log_f32_e64 v0, |v1|": lambda a, b, c: math.log2(abs(a)),
    "v_rcp_f32_e32 v0, v1": lambda a, b, c: 1 / a,
    "v_rsq_f32_e64 v0, |v1|": lambda a, b, c: abs(a) ** -0.5,
    "v_sin_f32_e32 v0, v1": lambda a, b, c: math.sin(math.tau * a),
    "v_ldexp_f32 v0, v1, -5": lambda a, b, c: a / 32,
    "v_floor_f32_e32 v0, v1": lambda a, b, c: math.floor(a),
    "v_rndne_f32_e32 v0, 0x40200000": lambda a, b, c: 2,
    "v_frexp_mant_f32_e32 v0, v1": lambda a, b, c: math.frexp(a)[0],
    "v_cvt_i32_f32_e32 v4, v1; v_cvt_f32_i32_e32 v0, v4": lambda a, b, c: int(a),
    "v_cvt_u32_f32_e32 v4, v1; v_cvt_f32_u32_e32 v0, v4": lambda a, b, c: max(int(a), 0),
    "v_cvt_f32_ubyte1_e32 v0, 0x12345678": lambda a, b, c: 0x56,
    "v_cvt_f64_f32_e32 v[4:5], v1; v_fma_f64 v[4:5], v[4:5], 2.0, 1.0; v_cvt_f32_f64_e32 v0, v[4:5]": (
        lambda a, b, c: 2 * a + 1
    ),
    "v_pk_fma_f32 v[0:1], v[2:3], v[2:3], 1.0 op_sel:[0,1,0] neg_lo:[1,0,0]": lambda a, b, c: 1 - b * c,
    "v_pk_add_f32 v[4:5], v[2:3], v[0:1] op_sel_hi:[0,1] neg_hi:[0,1]; v_mov_b32_e32 v0, v5": lambda a, b, c: b - a,
    "v_mov_b32_e32 v4, 0x4200c000; v_fma_mix_f32 v0, v4, v1, v4 op_sel:[1,0,0] op_sel_hi:[1,0,1]": (
        lambda a, b, c: 3 * a - 2
    ),
    "v_mov_b32_e32 v4, 0x4040c000; v_dot2_f32_bf16 v0, v4, v4, v1": lambda a, b, c: 13 + a,
}


@pytest.mark.parametrize("assembly", FLOAT_CASES)
def test_float_results(assembly):
    waves = Waves()
    expected = np.float32(per_lane(FLOAT_CASES[assembly], *floats(waves, 1, 3)))
    np.testing.assert_array_max_ulp(waves.run(assembly).v[0].view(np.float32).ravel(), expected, 0)


def test_half_precision_takes_inline_constants_as_halves():
    waves = Waves()
    a, b = floats(waves, 1, 2, np.float16)
    waves.run("v_fma_f16 v0, v1, -v2, 0.5")
    assert (waves.v[0].astype(np.uint16).view(np.float16) == (0.5 - a * b).astype(np.float16)).all()


SPECIALS = np.float32([-np.inf, -1.5, -1e-40, -0.0, 0.0, 1e-40, 2.5, np.inf])  # in the order of the classes


@pytest.mark.parametrize(
    ("relation", "holds"),
    [
        ("lt", operator.lt),
        ("neq", operator.ne),
        ("lg", lambda a, b: a < b or a > b),
        ("nge", lambda a, b: not a >= b),
        ("u", lambda a, b: math.isnan(a) or math.isnan(b)),
    ],
)
def test_float_comparisons_with_nan(relation, holds):
    waves, values = Waves(), np.random.default_rng(0).choice(np.append(SPECIALS, np.float32("nan")), (2, WAVES, 64))
    waves.v[1:3] = values.view(np.uint32)
    assert flags_of(waves.run(f"v_cmp_{relation}_f32_e64 s[0:1], v1, v2").pair(0)) == per_lane(holds, *values)


def test_float_classes():
    for position in range(9):
        waves = Waves()
        waves.v[1], waves.v[2] = np.resize(np.append(np.float32("nan"), SPECIALS), 64).view(np.uint32), 2 << position
        waves.run("v_cmp_class_f32_e32 vcc, v1, v2")
        assert waves.pair(VCC)[0] % 2**9 == 1 << position


def test_the_division_sequence_rounds_correctly_over_the_whole_range():
    random = np.random.default_rng(0)
    for _ in range(8):
        waves = Waves()
        bits = random.integers(0, 2**32, (2, WAVES, 64)).astype(np.uint32)
        bits[:, 0] = np.stack(np.meshgrid(SPECIALS, SPECIALS)).reshape(2, 64).view(np.uint32)
        waves.v[1:3] = bits
        waves.run("""v_div_scale_f32 v3, s[0:1], v2, v2, v1; v_rcp_f32_e32 v4, v3; v_div_scale_f32 v5, vcc, v1, v2, v1
            v_fma_f32 v6, -v3, v4, 1.0; v_fmac_f32_e32 v4, v6, v4; v_mul_f32_e32 v6, v5, v4; v_fma_f32 v7, -v3, v6, v5
            v_fmac_f32_e32 v6, v7, v4; v_fma_f32 v3, -v3, v6, v5; v_div_fmas_f32 v3, v3, v4, v6
            v_div_fixup_f32 v0, v3, v2, v1""")
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(waves.v[0].view(np.float32), np.divide(*bits.view(np.float32)))


def test_inactive_lanes_keep_their_registers_and_compare_false():
    waves = Waves()
    waves.set_exec([0b0110, ALL, 0])
    waves.v[0] = 7
    waves.run("v_mbcnt_lo_u32_b32 v0, exec_lo, 0; v_mbcnt_hi_u32_b32 v0, exec_hi, v0; v_cmp_gt_u32_e32 vcc, 8, v0")
    assert waves.v[0].tolist() == [[7, 0, 1, *[7] * 61], list(range(64)), [7] * 64]
    assert waves.pair(VCC) == [0b0110, 0xFF, 0]


def fits(x):
    return x == signed(x)


# a is s[2:3] and b is s[4:5]; x and y are their low halves. Each gives s0 or s[0:1], and SCC.
SCALAR_CASES = {
    "s_add_u32 s0, s2, s4": lambda x, y, **_: (x + y, x + y >= 2**32),
    "s_addc_u32 s0, s2, s4": lambda x, y, scc, **_: (x + y + scc, x + y + scc >= 2**32),
    "s_subb_u32 s0, s2, s4": lambda x, y, scc, **_: (x - y - scc, y + scc > x),
    "s_add_i32 s0, s2, s4": lambda x, y, **_: (x + y, not fits(signed(x) + signed(y))),
    "s_sub_i32 s0, s2, s4": lambda x, y, **_: (x - y, not fits(signed(x) - signed(y))),
    "s_mov_b32 s0, s2; s_addk_i32 s0, 0xff80": lambda x, **_: (x - 128, not fits(signed(x) - 128)),
    "s_mov_b32 s0, s2; s_mulk_i32 s0, 0xfffd": lambda x, scc, **_: (-3 * x, scc),
    "s_movk_i32 s0, 0x8001": lambda scc, **_: (-32767, scc),
    "s_mul_hi_i32 s0, s2, s4": lambda x, y, scc, **_: (signed(x) * signed(y) >> 32, scc),
    "s_lshl2_add_u32 s0, s2, s4": lambda x, y, **_: (4 * x + y, 4 * x + y >= 2**32),
    "s_min_i32 s0, s2, s4": lambda x, y, **_: (min(signed(x), signed(y)), signed(x) < signed(y)),
    "s_abs_i32 s0, s2": lambda x, **_: (abs(signed(x)), x != 0),
    "s_cselect_b64 s[0:1], -1, s[4:5]": lambda b, scc, **_: (ALL if scc else b, scc),
    "s_andn2_b64 s[0:1], s[2:3], s[4:5]": lambda a, b, **_: (a & ~b, a & ~b != 0),
    "s_orn2_b32 s0, s2, s4": lambda x, y, **_: (x | ~y, (x | ~y) % 2**32 != 0),
    "s_lshl_b64 s[0:1], s[2:3], s4": lambda a, y, **_: (a << y % 64, (a << y % 64) % 2**64 != 0),
    "s_ashr_i32 s0, s2, s4": lambda x, y, **_: (signed(x) >> y % 32, signed(x) >> y % 32 != 0),
    "s_bfe_u32 s0, s2, 0x50003": lambda x, **_: (x // 8 % 32, x // 8 % 32 != 0),
    "s_bfe_i64 s[0:1], s[2:3], 0x200000": lambda x, **_: (signed(x), x != 0),
    "s_bcnt1_i32_b64 s0, s[2:3]": lambda a, **_: (a.bit_count(), a != 0),
    "s_ff1_i32_b64 s0, s[2:3]": lambda a, scc, **_: (f"{a:064b}"[::-1].find("1"), scc),
    "s_flbit_i32_b32 s0, s2": lambda x, scc, **_: (f"{x:032b}".find("1"), scc),
    "s_mov_b32 s0, s2; s_bitset1_b32 s0, s4": lambda x, y, scc, **_: (x | 1 << y % 32, scc),
    "s_sext_i32_i8 s0, s2": lambda x, scc, **_: (signed(x, 8), scc),
    "s_pack_ll_b32_b16 s0, s2, s4": lambda x, y, scc, **_: (halves(x, y), scc),
    "s_cmp_lt_i32 s2, s4": lambda x, y, **_: (-1, signed(x) < signed(y)),
    "s_cmp_lg_u64 s[2:3], 0": lambda a, **_: (-1, a != 0),
    "s_cmpk_gt_i32 s2, 0x8000": lambda x, **_: (-1, signed(x) > -32768),
    "s_cmpk_gt_u32 s2, 0x8000": lambda x, **_: (-1, x > 32768),
    "s_bitcmp0_b32 s2, s4": lambda x, y, **_: (-1, not x >> y % 32 & 1),
}


@pytest.mark.parametrize("assembly", SCALAR_CASES)
def test_scalar_results(assembly):
    waves, modulus = Waves(), 2**64 if "s[0:1]" in assembly else 2**32
    for words in integers(5).transpose(2, 0, 1):
        waves.s[2:6], waves.scc[:] = words[:4], words[4] % 2
        named = zip(waves.pair(2), waves.pair(4), waves.scc.tolist(), strict=True)
        cases = [SCALAR_CASES[assembly](a=a, b=b, x=a % 2**32, y=b % 2**32, scc=scc) for a, b, scc in named]
        waves.run(assembly)
        results = zip(waves.pair(0), waves.scc.tolist(), strict=True)
        assert [(value % modulus, scc) for value, scc in results] == [(value % modulus, scc) for value, scc in cases]


def test_saving_exec():
    waves = Waves()
    waves.set_exec([0b1100, 0b1100, ALL])
    waves.set_pair(0, [0b1010, 0b0011, 1])
    waves.run("s_and_saveexec_b64 s[0:1], s[0:1]")
    assert (waves.pair(0), waves.pair(EXEC)) == ([0b1100, 0b1100, ALL], [0b1000, 0, 1])
    assert waves.scc.tolist() == [True, False, True]
