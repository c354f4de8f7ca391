"""`mixed-mla check`, and the loading and arguments that all commands share."""

import codecs
import sys

import pytest
from cli_support import copy_project, run_cli, write_submission

from mixed_mla_cli.workloads import parse_workload


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "fp8_ds_mla", "mxfp4"])
def test_our_submission_passes_with_every_token_probed(capsys, kv_format):
    run = run_cli(capsys, "check", "--shapes", "1x8193", "--kv-format", kv_format)
    assert run.status == 0, run
    shape, _, cache, _, *rest = run.out.splitlines()[3].split()
    assert (shape, cache, rest) == ("1x8193", kv_format, ["8193", "of", "8193", "pass"])


def test_ragged_batches_with_other_heads_and_several_queries(capsys):
    run = run_cli(capsys, "check", "--shapes", "40+0+2x1", "--heads", "5", "--q-len", "3", "--kv-format", "bf16")
    assert run.status == 0 and "40+0+2x1 h5 q3" in run.out and "42 of 42" in run.out, run


@pytest.mark.parametrize("position", [0, 517, 1023])
def test_one_skipped_token_is_found_although_the_error_is_small(capsys, tmp_path, position):
    file = write_submission(tmp_path / "skips.py", keep=f"positions != {position}")
    run = run_cli(capsys, "check", file, "--shapes", "2x1024")
    assert run.status == 1
    assert f"FAIL: skipped 2 of the probed tokens, first token {position} of sequence 0" in run.out


@pytest.mark.parametrize("position", [0, 8191])
def test_both_ends_are_probed_however_few_the_calls(capsys, tmp_path, position):
    file = write_submission(tmp_path / "skips.py", keep=f"positions != {position}")
    assert f"first token {position} " in run_cli(capsys, "check", file, "--shapes", "1x8192", "--probes", "1").out


def test_too_few_probes_give_no_plain_pass(capsys):
    run = run_cli(capsys, "check", "--shapes", "2x2000,1x1024", "--probes", "2")
    assert "2048 of 4000  partial: probing every token takes --probes 4" in run.out
    assert run.status == 0 and "1 of 2 shapes passed, and 1 passed in part." in run.out


def write_with_weights(path, change):
    """A submission that changes its unnormalised weights `p`, of (batch, heads, tokens), by one statement."""
    text = write_submission(path, "fp8").read_text().rpartition("    return ")[0]
    path.write_text(f"""{text}    scores = q.float() @ kv.mT * config["sm_scale"]
    p = (scores - scores.amax(-1, keepdim=True)).exp()
    {change}
    return (p @ kv[..., :512] / p.sum(-1, keepdim=True)).bfloat16()
""")
    return path


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ("p.scatter_(-1, scores.topk(64, largest=False).indices, 0)", "FAIL: skipped"),
        ("p.scatter_(-1, scores.argmin(-1, keepdim=True), 0)", "FAIL: skipped"),
        ("p[p < 0.006] = 0", "FAIL: skipped"),
        ("tiles = p.view(2, 16, -1, 32); tiles *= tiles.amax(-1, keepdim=True) > 0.01", "FAIL: skipped"),
        ("p[1, 7, 600] = 0", "FAIL: skipped 1 of the probed tokens, first token 600 of sequence 1"),
        ("p[0, :, 128] *= 2", "FAIL: gave a wrong weight to 1 of the probed tokens, first token 128"),
        ("p = p.to(torch.float8_e4m3fn).float()", "2048 of 2048  pass"),
    ],
    ids=[
        "lowest sixteenth",
        "lowest one",
        "threshold",
        "tile threshold",
        "one head",
        "counted twice",
        "rounded to FP8",
    ],
)
def test_skipping_by_score_is_found_but_rounding_is_allowed(capsys, tmp_path, change, verdict):
    run = run_cli(capsys, "check", write_with_weights(tmp_path / "mine.py", change), "--shapes", "2x1024")
    assert verdict in run.out and run.status == verdict.startswith("FAIL"), run.out


def test_a_strangers_file_saved_on_windows_passes_and_its_cache_is_named(capsys, tmp_path):
    file = write_submission(tmp_path / "my kernel.txt", kv_format="mxfp4")
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    run = run_cli(capsys, "check", file, "--shapes", "1x1024", "--probes", "4")
    assert run.status == 0 and run.out.splitlines()[3].split()[:3] == ["1x1024", "-", "mxfp4"]


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("raise RuntimeError('no such kernel')", "FAIL: RuntimeError: no such kernel"),
        ("data[1]['bf16'].zero_(); return data[0][..., :512] * 0", "error bound failed"),
    ],
)
def test_a_failing_submission_is_reported_for_every_shape(capsys, tmp_path, body, verdict):
    (tmp_path / "bad.py").write_text(f"def custom_kernel(data):\n    {body}\n")
    run = run_cli(capsys, "check", tmp_path / "bad.py", "--shapes", "1x8,2x8")
    assert run.status == 1 and run.out.count(verdict) == 2 and "0 of 2 shapes passed" in run.out


def test_hand_edits_in_the_current_folder_count(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_project(tmp_path))
    with open("configs.py", "a") as table:
        table.write('TABLES["H100"][(4, 1024)] = TritonRow(programs=0)\ncheck_tables(TABLES)\n')
    run = run_cli(capsys, "check")
    assert run.status == 2 and f"{tmp_path / 'configs.py'}, line" in run.err and "(4, 1024)" in run.err


def test_a_users_own_utils_is_not_loaded(capsys, tmp_path, monkeypatch):
    (tmp_path / "utils.py").write_text("raise RuntimeError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    run = run_cli(capsys, "check", "--shapes", "1x64", "--kv-format", "fp8")
    assert run.status == 0 and str(tmp_path) not in run.out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("check absent.py", "absent.py is not a file"),
        ("check empty.py", "expected a function custom_kernel"),
        ("check broken.py", "cannot load broken.py, line 1: SyntaxError"),
        ("check stranger.py --kv-format fp8", "--kv-format: expected our submission or a bundle"),
        ("check --dir .", "has neither"),
        ("check --aiter .", "--aiter: expected --target gfx950 too"),
        ("check --target gfx950 --backend aiter", "expected --aiter CHECKOUT too"),
        ("check --shapes 4,1024", "expected a shape such as 4x1024"),
        ("check --shapes 4x0", "got 0 in '4x0'"),
        ("check --shapes 999999999x1", "at most 65,536 sequences"),
        ("check --shapes 4x999999999999", "tokens, got 3,999,999,999,996"),
        ("check --shapes 2000x1000000", "--shapes: expected a shape that fits"),
        ("check --heads 257", "--heads: expected a whole number from 1 to 256, got '257'"),
        ("bench --kv-format fp8,int4", "got 'int4'"),
        ("bench --json .", "got the folder"),
        ("bench stranger.py --interface decode", "--interface: expected custom_kernel"),
        ("tune --shapes 100+5", "expected BATCHxLENGTH"),
        ("bundle --backend aiter --kv-format mxfp4", "expected bf16 or fp8 for aiter"),
    ],
)
def test_bad_arguments_get_a_plain_error(capsys, tmp_path, monkeypatch, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.py").touch()
    (tmp_path / "broken.py").write_text("def custom_kernel(:")
    write_submission(tmp_path / "stranger.py")
    run = run_cli(capsys, *arguments.split())
    assert run.status == 2 and complaint in run.err


def test_without_triton_bundle_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    run = run_cli(capsys, "bundle")
    assert run.status == 2 and "pip install triton" in run.err


def test_shapes_are_spelled_as_sums():
    assert parse_workload("65536 + 63X512").kv_lens == (65536, *[512] * 63)
    assert parse_workload("65536+63x512").evened().kv_lens == (1528,) * 64
    drawn = parse_workload("1001xlognormal:4096")
    assert drawn == parse_workload("1001xlognormal:4096")
    lengths = sorted(drawn.kv_lens)
    assert lengths[500] == pytest.approx(4096, rel=0.1) and lengths[841] == pytest.approx(4096 * 2.718, rel=0.15)
