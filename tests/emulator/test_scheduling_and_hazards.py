"""Whole launches of a few lines each: control flow, waves that wait for others, and each rule of the hazard checks."""

import numpy as np
import pytest
from snippets import launch

from mixed_mla_cli.emulator import UnknownInstruction


def zeros():
    return np.zeros(1024, np.uint32)


def test_waves_part_and_meet_again_and_are_counted_one_by_one():
    """Wave w of workgroup g goes round g + w + 1 times. There are more than one batch holds."""
    data = zeros()
    done = launch(
        """s_add_i32 s6, s2, s3; v_mov_b32_e32 v2, 0
        .Lagain:; v_add_u32_e32 v2, 3, v2; s_add_i32 s6, s6, -1; s_cmp_ge_i32 s6, 0; s_cbranch_scc1 .Lagain
        s_barrier; s_lshl1_add_u32 s7, s2, s3; v_lshlrev_b32_e64 v3, 2, s7; global_store_dword v3, v2, s[4:5]""",
        data,
        workgroups=70,
        waves=2,
    )
    rounds = np.arange(70)[:, None] + np.arange(2) + 1
    assert not done.kinds and (data[:140] == 3 * rounds.ravel()).all()
    assert (done.launch.instructions("v_add") == rounds).all() and (done.launch.instructions() == 12 + 4 * rounds).all()
    assert done.launch.opcodes()["s_cbranch_scc1"] == rounds.sum()


def test_a_long_jump():
    data = zeros()
    jump = """s_getpc_b64 s[6:7]; .Lhere:; s_add_u32 s6, s6, (.Lfar-.Lhere)&4294967295
        s_addc_u32 s7, s7, (.Lfar-.Lhere)>>32; s_setpc_b64 s[6:7]"""
    launch(f"{jump}; v_mov_b32_e32 v0, 0; .Lfar:; global_store_dword v1, v0, s[4:5]", data)
    assert data[:64].tolist() == list(range(64))


def test_a_barrier_does_not_wait_for_a_wave_that_has_ended():
    data = zeros()
    body = "s_cmp_eq_u32 s3, 0; s_cbranch_scc1 .Lend; s_barrier; global_store_dword v1, v0, s[4:5]"
    assert not launch(body, data, waves=2).kinds and data[:128].tolist() == [0] * 64 + list(range(64, 128))


# Each workgroup waits until the counter reaches its number, and then adds 1.
IN_TURN = """s_mov_b64 exec, 1; v_mov_b32_e32 v3, 1
    .Lpoll:; global_load_dword v2, v1, s[4:5] sc1; s_waitcnt vmcnt(0); v_cmp_ne_u32_e32 vcc, s2, v2
    s_cbranch_vccnz .Lpoll; global_atomic_add v1, v3, s[4:5]"""


@pytest.mark.parametrize("schedule", [{}, {"resident": 1}, {"reverse": True}])
def test_a_workgroup_may_wait_for_any_that_is_running(schedule):
    data = zeros()
    assert not launch(IN_TURN, data, workgroups=150, **schedule).kinds and data[0] == 150


def test_waiting_for_a_workgroup_that_cannot_start_is_a_hang():
    done = launch(IN_TURN, zeros(), workgroups=5, reverse=True, resident=4, max_polls=50)
    [hazard] = done.launch.hazards
    assert "hang: `global_load_dword" in str(hazard) and "1 workgroups yet to start" in str(hazard)


def test_an_endless_loop_is_a_hang_and_a_trap_is_reported():
    assert launch(".Lagain:; s_branch .Lagain", zeros(), max_instructions=100).kinds == {"hang"}
    assert launch("s_trap 2", zeros()).kinds == {"trap"}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("v_imagined_b32 v0; s_branch .Lend; s_dreamt", "its opcode, nor of s_dreamt"),
        ("v_mov_b32_e32 v0, src_shared_base", "its operand src_shared_base"),
        ("buffer_load_dword v2, v1, s[4:7], 0 idxen", "its modifier idxen"),
        ("v_mfma_f32_16x16x32_bf16 a[0:3], v[0:3], v[0:3], 0 cbsz:1", "its modifier cbsz"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "its operand hwreg"),
    ],
)
def test_what_has_no_model_is_an_error(line, complaint):
    with pytest.raises(UnknownInstruction, match=f"unknown instruction in snippet: .*no model of {complaint}"):
        launch(line, zeros())


def test_an_access_out_of_bounds_touches_nothing():
    whole = np.full(66, 5, np.uint32)
    done = launch("global_store_dword v1, v0, s[4:5] offset:4", whole[1:65])
    assert "4 bytes at byte 256 of data, which has 256" in str(done.launch.hazards[0])
    assert whole.tolist() == [5, 5, *range(63), 5]


LOAD = "global_load_dword v2, v1, s[4:5]"
DIRECT_LOAD = "s_lshl_b32 m0, s3, 8; global_load_lds_dword v1, s[4:5]"
READ_OTHERS = "v_xor_b32_e32 v4, 0x100, v1; ds_read_b32 v2, v4"
WAIT, BARRIER, BOUNDS = {"missing wait"}, {"missing barrier"}, {"out of bounds"}

# What is in brackets is needed: with any one of them left out, the hazard is found. Two waves run.
WITHIN_A_WORKGROUP = [
    (f"{LOAD}; [s_waitcnt vmcnt(0)]; v_mov_b32_e32 v3, v2", WAIT),
    (f"{LOAD}; [s_waitcnt vmcnt(0)]; v_mov_b32_e32 v2, 0", WAIT),
    (f"{LOAD}; [global_load_dword v3, v1, s[4:5]]; s_waitcnt vmcnt(1); v_mov_b32_e32 v4, v2", WAIT),
    (f"{LOAD}; {LOAD}; [s_waitcnt vmcnt(0)]; s_waitcnt lgkmcnt(0); ds_read_b32 v2, v1", WAIT),
    (
        "s_load_dword s6, s[4:5], 0; ds_read_b32 v2, v1; s_waitcnt lgkmcnt(1);"
        " [s_waitcnt lgkmcnt(0)]; s_not_b32 s7, s6",
        WAIT,
    ),
    (f"{DIRECT_LOAD}; [s_waitcnt vmcnt(0)]; ds_read_b32 v2, v1", WAIT),
    (f"ds_write_b32 v1, v0; [s_waitcnt lgkmcnt(0)]; [s_barrier]; {READ_OTHERS}", BARRIER),
    (f"{READ_OTHERS}; [s_waitcnt lgkmcnt(0)]; [s_barrier]; ds_write_b32 v1, v0", BARRIER),
    (f"{DIRECT_LOAD}; s_barrier; [s_waitcnt vmcnt(0)]; [s_barrier]; {READ_OTHERS}", BARRIER),
    ("ds_write_b8 v1, v0 offset:259; s_waitcnt lgkmcnt(0); [s_barrier]; ds_write_b32 v1, v0", BARRIER),
    ("global_store_dword v1, v0, s[4:5]; [s_barrier]; global_load_dword v2, v1, s[4:5] offset:256", BARRIER),
    ("[s_mov_b64 exec, 0]; global_load_dword v2, v1, s[4:5] offset:-4", BOUNDS),
    ("[v_and_b32_e32 v1, 0xff, v1]; ds_read_b32 v2, v1 offset:3840", BOUNDS),
    ("[s_mov_b64 exec, 0]; scratch_load_dword v2, off, off", BOUNDS),
]


def variations(text):
    """The whole text, and then the text without each bracketed statement."""
    statements = [statement.strip() for statement in text.replace("\n", ";").split(";")]
    needed = [n for n, statement in enumerate(statements) if statement.startswith("[")]
    for left_out in (None, *needed):
        yield ";".join(each[1:-1] if n in needed else each for n, each in enumerate(statements) if n != left_out)


@pytest.mark.parametrize(("text", "kinds"), WITHIN_A_WORKGROUP)
def test_hazards_within_a_workgroup(text, kinds):
    found = [launch(body, zeros(), workgroups=1, waves=2).kinds for body in variations(text)]
    assert found == [set()] + [kinds] * text.count("; [") + [kinds] * text.startswith("[")


def test_waves_may_write_copies_or_neighbouring_bytes_of_lds():
    body = "v_and_b32_e32 v2, 0xfc, v1; ds_write_b8 v2, v2 offset:2; v_add_u32_e32 v2, s3, v2; ds_write_b8 v2, v0"
    assert not launch(body, zeros(), waves=2).kinds


def test_a_hand_scheduled_kernel_is_checked_only_for_bounds():
    body = f"ds_write_b32 v1, v0; {READ_OTHERS}; ds_read_b32 v3, v1 offset:4000"
    assert launch(body, zeros(), waves=2, hand_scheduled=True).kinds == BOUNDS


def message(release, acquire, store="", load=""):
    """Both waves of workgroup 0 store, and its first raises a flag. Workgroup 1's first waits for it, and both load."""
    return f"""v_mov_b32_e32 v4, 0x800; v_mov_b32_e32 v5, 1; s_cmp_eq_u32 s2, 1; s_cbranch_scc1 .Lreader
        global_store_dword v1, v0, s[4:5] {store}; {release[0]}; s_cmp_lg_u32 s3, 0; s_cbranch_scc1 .Lend
        {release[1]}; global_atomic_or v4, v5, s[4:5]; s_branch .Lend
        .Lreader:; s_cmp_lg_u32 s3, 0; s_cbranch_scc1 .Lready
        .Lpoll:; global_load_dword v2, v4, s[4:5] sc1; s_waitcnt vmcnt(0); v_cmp_eq_u32_e32 vcc, 0, v2
        s_cbranch_vccnz .Lpoll; {acquire}; .Lready:; s_barrier; global_load_dword v2, v1, s[4:5] {load}"""


STORES_DONE, WRITE_BACK = "[s_waitcnt vmcnt(0)]; [s_barrier]", "[buffer_wbl2 sc1]; [s_waitcnt vmcnt(0)]"
RELEASE, ACQUIRE = {"missing release"}, {"missing acquire"}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        (message((STORES_DONE, WRITE_BACK), "[buffer_inv sc1]"), [RELEASE] * 4 + [ACQUIRE]),
        (message((STORES_DONE, WRITE_BACK), "", load="sc1"), [RELEASE] * 4),
        (message(("[s_waitcnt vmcnt(0)]; s_barrier", ""), "[buffer_inv sc1]", store="sc1"), [RELEASE, ACQUIRE]),
    ],
    ids=["fences", "a coherent load", "a coherent store"],
)
def test_hazards_between_workgroups(text, kinds, reverse):
    found = [launch(body, zeros(), workgroups=2, waves=2, reverse=reverse).kinds for body in variations(text)]
    assert found == [set(), *kinds]


@pytest.mark.parametrize("workgroups", [2, 140])
def test_the_last_to_arrive_acquires_from_all_but_only_through_the_counter(workgroups):
    def last_reads_all(counter):
        return f"""s_mov_b64 exec, 1; v_lshlrev_b32_e64 v2, 2, s2; global_store_dword v2, v2, s[4:5]
            buffer_wbl2 sc1; s_waitcnt vmcnt(0); global_atomic_add v3, {counter}, v2, s[4:5] offset:2048 sc0
            s_waitcnt vmcnt(0); buffer_inv sc1; s_cmp_lg_u32 s2, {workgroups - 1}; s_cbranch_scc1 .Lend
            s_mov_b64 exec, -1; global_load_dword v2, v1, s[4:5]"""

    assert not launch(last_reads_all("v1"), zeros(), workgroups).kinds
    assert launch(last_reads_all("v2"), zeros(), workgroups).kinds == RELEASE
