"""The Hopper loops: on an sm90 GPU if there is one, and otherwise from their PTX on the CPU."""

import re
from dataclasses import replace

import pytest
import torch
from cases import assert_correct, make_case, poison, same_bits
from conftest import HAS_GPU
from ptx.hopper import EmulatedHopper

from mixed_mla import HopperRow, quantize_fp8
from mixed_mla.backends.triton_backend import triton_plan
from mixed_mla.device import KNOWN_DEVICES, describe_device
from mixed_mla.kernels.compiling import compile_variant
from mixed_mla.kernels.sm90.variant import HopperVariant
from mixed_mla.problem import Shape
from mixed_mla.runtime.meta import meta_problem
from mixed_mla_cli.compiler.machine_code import disassemble_cubin

IS_SM90 = HAS_GPU and describe_device(torch.device("cuda", 0)).arch == "sm90"
DEVICE = "cuda" if IS_SM90 else "cpu"
FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.gpu if IS_SM90 else pytest.mark.compiled
on_hardware = pytest.mark.skipif(not IS_SM90, reason="needs an sm90 GPU")
both_loops = pytest.mark.parametrize("page_size", [None, 64], ids=["single-warpgroup", "warp-specialized"])
emulated = pytest.mark.skipif(IS_SM90, reason="steers the emulator")


@pytest.fixture(autouse=True)
def emulator(monkeypatch):
    return None if IS_SM90 else EmulatedHopper(monkeypatch, processors=9)


def paged_case(kv_lens, **options):
    return make_case(kv_lens, **{"page_size": 64, "device": DEVICE, **options})


def check(case, programs, bound=0.005, **settings):
    out, lse = case.run(HopperRow(programs=programs, **settings))
    assert_correct(case, out, lse, bound)
    return out


# Between them, each format with a narrow and a wide block, and each layout and form of Q.
VARIANTS = {
    "single": {"page_size": None, "heads": 5, "q_lens": [3, 1, 8, 2], "sinks": True},
    "single-fp8-q": {"page_size": None, "q_dtype": FP8, "widths": (256, 64)},
    "single-bf16": {"page_size": None, "kv_format": "bf16"},
    "single-mxfp4": {"page_size": None, "kv_format": "mxfp4"},
    "fp8": {},
    "fp8-32-ragged": {"heads": 9, "q_lens": [3, 1, 8, 2], "page_size": None, "sinks": True},
    "fp8-wide": {"heads": 37, "q_lens": 3},
    "fp8-q": {"q_dtype": FP8, "layout": "page_list", "page_size": 1, "causal": False, "q_lens": 2, "heads": 8},
    "fp8-q-wide": {"q_dtype": FP8, "heads": 64, "q_pair": True},
    "256+32": {"widths": (256, 32), "page_size": 5, "kv_pair": True, "index_dtype": torch.int64},
    "fp16": {"kv_format": "bf16", "kv_dtype": torch.float16, "q_dtype": torch.float16, "widths": (512, 0)},
    "bf16-wide": {"kv_format": "bf16", "heads": 64},
    "mxfp4": {"kv_format": "mxfp4", "page_size": 16},
    "mxfp4-wide": {"kv_format": "mxfp4", "heads": 64, "page_size": None},
    "656": {"kv_format": "fp8_ds_mla", "layout": "topk", "topk_lens": True, "rope_gain": 9},
    "656-wide": {"kv_format": "fp8_ds_mla", "layout": "topk", "heads": 64, "page_padding": 48},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_goes_round_its_ring_and_across_sequences(variant):
    case = paged_case([600, 0, 70, 130], **VARIANTS[variant])
    for programs in (3, 132) if IS_SM90 else (3,):
        check(case, programs)


def test_q_rounded_to_fp8():
    check(paged_case([200, 3], q_gain=1.0), 2, bound=0.05, math="fp8")


def test_more_work_items_than_their_ring_holds_and_more_sequences_than_are_read_at_once():
    check(paged_case([300, *[3, 0, 65] * 45], heads=2), 2)


def test_a_bad_page_or_a_live_nan_spoils_its_sequence_alone():
    case = paged_case([200, 70, 70, 0], q_lens=2, heads=8)
    poison(case, case.slots(1)[3:4])
    case.index[0][0, 3] = -1  # which only the second query would see
    case.q[3] = float("nan")
    assert check(case, 3).isnan().flatten(1).all(1).tolist() == [True, True, False, False]


@both_loops
def test_an_empty_sequence_never_shows_what_the_ring_held(page_size):
    case = paged_case([0, 9, 0], page_size=page_size)
    poison(case, case.slots(1))
    check(case, 1)


@both_loops
def test_scores_that_keep_rising(page_size):
    """The loops put off rescaling. Here each head's scores climb at its own rate, from far below to far above that."""
    case = paged_case([640], kv_format="bf16", q_gain=0.1, margin=0, page_size=page_size)
    case.kv.view(-1, 576)[case.slots(0), 575] = torch.linspace(-6, 6, 640).to(case.kv)
    case.q[..., 575] = 24 * 1.5 ** torch.arange(-2, 14)
    (case.kv, case.kv_scale), case.kv_format = quantize_fp8(case.kv), "fp8"
    for heads in (4, 8, 16):  # a rescale for one row is a rescale for all
        check(replace(case, q=case.q[..., :heads, :]), 1)


@pytest.mark.parametrize("gain", [1e-30, 1e12])
def test_q_far_outside_the_range_of_fp16(gain):
    check(paged_case([200], q_gain=gain), 2)


def test_short_fp8_sums_keep_the_bound_at_large_logits():
    check(paged_case([300], q_gain=24.0, **VARIANTS["fp8-q"] | {"q_lens": 1}), 2)


@pytest.mark.parametrize(("variant", "math"), [("fp8", "16-bit"), ("fp8", "fp8"), ("fp8-wide", "16-bit")])
def test_an_infinite_q_spoils_its_row_alone(variant, math):
    case = paged_case([100], **VARIANTS[variant])
    case.q[..., 2, 30] = float("inf")
    out, _ = case.run(HopperRow(programs=1, math=math))
    assert out.isnan().all(-1).flatten().tolist() == (case.q[..., 30] == float("inf")).flatten().tolist()


def test_656_byte_rows_whose_scales_differ_widely():
    """The tokens with the largest values get the least weight, so that neither kind may be flushed to zero."""
    case = paged_case([150], **VARIANTS["656"])
    rows, slots = case.kv.view(torch.uint8).view(-1, 656), case.slots(0)
    for some, gain, rope in ((slots[::2], 2.0**30, -1.0), (slots[1::2], 2.0**-10, 0.0)):
        scales = rows[some, 512:528].view(torch.float32) * gain
        rows[some, 512:] = torch.cat(
            [scales.view(torch.uint8), scales.new_full((len(some), 64), rope).bfloat16().view(torch.uint8)], 1
        )
    case.q[..., :512], case.q[..., 512:] = 0, 10.5
    check(case, 1)


@both_loops
@pytest.mark.parametrize("programs", [2, 3, 5, 9, *([13, 24, 50, 112, 132, 264] if IS_SM90 else [])])
def test_each_merge_size(programs, page_size):
    check(paged_case([64 * programs], page_size=page_size), programs)
    if IS_SM90 and page_size:
        check(paged_case([9000, 1, 700], heads=37, q_lens=3), programs)


@emulated
@pytest.mark.parametrize("kv_lens", [[64 * 9], [64 * 9 - 5, 64 * 9 + 7]], ids=["one-split", "two"])
def test_programs_that_cannot_all_run_at_once_give_the_same_bits_and_leave_no_tag(emulator, kv_lens):
    case = paged_case(kv_lens)
    expected = check(case, 9)
    for emulator.resident in (1, 4, 8):
        assert same_bits(check(case, 9), expected)
    assert not any((slots >> 32 == 0x7FFF7FB5).any() for slots in emulator.sync_slots)


@on_hardware
def test_more_programs_than_the_gpu_holds_give_the_same_bits_each_time(monkeypatch):
    monkeypatch.setattr(HopperVariant, "max_programs", lambda variant, device: 256)
    case = paged_case([64 * 512])
    expected = check(case, 256)
    assert all(same_bits(case.run(HopperRow(programs=256))[0], expected) for _ in range(20))


@emulated
@pytest.mark.parametrize(
    ("kv_format", "heads", "layout"),
    [("fp8", 16, "ragged"), ("fp8", 16, "paged"), ("bf16", 64, "paged"), ("fp8_ds_mla", 64, "topk")],
)
def test_the_machine_code_is_legal_fits_and_overlaps_its_products(kv_format, heads, layout):
    form = {"kv_layout": layout, "page_size": 1 if layout == "ragged" else 64}
    problem = meta_problem(Shape(4, 1024, heads), kv_format, KNOWN_DEVICES["sm90"], **form)
    variant = triton_plan(problem, HopperRow(kv_format=kv_format, programs=132)).variants[0]
    kernel = compile_variant(variant)
    assert kernel.metadata.shared <= variant.shared_bytes <= problem.device.shared_bytes
    assert variant.stages >= 2
    code = disassemble_cubin(kernel.asm["cubin"])
    assert code.count("DEPBAR.LE gsb0, 0x0") < code.count("GMMA") / 2, (
        "ptxas waits for each product, for want of registers"
    )
    copies = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", code)
    assert copies and all(int(register) % 2 == 0 for register in copies), "an odd descriptor is an illegal instruction"
