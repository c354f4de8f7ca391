"""Instructions that move data: between lanes, and to and from LDS, global memory and scratch."""

import numpy as np
import pytest
from snippets import LANE, WAVES, Waves

from mixed_mla_cli.emulator.assembly import M0

OLD = 999
EVERY = "row_mask:0xf bank_mask:0xf"

# What lane i of v0 holds afterwards, when v1 is the lane's number and v0 was OLD.
LANE_CASES = {
    f"v_mov_b32_dpp v0, v1 quad_perm:[2,3,0,1] {EVERY}": lambda i: i ^ 2,
    f"v_mov_b32_dpp v0, v1 row_shr:3 {EVERY}": lambda i: i - 3 if i % 16 >= 3 else OLD,
    f"v_mov_b32_dpp v0, v1 row_shl:3 {EVERY} bound_ctrl:1": lambda i: i + 3 if i % 16 < 13 else 0,
    f"v_mov_b32_dpp v0, v1 row_ror:4 {EVERY}": lambda i: i - 4 if i % 16 >= 4 else i + 12,
    f"v_mov_b32_dpp v0, v1 row_half_mirror {EVERY}": lambda i: i // 8 * 8 + 7 - i % 8,
    f"v_mov_b32_dpp v0, v1 row_newbcast:5 {EVERY}": lambda i: i // 16 * 16 + 5,
    f"v_mov_b32_dpp v0, v1 wave_shr:1 {EVERY}": lambda i: i - 1 if i else OLD,
    "v_mov_b32_dpp v0, v1 row_shr:4 row_mask:0xf bank_mask:0xa": lambda i: i - 4 if i % 8 >= 4 else OLD,
    "v_add_u32_dpp v0, v1, v1 row_bcast:15 row_mask:0xa bank_mask:0xf": lambda i: (
        i + i // 16 * 16 - 1 if i // 16 % 2 else OLD
    ),
    f"v_mov_b32_dpp v0, v1 row_bcast:31 {EVERY}": lambda i: 31 if i >= 32 else OLD,
    f"s_mov_b64 exec, 6; v_mov_b32_dpp v0, v1 row_shr:1 {EVERY}": lambda i: 1 if i == 2 else OLD,
    "v_permlane16_swap_b32_e32 v0, v1": lambda i: i - 16 if i // 16 % 2 else OLD,
    "v_permlane32_swap_b32_e32 v1, v0": lambda i: i + 32 if i < 32 else OLD,
    "v_swap_b32 v1, v0": lambda i: i,
    "v_readlane_b32 s0, v1, 41; v_writelane_b32 v0, s0, 3": lambda i: 41 if i == 3 else OLD,
    "s_mov_b64 exec, 48; v_readfirstlane_b32 s0, v1; v_mov_b32_e32 v0, s0": lambda i: 4 if i in (4, 5) else OLD,
    "ds_swizzle_b32 v0, v1 offset:swizzle(SWAP,16)": lambda i: i ^ 16,
    "ds_swizzle_b32 v0, v1 offset:swizzle(BROADCAST,8,3)": lambda i: i // 8 * 8 + 3,
    'ds_swizzle_b32 v0, v1 offset:swizzle(BITMASK_PERM,"01pip")': lambda i: i & 0b100111 ^ 0b01010,
    "v_mul_u32_u24_e32 v2, 12, v1; ds_bpermute_b32 v0, v2, v1 offset:4": lambda i: (3 * i + 1) % 64,
    "v_lshlrev_b32_e32 v2, 2, v1; ds_permute_b32 v0, v2, v1 offset:8": lambda i: (i - 2) % 64,
}


@pytest.mark.parametrize("assembly", LANE_CASES)
def test_between_lanes(assembly):
    waves = Waves()
    waves.v[0], waves.v[1] = OLD, LANE
    assert waves.run(assembly).v[0].tolist() == [list(map(LANE_CASES[assembly], range(64)))] * WAVES


def random_bytes(*size):
    return np.random.default_rng(0).integers(0, 256, size).astype(np.uint8)


def lane_bytes(waves, first, count):
    """(waves, 64, bytes)."""
    return np.stack(waves.v[first : first + count], -1).view(np.uint8)


@pytest.mark.parametrize(
    ("assembly", "offsets"),
    [
        ("ds_read_b32 v4, v0 offset:6", range(6, 10)),
        ("ds_read_b96 v[4:6], v0", range(12)),
        ("ds_read_b128 v[4:7], v0 offset:16", range(16, 32)),
        ("ds_read2_b32 v[4:5], v0 offset0:3 offset1:1", [*range(12, 16), *range(4, 8)]),
        ("ds_read2st64_b64 v[4:7], v0 offset1:2", [*range(8), *range(1024, 1032)]),
    ],
)
def test_lds_reads(assembly, offsets):
    waves = Waves()
    waves.lds[:], waves.v[0] = random_bytes(WAVES, 4096), 32 * LANE[::-1]
    got = lane_bytes(waves.run(assembly), 4, len(offsets) // 4)
    np.testing.assert_array_equal(got, waves.lds[:, 32 * LANE[::-1, None] + offsets])


def test_narrow_lds_accesses_extend_and_select():
    waves = Waves()
    waves.v[0], waves.v[1] = 4 * LANE, 0x80F1_7F02
    waves.run("""ds_write_b16_d16_hi v0, v1; ds_write_b8 v0, v1 offset:2; ds_write_b8_d16_hi v0, v1 offset:3
        ds_read_b32 v2, v0; ds_read_i16 v3, v0; ds_read_u8 v4, v0 offset:1; ds_read_u16_d16_hi v5, v0""")
    assert waves.v[2:6, 1, 9].tolist() == [0xF102_80F1, 0xFFFF_80F1, 0x80, 0x80F1_0000]


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_transposing_read_gives_each_lane_a_column(bits):
    """Each 16 lanes read a matrix of 16 columns whose rows lie end to end."""
    waves = Waves()
    waves.lds[:], waves.v[0] = random_bytes(WAVES, 4096), 8 * LANE

    def numbers(data):
        whole = int.from_bytes(data.tobytes(), "little")
        return [whole >> shift & 2**bits - 1 for shift in range(0, 8 * data.size, bits)]

    got = lane_bytes(waves.run(f"ds_read_b64_tr_b{bits} v[2:3], v0"), 2, 2)
    for lane in range(64):
        assert numbers(got[2, lane]) == numbers(waves.lds[2, lane // 16 * 128 :][:128])[lane % 16 :: 16]


def over(data, records=0):
    """Waves with `data` at s[0:1], which is also the start of a buffer resource."""
    waves = Waves(data)
    waves.set_pair(0, data.ctypes.data)
    waves.s[2], waves.s[3] = records, 0x27000
    return waves


def test_the_three_ways_to_address_memory_agree():
    data = random_bytes(4096)
    waves = over(data, records=4096)
    waves.v[0], waves.v[1], waves.s[4] = 17 * LANE + 20, 0, 3
    waves.run("""global_load_dwordx3 v[4:6], v0, s[0:1] offset:7
        buffer_load_dwordx3 v[8:10], v0, s[0:3], s4 offen offset:4
        v_lshl_add_u64 v[2:3], s[0:1], 0, v[0:1]; global_load_dwordx3 v[12:14], v[2:3], off offset:7 nt
        global_load_sbyte v16, v[2:3], off offset:-20; s_load_dwordx2 s[6:7], s[0:1], 0x10""")
    for first in (4, 8, 12):
        assert (lane_bytes(waves, first, 3) == data[17 * LANE[:, None] + np.arange(27, 39)]).all()
    assert (waves.v[16].view(np.int32) == data.view(np.int8)[17 * LANE]).all()
    assert waves.pair(6) == [data.view(np.uint64)[2]] * WAVES and not waves.log.to_list()


def test_a_buffer_ends_at_its_size_dword_by_dword():
    data = np.arange(1, 11, dtype=np.uint32)
    waves = over(data, records=24)
    waves.v[0], waves.v[8:12] = 16 * LANE, 77
    waves.run("buffer_load_dwordx4 v[4:7], v0, s[0:3], 0 offen; buffer_store_dwordx4 v[8:11], v0, s[0:3], 0 offen")
    assert waves.v[4:8, 0].T.ravel().tolist() == [1, 2, 3, 4, 5, 6] + [0] * 250
    assert data.tolist() == [77] * 6 + [7, 8, 9, 10] and not waves.log.to_list()


def test_only_active_lanes_store():
    data = np.zeros(64, np.uint16)
    waves = over(data)
    waves.set_exec([0b001, 0, 0b100])
    waves.v[0], waves.v[1] = 2 * LANE, (LANE + 1) << 16
    waves.run("global_store_short_d16_hi v0, v1, s[0:1]")
    assert data.tolist() == [1, 0, 3] + [0] * 61


@pytest.mark.parametrize(
    "load", ["global_load_lds_dwordx4 v0, s[0:1] offset:32", "buffer_load_dwordx4 v0, s[0:3], 0 offen offset:32 lds"]
)
def test_a_direct_load_lays_the_lanes_end_to_end_from_m0(load):
    data = random_bytes(4096)
    waves = over(data, records=4096)
    waves.v[0], waves.s[M0] = 48 * LANE, [0, 1024, 0x7FFFFFFF]
    waves.set_exec(2**63 - 1)
    expected = np.full((WAVES, 4096), 0xFF)
    expected[0, 32:1040] = expected[1, 1056:2064] = data[48 * LANE[:63, None] + np.arange(32, 48)].ravel()
    np.testing.assert_array_equal(waves.run(load).lds, expected)
    assert not waves.log.to_list()


def test_atomics_on_one_address_take_turns():
    data = np.array([2**32 - 1, 0], np.uint64)
    waves = over(data)
    waves.v[0], waves.v[2], waves.v[3] = 0, 1, 0
    waves.run("global_atomic_add_x2 v[4:5], v0, v[2:3], s[0:1] sc0")
    assert lane_bytes(waves, 4, 2).view(np.uint64).ravel().tolist() == list(range(2**32 - 1, 2**32 + 191))
    assert data.tolist() == [2**32 + 191, 0]


@pytest.mark.parametrize(
    ("operation", "before", "operands", "after"),
    [
        ("swap_x2 v[0:1], v2, v[4:5]", 5, [7, 1], 2**32 + 7),
        ("xor_x2 v[0:1], v2, v[4:5]", 2**32 + 5, [6, 3], 2**33 + 3),
        ("cmpswap_x2 v[0:1], v2, v[4:7]", 2**32 + 5, [9, 2, 5, 1], 2**33 + 9),
        ("cmpswap_x2 v[0:1], v2, v[4:7]", 2**32 + 5, [9, 2, 5, 0], 2**32 + 5),
        ("smax v0, v2, v4", 2**32 - 1, [3], 3),
        ("umax v0, v2, v4", 2**32 - 1, [3], 2**32 - 1),
        ("add_f32 v0, v2, v4", 0x3F800000, [0x40000000], 0x40400000),
        ("pk_add_bf16 v0, v2, v4", 0x3F80_4000, [0x4000_4000], 0x4040_4080),
    ],
)
def test_atomics(operation, before, operands, after):
    data = np.array([before], np.uint64)
    waves = over(data)
    waves.set_exec([0, 1, 0])
    waves.v[1:3], waves.v[4 : 4 + len(operands), 1, 0] = 0, operands
    waves.run(f"global_atomic_{operation}, s[0:1] sc0")
    assert (lane_bytes(waves, 0, 2).view(np.uint64)[1, 0, 0], data[0]) == (before, after)


def test_each_lane_has_its_own_scratch():
    waves = Waves()
    waves.v[0:2], waves.s[0] = np.arange(2 * WAVES * 64).reshape(2, WAVES, 64), 8
    waves.run("scratch_store_dwordx2 off, v[0:1], off offset:8; scratch_load_dword v2, off, s0 offset:4")
    assert (waves.v[2] == waves.v[1]).all()
