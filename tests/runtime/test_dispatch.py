"""One function chooses the row: for custom_kernel, for library calls, and for a GPU that is absent."""

from dataclasses import replace

import pytest
from cases import LAYOUTS, make_case

import mixed_mla
import reference
import submission
from mixed_mla import AiterPersistentRow, HopperRow, TorchRow, TritonRow
from mixed_mla.api.arguments import library_row
from mixed_mla.device import CPU, KNOWN_DEVICES
from mixed_mla.formats.registry import KV_FORMATS
from mixed_mla.problem import Shape, Widths
from mixed_mla.runtime import dispatch, launch_cache
from mixed_mla.runtime.meta import competition_row, meta_problem

pytest.importorskip("triton")

H100, MI355X = KNOWN_DEVICES["sm90"], KNOWN_DEVICES["gfx950"]
SHAPE, MINE = Shape(2, 32), TritonRow(programs=3, tile=32)


@pytest.fixture(autouse=True)
def no_tables():
    dispatch._log_fallback.cache_clear()
    yield
    mixed_mla.use_tables(None)


@pytest.fixture
def bound(monkeypatch):
    """The (problem, row) of each call, which launches nothing. Every row is taken to run on the CPU."""
    calls = []
    monkeypatch.setattr(launch_cache, "bind_row", lambda *pair: lambda tensors: calls.append(pair))
    monkeypatch.setattr(dispatch, "unsupported_reason", lambda problem, row: None)
    return calls


@pytest.mark.parametrize("kv_format", KV_FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_meta_problem_is_like_a_real_one(layout, kv_format, bound):
    page_size = 1 if layout == "ragged" else 16
    q_len = 1 if layout == "topk" else 2
    case = make_case([32, 32], q_len, 4, kv_format, page_size, layout=layout, margin=0)
    if case.paged:
        case = case.with_index(case.index[0][:, :2].contiguous(), case.index[1])
    case.call()
    [(real, _)] = bound
    meta = meta_problem(Shape(2, 32, 4, q_len), kv_format, CPU, kv_layout=layout, page_size=page_size)
    assert replace(meta, tensors=None, sm_scale=1) == replace(real, tensors=None, sm_scale=1)
    forms = [[t if t is None else (t.dtype, t.shape, t.stride()) for t in each.tensors[:-2]] for each in (meta, real)]
    assert forms[0] == forms[1]


def test_custom_kernel_notices_a_change_of_table_or_of_what_is_forced(bound, monkeypatch):
    data = reference.generate_ragged_input([1, 1], [32, 32], device="cpu")
    monkeypatch.setattr(submission, "TABLES", {"CPU": {(2, 32): MINE}})
    submission.custom_kernel(data)
    submission.TABLES["CPU"][2, 32] = other = replace(MINE, programs=1)
    submission.custom_kernel(data)
    submission.custom_kernel((*data[:4], {**data[4], "kv_seq_len": 33, "sm_scale": 0.5}))
    submission.run_row(data, MINE)
    submission.run_row(data, other)
    monkeypatch.setattr(submission, "BACKEND", "torch")
    submission.custom_kernel(data)
    monkeypatch.setattr(submission, "KV_FORMAT", "bf16")
    submission.custom_kernel(data)
    assert [row for _, row in bound] == [MINE, other, TorchRow(), MINE, other, TorchRow(), TorchRow(kv_format="bf16")]
    assert bound[2][0].sm_scale == 0.5


def test_the_competition_has_no_656_byte_cache_unless_it_is_asked_for(monkeypatch):
    data = reference.generate_ragged_input([1, 1], [32, 32], device="cpu")
    listed = TorchRow(kv_format="fp8_ds_mla")
    monkeypatch.setattr(submission, "TABLES", {"CPU": {(2, 32): listed}})
    assert submission.choose_row(data) == TorchRow()
    monkeypatch.setattr(submission, "KV_FORMAT", "fp8_ds_mla")
    with pytest.raises(ValueError, match="^kv_data must be a dict with the key 'fp8_ds_mla'"):
        submission.custom_kernel(data)
    data = reference.with_cache(data, "fp8_ds_mla")
    verdict = reference.check_error(data, submission.custom_kernel(data), error_bound=0.005)
    assert (verdict.passed, verdict.kv_format) == (True, "fp8_ds_mla")


def test_library_calls_use_a_table_only_when_given_one(bound):
    case, tables = make_case([32, 32], margin=0), {"CPU": {(2, 32): MINE}}
    case.call()
    mixed_mla.use_tables(tables)
    case.call()
    case.call(row=TorchRow(kv_format="mxfp4"))  # the cache decides the format
    with pytest.raises(ValueError, match=r"^TABLES\['CPU'\]"):
        mixed_mla.use_tables({"CPU": {(2, 32): TritonRow(programs=0)}})
    case.call()
    mixed_mla.use_tables(None)
    case.call()
    assert [row for _, row in bound] == [TorchRow(), MINE, TorchRow(), MINE, TorchRow()]


def test_a_listed_row_serves_only_the_calls_that_it_was_tuned_for(bound):
    loose = replace(MINE, math="fp8")
    mixed_mla.use_tables({"H100": {(2, 32): MINE, (3, 32): loose}})
    assert library_row(meta_problem(SHAPE, "fp8", H100, kv_layout="paged", page_size=16)) == MINE
    assert library_row(meta_problem(Shape(3, 32), "fp8", H100, math="fp8")) == loose
    for problem in (
        meta_problem(Shape(3, 32), "fp8", H100),
        meta_problem(SHAPE, "bf16", H100),
        meta_problem(SHAPE, "fp8", MI355X),
        meta_problem(SHAPE._replace(heads=8), "fp8", H100),
        meta_problem(SHAPE._replace(q_len=2), "fp8", H100),
        meta_problem(SHAPE, "fp8", H100, widths=Widths(256, 64)),
        meta_problem(SHAPE, "fp8", H100, kv_layout="topk"),
    ):
        assert library_row(problem) not in (MINE, loose)


def test_on_amd_only_the_competition_defaults_to_aiter():
    problem, row = competition_row(Shape(64, 8192), MI355X, {})
    assert row == AiterPersistentRow(q_format="fp8", fast_mode=False)
    assert (library_row(problem).backend, library_row(problem).error_bound) == ("triton", 0.005)


def test_a_chips_loop_falls_back_to_the_portable_one_and_that_to_torch_with_one_line_each(caplog, monkeypatch):
    problem = meta_problem(SHAPE, "fp8", KNOWN_DEVICES["sm80"])
    for forced in (None, "triton"):
        assert isinstance(dispatch.select_row(problem, HopperRow(programs=4), forced), TritonRow)
    monkeypatch.setattr("mixed_mla.backends.triton_backend.triton_unsupported_reason", lambda *_: "no")
    assert dispatch.select_row(problem, HopperRow(programs=4)) == TorchRow()
    assert len(caplog.messages) == 2 and "using the portable loop instead of HopperRow (" in caplog.messages[0]
    assert caplog.messages[1].endswith("using torch instead of HopperRow (no) or triton (no)")
    with pytest.raises(ValueError, match="^the triton backend was forced but cannot run this call: no"):
        dispatch.select_row(problem, forced="triton")
