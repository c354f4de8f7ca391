"""`mixed-mla bench`. No test depends on how long anything takes: where times matter, they are made up."""

import json
import subprocess
import sys

import aiter_double
import pytest
import torch
from cli_support import ROOT, run_cli, write_submission

import reference
from mixed_mla_cli.bench import peers
from mixed_mla_cli.bench.interfaces import plan_pages
from mixed_mla_cli.bench.timing import Stopwatch
from mixed_mla_cli.commands import bench as bench_command


def bench(capsys, tmp_path, *arguments):
    path = tmp_path / "results" / "bench.json"
    run = run_cli(capsys, "bench", "--repeats", "3", "--json", path, *arguments)
    return run, json.loads(path.read_text(), parse_constant=pytest.fail)


def use_peer(monkeypatch, prepare):
    monkeypatch.setattr(bench_command, "installed_peer", lambda device_info: peers.Peer("rival", "fp8", prepare))


@pytest.fixture
def made_up_times(monkeypatch):
    """Every call takes 10 us, against floors of 8 us and, with evict-first, 7 us."""
    monkeypatch.setattr(Stopwatch, "once", lambda self, call: 10.0)
    monkeypatch.setattr(bench_command, "time_read_floors", lambda stopwatch, byte_count: (8.0, 7.0))
    use_peer(monkeypatch, lambda data: lambda: reference.ref_kernel(data))


def test_every_interface_and_format_is_checked_on_a_ragged_batch(capsys, tmp_path):
    interfaces = "custom_kernel,decode,decode_paged" + ",graph" * torch.cuda.is_available()
    options = ["--interface", interfaces, "--page-size", "1,16", "--kv-format", "bf16,fp8,mxfp4", "--no-peer"]
    run, report = bench(capsys, tmp_path, "--shapes", "70+0+2x19", "--heads", "4", "--q-len", "2", *options)
    assert run.status == 0, run
    assert len(report["results"]) == len(report["geomeans"]) == 3 * (4 + torch.cuda.is_available())
    for result in report["results"]:
        assert result["kv_format"] == result["forced_format"] and 0 < result["error"] < 0.005
        assert all(result[field] > 0 for field in ("median_us", "host_us", "floor_us", "uniform_us"))
    assert report["versions"]["torch"] == torch.__version__


def test_figures_follow_from_the_times(capsys, tmp_path, made_up_times):
    run, report = bench(capsys, tmp_path, "--shapes", "2x500,1x100", "--kv-format", "mxfp4")
    assert [result["gb_per_s"] for result in report["results"]] == pytest.approx([30.6, 3.06])
    assert "10.0 us (of the means, 10.0), 1.250x the read floor (8.0 us), 1.000x the peer (10.0 us)" in run.out


@pytest.mark.parametrize(("floors", "flagged"), [((11.0, 9.0), False), ((12.0, 11.0), True)])
def test_only_a_time_below_both_floors_is_flagged(capsys, tmp_path, made_up_times, monkeypatch, floors, flagged):
    monkeypatch.setattr(bench_command, "time_read_floors", lambda stopwatch, byte_count: floors)
    run, report = bench(capsys, tmp_path, "--shapes", "1x64")
    assert report["results"][0]["below_floor"] == ("BELOW THE READ FLOOR" in run.out) == flagged


def test_a_wrong_answer_is_not_timed(capsys, tmp_path):
    file = write_submission(tmp_path / "half.py", keep="positions % 2 == 0")
    run, report = bench(capsys, tmp_path, file, "--shapes", "1x1024", "--no-peer")
    assert run.status == 1 and "FAIL: error bound failed" in run.out
    assert report["results"][0]["median_us"] is None and report["geomeans"] == {}


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [(lambda data: 1 / 0, "ZeroDivisionError"), (lambda data: lambda: data[0][..., :512], "error bound failed")],
)
def test_a_failing_peer_is_reported_and_the_run_goes_on(capsys, tmp_path, monkeypatch, prepare, reason):
    use_peer(monkeypatch, prepare)
    run, report = bench(capsys, tmp_path, "--shapes", "1x64")
    assert run.status == 0 and f"rival failed: {reason}" in run.out
    assert "peer_us" not in report["geomeans"]["custom_kernel"]


def test_the_aiter_peer_hands_over_a_valid_plan():
    def decode_persistently(q, kv, out, *offsets_and_q_len, sm_scale, q_scale, kv_scale, **plan):
        """The double models this mode only as its two launches."""
        *offsets, q_len = offsets_and_q_len
        work = [plan[name] for name in ("work_meta_data", "work_indptr", "work_info_set")]
        merges = [plan[name] for name in ("reduce_indptr", "reduce_final_map", "reduce_partial_map")]
        parts = [torch.empty(len(merges[-1]), 1, 16, width) for width in (512, 1)]
        aiter.mla_decode_stage1_asm_fwd(
            q, kv, *offsets, None, *work, q_len, 1, 1, sm_scale, *parts, out, q_scale, kv_scale
        )
        aiter.mla_reduce_v1(*parts, *merges, q_len, out)

    data = reference.generate_ragged_input([1, 1], [700, 300], device="cpu")
    aiter_double.install("pinned")
    try:
        aiter = sys.modules["aiter"]
        aiter.mla.mla_decode_fwd = decode_persistently
        assert reference.check_error(data, peers.AITER.prepare(data)(), "fp8").passed
    finally:
        aiter_double.uninstall()


@pytest.mark.gpu
def test_the_flashinfer_peer_is_right_on_ragged_causal_input():
    pytest.importorskip("flashinfer")
    data = reference.generate_ragged_input([2, 2], [700, 65])
    assert reference.check_error(data, peers.FLASHINFER.prepare(data)(), "bf16", 0.005).passed


def test_shuffled_pages_hold_each_sequence_in_order():
    paging = plan_pages(torch.tensor([0, 9, 9, 20], dtype=torch.int32), 2, shuffle=True)
    pages = paging.scatter(torch.arange(20)[:, None]).view(-1, 2)
    tokens = pages[paging.block_table()].flatten(1)
    assert tokens[0, :9].tolist() == list(range(9)) and tokens[2, :11].tolist() == list(range(9, 20))
    assert paging.page_ids.tolist() != sorted(paging.page_ids.tolist())


def test_chart_shows_each_shape_beside_the_peer(capsys, tmp_path, made_up_times):
    bench(capsys, tmp_path, "--shapes", "2x50,1x100")
    chart = tmp_path / "chart.svg"
    subprocess.run([sys.executable, ROOT / "docs/chart.py", tmp_path / "results/bench.json", chart], check=True)
    text = chart.read_text()
    assert "2x50" in text and "rival, fp8 cache" in text and text.count(">1.25<") == 6
