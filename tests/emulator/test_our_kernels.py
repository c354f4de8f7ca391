"""Our gfx950 machine code gives right answers, with no hazard: every format, layout and merge, and what aiter needs."""

import aiter_double
import pytest
import torch
from cases import LAYOUTS, assert_correct, make_case

import reference
import submission
from mixed_mla import AiterPersistentRow, AiterSplitRow, CDNA4Row, TritonRow
from mixed_mla.formats.registry import KV_FORMATS
from mixed_mla_cli.emulator import emulating

pytestmark = pytest.mark.compiled

LENGTHS = [700, 1, 0, 130, 37]  # over five programs, some are split and some share one


def assert_correct_when_emulated(case, row=None, bound=0.005, **schedule):
    with emulating("gfx950", **schedule) as gpu:
        results = case.run(row)
    assert list(map(str, gpu.hazards)) == []
    assert any(launch.instructions("v_mfma").any() for launch in gpu.launches)
    assert_correct(case, *results, bound)
    return gpu.launches


@pytest.mark.parametrize("kv_format", KV_FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_default_row(layout, kv_format):
    page_size = {"ragged": None, "paged": 64}.get(layout, 1)
    case = make_case(LENGTHS, kv_format=kv_format, layout=layout, page_size=page_size)
    launches = assert_correct_when_emulated(case)
    assert not any(launch.instructions("scratch_").any() for launch in launches)  # no spills


@pytest.mark.parametrize("resident", [None, 2, 1])
@pytest.mark.parametrize("merge", ["last", "launch"])
@pytest.mark.parametrize("row_type", [TritonRow, CDNA4Row])
def test_each_merge_on_an_idle_or_a_busy_chip(row_type, merge, resident):
    assert_correct_when_emulated(make_case(LENGTHS), row_type(programs=5, merge=merge), resident=resident)


@pytest.mark.parametrize("merge", ["last", "launch"])
def test_every_size_of_merge_and_more_workgroups_than_run_in_lockstep(merge):
    case = make_case([128 * tiles for tiles in (2, 3, 7, 13, 20, 70)])
    assert_correct_when_emulated(case, CDNA4Row(programs=256, merge=merge))


def test_fp8_math():
    assert_correct_when_emulated(make_case(LENGTHS), TritonRow(programs=5, math="fp8"), bound=0.05)


def test_several_queries_and_more_heads():
    assert_correct_when_emulated(make_case([300, 2, 70], q_lens=2, heads=20))


@pytest.fixture
def double():
    yield aiter_double.install()
    aiter_double.uninstall()


def run_aiter_row(kv_lens, row):
    """On the double of aiter, between our own kernels."""
    data = reference.generate_ragged_input([1] * len(kv_lens), kv_lens, device="cpu")
    data[4]["kv_seq_len"] = sum(kv_lens) // len(kv_lens)
    with emulating("gfx950") as gpu:
        out = submission.run_row(data, row)
    assert list(map(str, gpu.hazards)) == []
    verdict = reference.judge(data, out, "fp8", row.error_bound)
    assert verdict.passed, verdict.message
    return data, gpu


@pytest.mark.parametrize(("kv_lens", "is_redone"), [([256, 256], False), ([400, 112], True)])
def test_the_guard_redoes_only_a_batch_that_is_not_uniform(double, kv_lens, is_redone):
    _, gpu = run_aiter_row(kv_lens, AiterPersistentRow())
    assert gpu.launches[-1].instructions("v_mfma").any() == is_redone


@pytest.mark.parametrize(("batch", "splits"), [(3, 3), (2, 11), (1, 64)])
def test_the_guard_combines_aiters_partials(double, batch, splits):
    _, gpu = run_aiter_row([128 * splits] * batch, AiterSplitRow(splits=splits))
    assert splits == 11 or gpu.launches[-1].instructions().max() <= 800  # 11 takes two rounds


@pytest.mark.parametrize("batch", [2, 9])
def test_the_q_quantiser(double, batch):
    (q, *_), _ = run_aiter_row([256] * batch, AiterPersistentRow(q_format="fp8"))
    received = dict(double.calls)["mla_decode_stage1_asm_fwd"]
    assert received.q_scale.item() == pytest.approx(q.abs().max().item() / 448)
    expected = (q.float() * (1 / received.q_scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(received.Q.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("form", [{"heads": 24}, {"widths": (256, 32), "kv_format": "bf16"}], ids=["32-rows", "256+32"])
def test_the_portable_loop_takes_the_chips_own_second_launch(form):
    case = make_case([330, 0, 70], **form)
    with emulating("gfx950") as gpu:
        assert_correct(case, *case.run(TritonRow(programs=7, merge="launch")))
    assert gpu.launches[-1].instructions().max() <= 800 and not gpu.hazards
