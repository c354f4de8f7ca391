"""`mixed-mla bench`. No test depends on how long anything takes: where times matter, they are made up."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import aiter_double
import peer_doubles
import pytest
import torch
from cli_support import run_cli, write_submission

import mixed_mla
import reference
from mixed_mla.api import decode as library
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla_cli.bench import contest, peers, report, suites, timing
from mixed_mla_cli.bench.answers import Question, exact_answer, worst_error
from mixed_mla_cli.bench.batch import Batch, Paging, paging_for
from mixed_mla_cli.bench.calls import LibraryCall
from mixed_mla_cli.bench.timing import Method, Stopwatch
from mixed_mla_cli.commands import bench as command
from mixed_mla_cli.emulator.aiter import operators
from mixed_mla_cli.workloads import parse_workload, parse_workloads

CPU = torch.device("cpu")
REPORT_V1 = Path(__file__).with_name("report_v1.json")
SERVING = ("--suite", "serving", "--layers", 2)
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="uses stand-ins for the CPU, or too many kernels")


def bench(capsys, tmp_path, *arguments):
    path = tmp_path / "results" / "bench.json"
    run = run_cli(capsys, "bench", "--repeats", "1", "--json", path, *arguments)
    assert path.exists(), run
    return run, json.loads(path.read_text(), parse_constant=pytest.fail)


def make_batch(shape, paging=Paging(), topk=0, group=suites.OWN_GROUP):  # noqa: B008 (a tuple)
    return Batch(suites.Case("serving", group, parse_workload(shape), topk), paging, CPU, seed=0)


def rival(name, kv_format="fp8", times=(), gain=1.0):
    """A peer that answers `gain` times the truth, and takes the next of `times` on each shape."""
    times = iter(times)

    def plan(batch):
        answer, us = exact_answer(batch, Question(kv_format, "bf16")) * gain, next(times, 10.0)
        return lambda cache: lambda: taking(us, answer.clone())

    return peers.Peer(name, "torch", ("cpu",), kv_format, "bf16", plan)


def taking(us, output):
    output.us = us
    return output


@pytest.fixture
def made_up_times(monkeypatch):
    """Our calls take 10 us each, against floors of 8 us and, with evict-first, 7 us."""

    def once(self, call):
        outputs = call()
        return sum(getattr(out, "us", 10.0) for out in (outputs if isinstance(outputs, list) else [outputs]))

    monkeypatch.setattr(Stopwatch, "once", once)
    monkeypatch.setattr(contest, "time_read_floor", lambda stopwatch, method, count, eviction: 8.0 - bool(eviction))


@cpu_only
def test_every_interface_and_format_is_checked_on_a_ragged_batch(capsys, tmp_path):
    options = [
        "--interface",
        "custom_kernel,decode,decode_paged",
        "--page-size",
        "1,16",
        "--heads",
        "4",
        "--q-len",
        "2",
    ]
    run, found = bench(capsys, tmp_path, "--shapes", "70+0+2x19", "--kv-format", "bf16,fp8,fp8_ds_mla,mxfp4", *options)
    assert run.status == 0, run
    assert len(found["results"]) == len(found["geomeans"]) == 4 * 4 and "decode_paged:16 mxfp4" in found["geomeans"]
    for result in found["results"]:
        assert result["kv_format"] == result["forced_format"] and 0 < result["error"] < 0.005
        assert all(result[field] > 0 for field in ("median_us", "host_us", "floor_us", "uniform_us"))
    assert found["versions"]["torch"] == torch.__version__


@cpu_only
def test_each_input_form_is_passed_as_named_and_chosen_for_as_the_library_does(monkeypatch):
    def describe(problem):
        layouts = [t if t is None else (t.shape, t.stride(), t.dtype) for t in problem.tensors]
        return repr((layouts, problem.kv_layout, problem.shape, problem.causal, problem.math, problem.kv_scale))

    real, ran = library.prepare_library_call, []
    monkeypatch.setattr(library, "prepare_library_call", lambda *given: ran.append(real(*given)) or ran[-1])
    forms = [*suites.INPUT_FORMS, "ragged_q_no_hint", "decode_sparse", "decode"]
    for form in forms:
        call = LibraryCall(form, "fp8", "fp8", "fp8")
        batch = make_batch("70+30 h4", call.paging("serving"), topk=8 * (form == "decode_sparse"))
        call.bind(batch, batch.cache("fp8"))()
        problem, row = call.choose(batch, batch.cache("fp8"), None)
        assert (describe(problem), row) == (describe(ran[-1].problem), ran[-1].row) and problem.tensors.kv.is_meta
    assert len({describe(prepared.problem) for prepared in ran}) == len(forms) - 1  # the hint is the mean here


@cpu_only
@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
def test_a_blank_cache_is_laid_out_as_the_real_one(kv_format):
    batch = make_batch("700+30")
    blank, real = ([(t.shape, t.dtype) for t in make(kv_format)] for make in (batch.blank_cache, batch.cache))
    assert blank == real


@cpu_only
def test_the_serving_suite_runs_every_form_and_setting(capsys, tmp_path):
    options = ["--kv-format", "fp8,mxfp4", "--q-dtype", "bf16,fp8", "--math", "16-bit,fp8", "--between-layers"]
    run, found = bench(capsys, tmp_path, *SERVING, "--group", "mixed,forms", "--shapes", "70+30h4q2", *options)
    assert run.status == 0 and run.out.count("x the plain call") == 8 * 4 + 6, run
    assert len(found["geomeans"]) == (2 + 9) * 4 + (2 + 7)  # two queries cannot be 3-D; MXFP4 has no pair or number
    assert "mixed: ragged_q_no_hint fp8, fp8 Q, fp8 math" in found["geomeans"] and found["between_layers"]


@cpu_only
def test_every_peer_is_right_in_every_suite(capsys, tmp_path, monkeypatch):
    peer_doubles.install(monkeypatch)
    monkeypatch.setattr(contest, "installed_peers", lambda _: peers.installed_peers(KNOWN_DEVICES["sm90"]))
    options = ["--suite", "leaderboard,serving,sparse", "--group", "narrow,mixed", "--topk", 64, "--layers", 2]
    run, found = bench(capsys, tmp_path, "--shapes", "130+40h20q2", *options)
    dense = ["flashmla-fp8", "flashmla-bf16", "fa3", "flashinfer"]
    expected = {"leaderboard": dense, "narrow": dense, "mixed": dense[2:], "sparse": ["flashmla-sparse"]}
    assert run.status == 0 and "plans in each call" not in run.out
    for result in found["results"]:
        assert [peer["name"] for peer in result["peers"] if peer["error"] < 0.005] == expected[result["group"]], run.out


def test_the_aiter_peer_hands_over_a_valid_plan():
    def decode_persistently(q, kv, out, *offsets_and_q_len, sm_scale, q_scale, kv_scale, **plan):
        """The double models only the first of this mode's two launches."""
        *offsets, q_len = offsets_and_q_len
        work = [plan[name] for name in ("work_meta_data", "work_indptr", "work_info_set")]
        merges = [plan[name] for name in ("reduce_indptr", "reduce_final_map", "reduce_partial_map")]
        parts = [torch.empty(len(merges[-1]), 1, 16, width) for width in (512, 1)]
        aiter.mla_decode_stage1_asm_fwd(
            q, kv, *offsets, None, *work, q_len, 1, 1, sm_scale, *parts, out, q_scale, kv_scale
        )
        operators.mla_reduce_v1(*parts, *merges, q_len, out)

    batch = make_batch("700+300")
    aiter_double.install("pinned")
    try:
        aiter = sys.modules["aiter"]
        aiter.mla.mla_decode_fwd = decode_persistently
        out = peers.PEERS[-1].plan(batch)(batch.cache("fp8"))()
        assert worst_error([out], exact_answer(batch, Question("fp8", "fp8"))) < 0.05
    finally:
        aiter_double.uninstall()


@cpu_only
def test_figures_follow_from_the_times_and_name_the_fastest_peer(capsys, tmp_path, made_up_times, monkeypatch):
    rivals = [rival("erratic", times=[5, 80]), rival("steady", "bf16", [15, 15]), rival("wrong", times=[1, 1], gain=2)]
    monkeypatch.setattr(peers, "PEERS", rivals)
    run, found = bench(capsys, tmp_path, *SERVING, "--shapes", "2x500,1x100")
    assert [result["gb_per_s"] for result in found["results"]] == pytest.approx([57.6, 5.76])
    assert [result["peer"]["name"] for result in found["results"]] == ["erratic", "steady"]
    assert run.status == 0 and run.out.count("failed: error bound failed: relative error 100.00%") == 2
    assert "1.25      0.50  over erratic" in run.out and "1.25      1.50  over steady" in run.out
    assert run.out.splitlines()[-1] == (
        "Geomean, own: decode_paged fp8: 10.0 us (of the means, 10.0), 1.250x the read floor (8.0 us), 2.000x as fast "
        "as erratic (20.0 us, the fastest on this cache), 1.500x as fast as steady (15.0 us, the fastest peer)"
    )


@cpu_only
def test_the_sparse_suite_counts_the_listed_tokens(capsys, tmp_path, made_up_times):
    _, found = bench(capsys, tmp_path, "--suite", "sparse", "--shapes", "500+20q2", "--topk", 80)
    assert found["results"][0]["gb_per_s"] == pytest.approx(2 * (80 + 20) * 656 / 10e3)


@cpu_only
@pytest.mark.parametrize(("floors", "flagged"), [((11.0, 9.0), False), ((12.0, 11.0), True)])
def test_only_a_time_below_both_floors_is_flagged(capsys, tmp_path, made_up_times, monkeypatch, floors, flagged):
    monkeypatch.setattr(contest, "time_read_floor", lambda stopwatch, method, count, eviction: floors[bool(eviction)])
    run, found = bench(capsys, tmp_path, "--shapes", "1x64")
    assert found["results"][0]["below_floor"] == ("BELOW THE READ FLOOR" in run.out) == flagged


def test_a_wrong_answer_is_not_timed(capsys, tmp_path):
    file = write_submission(tmp_path / "half.py", keep="positions % 2 == 0")
    run, found = bench(capsys, tmp_path, file, "--shapes", "1x1024", "--no-peer")
    assert run.status == 1 and "FAIL: error bound failed" in run.out
    assert found["results"][0]["median_us"] is None and found["geomeans"] == {}


@cpu_only
@pytest.mark.parametrize("fault", ["1% off", "one layer", "only at first", "leaves its output"])
def test_a_library_call_is_held_to_its_rows_bound_in_every_layer_and_call(capsys, tmp_path, monkeypatch, fault):
    real, outputs = mixed_mla.decode_paged, []

    def faulty(**arguments):
        outputs.append(real(**arguments))
        if fault == "leaves its output":
            return outputs[0]
        is_wrong = {"one layer": len(outputs) % 2 == 0, "only at first": len(outputs) > 2}.get(fault, True)
        return outputs[-1] * (1.01 if is_wrong else 1)

    monkeypatch.setattr(mixed_mla, "decode_paged", faulty)
    run, found = bench(capsys, tmp_path, *SERVING, "--shapes", "1x64")
    assert run.status == 1 and "(at most 0.5%)" in run.out and found["results"][0]["median_us"] is None


@cpu_only
def test_a_row_that_cannot_run_spoils_no_other(capsys, tmp_path):
    rows = ["--row", "HopperRow(programs=8)", "--row", "TorchRow()"]
    run, found = bench(capsys, tmp_path, *SERVING, "--shapes", "1x64", *rows)
    assert run.status == 1 and "cannot run this call" in found["results"][0]["failure"]
    assert list(found["geomeans"]) == ["own: decode_paged fp8, TorchRow()"]


@cpu_only
def test_after_a_fault_that_takes_the_device_a_new_process_carries_on(capfd, tmp_path, monkeypatch):
    real = mixed_mla.decode_paged

    def faulty(**arguments):
        if len(arguments["kv_lens"]) == 2 and arguments["kv_scale"] is not None:
            raise RuntimeError("CUDA error: an illegal memory access\nadvice")
        return real(**arguments)

    monkeypatch.setattr(mixed_mla, "decode_paged", faulty)
    monkeypatch.setattr(contest.Bench, "device_works", lambda self: False)
    run, found = bench(capfd, tmp_path, *SERVING, "--shapes", "1x64,2x64,3x64", "--kv-format", "fp8,bf16")
    reason = "it faulted on 2x64: RuntimeError: CUDA error: an illegal memory access"
    assert [result["failure"] for result in found["results"]] == [None, None, reason, None, reason, None]
    assert run.status == 1 and "Geomean, own: decode_paged bf16" in run.out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--group wide", "--group: expected --suite serving, got leaderboard"),
        ("--suite serving --topk 64", "--topk: expected --suite sparse"),
        ("--math fp8", "--math: expected --suite or --interface"),
        ("--suite serving --row TritonRow(programs=0)", "programs must be an int from 1"),
        ("--peers aiter --no-peer", "--peers: expected peers that are installed"),
        ("--shapes 4x64q9", "from 1 to 8, got '9'"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(capsys, arguments, complaint):
    run = run_cli(capsys, "bench", *arguments.split())
    assert run.status == 2 and complaint in run.err


def test_the_answers_agree_with_the_reference_across_chunks():
    batch = make_batch("3+0+3000+90+70 h2 q2", Paging(1, False), group=suites.SERVING_GROUPS["mixed"])
    data = batch.q("bf16").values, {"bf16": batch.cache("bf16").values[:, 0]}, batch.qo_indptr, batch.page_indptr
    expected = reference.exact_attention((*data, {"sm_scale": 1 / 24}), "bf16")
    assert (exact_answer(batch, Question("bf16", "bf16")) - expected).abs().max() < 1e-12


def test_the_serving_suite_is_shaped_as_engines_call():
    for group in suites.SERVING_GROUPS.values():
        assert all(
            (shape.heads * shape.q_len > 32) == ("wide" in group.name) for shape in parse_workloads(group.shapes)
        )
    lengths = torch.tensor(parse_workload("256xnormal:2048").kv_lens, dtype=torch.float64)
    assert lengths.mean() == 2048 and lengths.std() == pytest.approx(1024, rel=0.15) and lengths.min() > 8
    batch = make_batch("9x200 q2", paging_for("serving"), topk=256)
    assert batch.block_table.shape == (9, 2560) and batch.page_ids.tolist() != sorted(batch.page_ids.tolist())
    own = batch.slots_of(torch.tensor([[1]]), torch.arange(256))[0].tolist()
    assert sorted(batch.indices[3].tolist()) == sorted(own) and batch.indices[3].tolist() != own


def test_each_layer_has_its_own_cache_and_an_unrelated_kernel_before_it(monkeypatch):
    cache, events = make_batch("1x64").cache("mxfp4"), []
    assert all(one.data_ptr() != other.data_ptr() for one, other in zip(cache, cache.clone(), strict=True))
    monkeypatch.setattr(torch.Tensor, "add_", lambda *_: events.append("unrelated"))
    for has_separator in (False, True):
        Method(2, True, has_separator).step([lambda: events.append("layer")] * 2, CPU)()
    assert events == ["layer", "layer", "unrelated", "layer", "unrelated", "layer"]


def test_the_floor_reads_every_byte(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "random_", lambda self: self.fill_(1))
    read_call = pytest.importorskip("mixed_mla_cli.bench.read_floor").read_call
    assert read_call(2 * 16384 + 1, "", torch.device(device))().tolist() == [4096] * 3


@pytest.mark.gpu
def test_the_serving_suite_runs_in_a_graph_beside_the_installed_peers(capsys, tmp_path):
    options = ["--suite", "leaderboard,serving", "--interface", "graph", "--between-layers"]
    run, found = bench(capsys, tmp_path, "--shapes", "700+65", *options)
    assert run.status == 0 and "failed" not in run.out and "stopped" not in run.out and len(found["geomeans"]) == 2, run


def test_a_report_of_version_1_opens_whole_and_may_be_replaced(capsys, tmp_path):
    old = json.loads(REPORT_V1.read_text())
    new = json.loads(report.to_json(KNOWN_DEVICES["sm90"], {}, report.from_json(REPORT_V1.read_bytes())[1]))
    assert all(was.items() <= now.items() for was, now in zip(old["results"], new["results"], strict=True))
    assert old["geomeans"]["custom_kernel"].items() <= new["geomeans"]["custom_kernel"].items()
    (tmp_path / "results").mkdir()
    shutil.copy(REPORT_V1, tmp_path / "results/bench.json")
    _, found = bench(capsys, tmp_path, "--shapes", "1x64", "--backend", "torch", "--no-peer")
    assert found.keys() > old.keys() and found["version"] == 2


@cpu_only
def test_the_chart_joins_reports_of_both_versions(capsys, tmp_path, made_up_times, monkeypatch):
    draw = pytest.importorskip("benchmarks.chart").main
    monkeypatch.setattr(peers, "PEERS", [rival("slow", times=[40]), rival("$fast$", times=[20])])
    bench(capsys, tmp_path, *SERVING, "--group", "wide", "--shapes", "1x64", "--kv-format", "bf16,fp8")
    arguments = [str(REPORT_V1), str(tmp_path / "results/bench.json"), str(chart := tmp_path / "chart.svg")]
    for _ in range(2):
        draw(arguments)
    text = chart.read_text()
    assert "2x50" in text and "FlashInfer, bf16 cache" in text and "$fast$, fp8 cache" in text and "slow" not in text
    assert text.count(">1.25<") >= 8 and text.count(">2.50<") >= 2 and text.count("mixed-mla, fp8 cache") == 2
    chart.write_text("<svg>mine</svg>")
    with pytest.raises(SystemExit):
        draw(arguments)
    assert chart.read_text() == "<svg>mine</svg>"


@cpu_only
def test_options_reach_every_layers_call(capsys, tmp_path, monkeypatch):
    real, events = mixed_mla.decode_paged, []
    monkeypatch.setattr(mixed_mla, "decode_paged", lambda **given: events.append(given) or real(**given))
    monkeypatch.setattr(Method, "step", lambda *given, step=Method.step: events.append(given[0]) or step(*given))
    options = ["--between-layers", "--math", "fp8", "--backend", "torch", "--page-size", 16]
    assert bench(capsys, tmp_path, *SERVING, "--shapes", "1x64", *options)[0].status == 0
    method, first, second, *_ = events
    assert method == Method(2, True, True) and first["kv_pages"].data_ptr() != second["kv_pages"].data_ptr()
    assert (second["math"], second["row"], second["kv_pages"].shape[1]) == ("fp8", mixed_mla.TorchRow(), 16)


@cpu_only
def test_an_interrupted_run_keeps_its_shapes_and_only_the_named_peers_run(capsys, tmp_path, monkeypatch):
    def times():
        yield 10.0
        raise KeyboardInterrupt

    monkeypatch.setattr(peers, "PEERS", [rival("fa3", times=times()), rival("aiter")])
    run, found = bench(capsys, tmp_path, "--shapes", "1x64,2x64", "--peers", "fa3")
    assert run.status == 130 and [[peer["name"] for peer in one["peers"]] for one in found["results"]] == [["fa3"]]


def test_a_peer_that_failed_a_shape_has_no_geomean():
    def result(*times):
        rivals = [report.PeerResult(name, "fp8", us) for name, us in zip(("quick", "slow"), times, strict=True)]
        return report.Result("1x1", 1, 1, 16, 1, "decode", None, median_us=1.0, peers=rivals)

    assert report.geomeans([result(1.0, 4.0), result(None, 9.0)])["decode"]["peers_us"] == {"slow": pytest.approx(6)}
    with pytest.raises(ValueError, match="version 2 or older, got 3"):
        report.from_json(b'{"version": 3}')


def test_on_a_gpu_the_floor_is_one_layers_share_of_a_replay(monkeypatch):
    read_floor, cuda, events = pytest.importorskip("mixed_mla_cli.bench.read_floor"), mock.MagicMock(), []
    cuda.CUDAGraph().capture_begin = lambda: events.append("begin")
    cuda.CUDAGraph().capture_end = lambda: events.append("end")
    cuda.CUDAGraph().replay = lambda: events.append("replay")
    cuda.Event().elapsed_time.return_value = 0.006  # ms
    cuda.set_sync_debug_mode = events.append
    monkeypatch.setattr(timing, "torch", mock.MagicMock(cuda=cuda))
    monkeypatch.setattr(read_floor, "read_call", lambda *_: lambda: events.append("read"))
    stopwatch = Stopwatch(torch.device("cuda"), lambda: events.append("flush"), repeats=1)
    assert contest.time_read_floor(stopwatch, Method(2, is_graph=True), 64) == pytest.approx(3)
    assert " ".join(events) == "read read error read read default begin read read end flush replay flush replay"


@cpu_only
def test_every_row_that_will_run_is_compiled_ahead(capsys, tmp_path, monkeypatch):
    precompile, ahead = pytest.importorskip("mixed_mla.runtime.precompile"), []
    monkeypatch.setattr(precompile, "precompile", lambda pairs: ahead.extend(pairs) or {})
    real = command._measure
    monkeypatch.setattr(command, "_measure", lambda *given: command._compile(*given[:2]) or real(*given))
    options = ["--suite", "leaderboard,serving,sparse", "--group", "forms", "--kv-format", "fp8,mxfp4", "--topk", 8]
    _, found = bench(capsys, tmp_path, "--shapes", "1x64", "--interface", "custom_kernel,decode", *options)
    assert [repr(row) for _, row in ahead] == [result["row"] for result in found["results"]]
