"""What is the CDNA 4 loop's own, in the emulator. test_portable.py and emulator/test_our_kernels.py run it too."""

import math

import pytest
import torch
from cases import assert_correct, exact, make_case, poison, stored_keys

from mixed_mla import CDNA4Row, TritonRow
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.heuristics.defaults import default_row
from mixed_mla.problem import Shape, Widths
from mixed_mla.runtime.dispatch import select_row, unsupported_reason
from mixed_mla.runtime.meta import meta_problem
from mixed_mla.runtime.precompile import variants_of
from mixed_mla_cli.compiler.executed import instructions_for_tokens, instructions_to_combine
from mixed_mla_cli.compiler.machine_code import build
from mixed_mla_cli.emulator import emulating

GFX950 = KNOWN_DEVICES["gfx950"]


def run(case, programs=1, merge="last"):
    with emulating("gfx950") as gpu:
        results = case.run(CDNA4Row(kv_format=case.kv_format, programs=programs, merge=merge))
    assert list(map(str, gpu.hazards)) == []
    return results


@pytest.mark.compiled
@pytest.mark.parametrize(("kv_format", "most"), [("fp8", 600), ("mxfp4", 750)])
def test_it_keeps_within_its_instructions_and_registers(kv_format, most):
    assert instructions_for_tokens(CDNA4Row(kv_format=kv_format, programs=1)) <= most
    for shape in (Shape(4, 1024), Shape(4, 8192), Shape(64, 1024)):
        problem = meta_problem(shape, kv_format, GFX950)
        row = default_row("triton", problem)
        assert instructions_to_combine(shape, row) <= 800
    assert build(variants_of(problem, row)[0]).spilled_bytes == 0


@pytest.mark.compiled
def test_the_next_tile_is_awaited_once_a_tile_and_only_after_the_scores():
    """A wait that the compiler adds anywhere else would leave no tile in flight."""
    waits = []
    for tiles in (4, 8):
        with emulating("gfx950") as gpu:
            make_case([128 * tiles]).run(CDNA4Row(programs=1))
        [launch] = gpu.launches
        blocks = torch.tensor(launch.kernel.block_starts)
        at = [i for i, each in enumerate(launch.kernel.code) if "vmcnt" in each.text]
        waits.append(launch.visits[0, 0][torch.bucketize(torch.tensor(at), blocks, right=True) - 1].sum())
    assert waits[1] - waits[0] == 4


@pytest.mark.compiled
@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
def test_each_wave_and_tile_may_hold_the_maximum(kv_format):
    """Each head's own token scores from 3 to 400 above the rest, so other waves' p shrink by any power, or to zero."""
    case = make_case([300], kv_format=kv_format)
    keys = stored_keys(case, case.slots(0)[9::19])
    case.q[0] = keys * torch.logspace(-0.9, 1.2, 16)[:, None]
    assert_correct(case, *run(case))


@pytest.mark.compiled
def test_q_keeps_all_its_bits():
    """Scores of 100 would show a rounding of 2 ** -9 in the LSE."""
    case = make_case([1], q_gain=100.0)
    torch.testing.assert_close(run(case)[1].double(), exact(case)[1], atol=0.005, rtol=0)


@pytest.mark.compiled
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_q_that_is_not_finite_spoils_its_row_alone(value):
    case = make_case([200])
    case.q[0, 3, 17] = case.q[0, 8, 570] = value
    assert run(case)[0][0].isnan().all(1).nonzero().flatten().tolist() == [3, 8]


@pytest.mark.compiled
@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
def test_gaps_and_bad_slots_never_count(kv_format):
    """Q's first bytes, which may stand in for them, are FP8's NaN."""
    case = make_case([300, 40, 0], kv_format=kv_format, layout="topk")
    case.q[0, 0, :8].view(torch.int16).fill_(0x3F7F)
    case.index[0][0, 128:256] = -1
    case.index[0][1, 7] = len(case.kv)
    case.index[0][case.index[0] == 0] = -1
    poison(case, [0])
    out, lse = run(case, 256, "launch")
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, False]
    assert_correct(case, out, lse)


@pytest.mark.compiled
def test_the_other_forms_of_input():
    forms = {"q_pair": True, "kv_pair": True, "q_dtype": torch.float8_e4m3fn, "index_dtype": torch.int64}
    case = make_case([400, 3, 130], [2, 1, 3], 9, page_size=16, sinks=True, page_padding=32, **forms)
    assert_correct(case, *run(case, 3))


@pytest.mark.compiled
def test_scales_at_any_address():
    case = make_case([300], kv_format="mxfp4")
    scales = case.kv_scale.view(torch.uint8)
    case.kv_scale = scales.new_empty(len(scales), 21)[:, 3:].copy_(scales[:, :18])
    assert_correct(case, *run(case))


@pytest.mark.parametrize(
    ("kv_format", "options"),
    [
        ("bf16", {}),
        ("fp8_ds_mla", {}),
        ("fp8", {"widths": Widths(256, 64)}),
        ("fp8", {"kv_dtype": torch.float8_e4m3fnuz}),
    ],
)
def test_other_caches_get_the_portable_loop_with_no_warning(kv_format, options, caplog):
    problem = meta_problem(Shape(4, 1024), kv_format, GFX950, **options)
    assert isinstance(select_row(problem, is_serving=True), TritonRow) and not caplog.messages
    assert not options or "a CDNA4Row reads" in unsupported_reason(problem, CDNA4Row(programs=4))


def test_it_is_refused_on_another_gpu():
    assert "gfx942" in unsupported_reason(
        meta_problem(Shape(4, 9), "fp8", KNOWN_DEVICES["gfx942"]), CDNA4Row(programs=4)
    )
