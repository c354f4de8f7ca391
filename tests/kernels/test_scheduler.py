"""However a batch is cut among programs, and whoever merges the parts, the answer is the same."""

from dataclasses import replace

import pytest
import torch
from cases import assert_correct, make_case, same_bits

from mixed_mla import HopperRow, TritonRow, quantize_fp8, quantize_mxfp4
from mixed_mla.device import KNOWN_DEVICES, describe_device
from mixed_mla.formats.registry import COMPETITION_FORMATS
from mixed_mla.heuristics.defaults import candidate_rows, default_row
from mixed_mla.problem import Shape
from mixed_mla.rows import check_row
from mixed_mla.runtime.meta import meta_problem
from mixed_mla.runtime.workspace import Workspace

H100 = KNOWN_DEVICES["sm90"]
IS_SM90 = torch.cuda.is_available() and describe_device(torch.device("cuda", 0)).arch == "sm90"
on_hopper = pytest.mark.skipif(
    not IS_SM90 or not pytest.importorskip("mixed_mla.backends.triton_backend").HAS_HOPPER_GLUON,
    reason="needs an sm90 GPU and Triton 3.6 or 3.7",
)


def uniform_case(batch, kv_len, page_size=None, **options):
    """With no dead slots or spare table entries, so that the kernels take their short cut for uniform batches."""
    case = make_case([kv_len] * batch, page_size=page_size, margin=0, **options)
    return case.with_index(case.index[0][:, :-2].contiguous(), case.index[1]) if page_size else case


@pytest.mark.interpreter
@pytest.mark.parametrize("merge", ["last", "launch", "wait"])
def test_every_cut_in_the_interpreter(merge, monkeypatch):
    """Programs run one at a time here, so each that waits gives up, and the last arrival steps in."""
    workspace = Workspace(torch.device("cpu"))
    monkeypatch.setattr("mixed_mla.backends.triton_backend.Workspace", lambda device: workspace)
    cases = [uniform_case(3, 70, heads=2), uniform_case(2, 80, 16, heads=2), make_case([130, 0, 20], heads=2)]
    for case, counts in zip(cases, [(2, 4, 7), (3, 4), (3, 12)], strict=True):
        for programs in counts:
            assert_correct(case, *case.run(TritonRow(programs=programs, tile=16, merge=merge)))
    assert not (workspace.counters[:, 0] % 2**17).any(), "a counter was left in the middle of a round"


@pytest.mark.interpreter
def test_a_call_stopped_between_its_two_launches_harms_no_later_one(monkeypatch):
    from mixed_mla.kernels.portable import loop as portable

    def interrupt(*args):
        raise KeyboardInterrupt

    row = TritonRow(programs=3, tile=16, merge="launch")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(portable, "merge_described_split", interrupt)
        make_case([48], heads=2).run(row)
    uncut = make_case([16, 16, 16], heads=2, seed=1)
    assert_correct(uncut, *uncut.run(row))


@pytest.mark.interpreter
def test_more_sequences_than_one_step_of_the_scan_reads():
    case = make_case([40, *[0] * 600, 70, 33], [1, *[0] * 600, 1, 1], heads=1)
    assert_correct(case, *case.run(TritonRow(programs=3, tile=32)))


@pytest.mark.interpreter
def test_offsets_that_only_start_like_a_uniform_batch():
    case = uniform_case(2, 32, heads=1)
    for index in (([0, 1, 2], [0, 32, 50]), ([0, 1, 1], [0, 32, 64]), ([0, 1, 2], [0, 32, 65])):
        changed = case.with_index(*index)
        assert_correct(changed, *changed.run(TritonRow(programs=4, tile=16)))


@pytest.mark.gpu
@pytest.mark.parametrize("merge", ["last", "launch", "wait"])
def test_every_merge_of_the_portable_loop_on_a_gpu(merge):
    if merge == "wait" and torch.version.hip:
        pytest.skip("waiting is for NVIDIA GPUs")
    for case in (uniform_case(7, 3000, device="cuda"), make_case([9000, 1, 700], device="cuda")):
        for programs in (1, 2, 13, 131, 4096):
            assert_correct(case, *case.run(TritonRow(programs=programs, tile=32, merge=merge)))


@on_hopper
@pytest.mark.parametrize("page_size", [None, 16], ids=["ragged", "paged"])
@pytest.mark.parametrize("kv_format", COMPETITION_FORMATS)
def test_every_merge_size_on_hopper(kv_format, page_size):
    options = {"kv_format": kv_format, "page_size": page_size, "device": "cuda"}
    cases = [uniform_case(1, 17000, **options), uniform_case(7, 3000, **options), make_case([9000, 1, 700], **options)]
    for case in cases:
        for programs in (1, 2, 3, 5, 13, 24, 50, 112, 131, 264, 4096):
            assert_correct(case, *case.run(HopperRow(kv_format=kv_format, programs=programs)))


@on_hopper
@pytest.mark.parametrize("stages", [3, 5])
def test_deeper_rings_on_hopper(stages):
    case = make_case([3000, 1, 64, 129, 257], device="cuda")
    assert_correct(case, *case.run(HopperRow(programs=3, stages=stages)))


@on_hopper
@pytest.mark.parametrize("kv_format", COMPETITION_FORMATS)
def test_scores_that_keep_rising_on_hopper(kv_format):
    """The loop puts off rescaling. Here each head's scores climb at its own rate, from far below to far above that."""
    case = uniform_case(1, 2000, kv_format="bf16", device="cuda", q_gain=0.1)
    case.kv[:, 0, 575] = torch.linspace(-6, 6, 2000)
    case.q[0, :, 575] = 24 * 1.5 ** torch.arange(-2, 14)
    if kv_format != "bf16":
        quantize = quantize_fp8 if kv_format == "fp8" else quantize_mxfp4
        (case.kv, case.kv_scale), case.kv_format = quantize(case.kv), kv_format
    for heads in (slice(0, 4), slice(0, 8), slice(0, 16)):  # a rescale for one row is a rescale for all
        fewer = replace(case, q=case.q[:, heads])
        assert_correct(fewer, *fewer.run(HopperRow(kv_format=kv_format, programs=1)))


@on_hopper
def test_programs_that_cannot_all_run_at_once_do_not_deadlock(monkeypatch):
    """As when another kernel holds half of the GPU: the first programs wait for ones that need their place."""
    from mixed_mla.backends import triton_backend

    case = uniform_case(1, 64 * 500, device="cuda")
    usual = case.run()[0]
    monkeypatch.setattr(triton_backend, "plan_grid", lambda programs, variant, device_info: (1, programs, 1))
    crowded = [case.run(HopperRow(programs=500))[0] for _ in range(3)]
    assert_correct(case, crowded[0])
    assert all(same_bits(out, crowded[0]) for out in crowded) and same_bits(case.run()[0], usual)


@pytest.mark.parametrize("arch", KNOWN_DEVICES)
def test_the_rule_gives_valid_rows_for_any_shape(arch):
    shapes = [Shape(0, 0), Shape(1, 1, 1), Shape(7, 3000, 37, 3), Shape(2**20, 2047, 128, 8), Shape(1, 2**31 - 2**17)]
    for shape in shapes:
        for kv_format in COMPETITION_FORMATS:
            rows = candidate_rows("triton", meta_problem(shape, kv_format, KNOWN_DEVICES[arch]))
            assert rows[0] == default_row("triton", meta_problem(shape, kv_format, KNOWN_DEVICES[arch]))
            for row in rows:
                check_row(row)
                assert row.kv_format == kv_format


def test_the_hopper_rule_lines_shares_up_with_sequences_unless_that_idles_the_gpu():
    programs = {
        shape: default_row("triton", meta_problem(Shape(*shape), "fp8", H100)).programs
        for shape in [(4, 1024), (32, 8192), (7, 3000), (100, 777), (133, 4096), (300, 1000)]
    }
    assert list(programs.values()) == [64, 128, 112, 100, 132, 264]
