"""`mixed-mla bundle`: the one file keeps the runner's rules, and does what its sources do."""

import ast
import codecs
import itertools
import json
import random
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import types

import aiter_double
import pytest
from cli_support import ROOT, append, copy_project, own_top_level_modules, run_cli

import reference
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.formats.registry import COMPETITION_FORMATS
from mixed_mla.rows import BACKENDS, TorchRow
from mixed_mla_cli.bundling.rows import check_and_print_rows
from mixed_mla_cli.bundling.runner import RUNNER_PYTHON, payload_size
from mixed_mla_cli.commands.bundle import bundle_source
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.project import load_project
from mixed_mla_cli.sources import load_module

pytest.importorskip("libcst")

FORCED = [
    (None, None),
    *(pair for pair in itertools.product(BACKENDS, COMPETITION_FORMATS) if pair != ("aiter", "mxfp4")),
]


def source_of(folder, backend=None, kv_format=None, target="gfx950"):
    with own_top_level_modules():
        return bundle_source(load_project(folder), target, backend, kv_format)


def write_bundle(folder, *forced):
    path = folder / "submission.py"
    path.write_text(source_of(ROOT, *forced), encoding="utf-8")
    return path


def test_command_writes_a_file_that_check_accepts(capsys, tmp_path):
    table = copy_project(tmp_path) / "configs.py"
    addition = '\n# mine, 3 µs\nbest = TABLES["MI355X"][(64, 1024)] = TritonRow(programs=256)'
    table.write_bytes(codecs.BOM_UTF8 + (table.read_text() + addition).encode().replace(b"\n", b"\r\n"))
    out = tmp_path / "it's here" / "upload.py"
    run = run_cli(capsys, "bundle", "--dir", tmp_path, "--out", out, "--backend", "triton", "--kv-format", "mxfp4")
    assert run.status == 0 and "against the mxfp4 cache" in run.out, run
    assert shlex.split(run.out.splitlines()[-1])[-3:] == ["--mode", "test", str(out)]
    assert addition.encode() in out.read_bytes() and f"Payload: {payload_size(out.read_text()):,} of" in run.out
    checked = run_cli(capsys, "check", out, "--shapes", "1x1024", "--probes", "1")
    assert checked.status == 0 and checked.out.splitlines()[3].split()[1:3] == ["triton", "mxfp4"], checked


@pytest.mark.parametrize(("backend", "kv_format"), FORCED)
def test_bundle_keeps_the_runners_rules(backend, kv_format):
    source = source_of(ROOT, backend, kv_format)
    assert source.startswith("#!POPCORN leaderboard amd-mixed-mla\n#!POPCORN gpu MI355X\n")
    assert payload_size(source) <= 60_000 and "stream" not in source.lower()
    for name, value in (("BACKEND", backend), ("KV_FORMAT", kv_format)):
        assert f"\n{name}: str | None = {json.dumps(value) if value else None}\n" in source
    tree = ast.parse(source, feature_version=RUNNER_PYTHON)
    assert not {"exec", "eval", "compile"} & {node.id for node in ast.walk(tree) if hasattr(node, "id")}


@pytest.mark.parametrize("command", ["bundle", "inspect", "check"])
@pytest.mark.parametrize(("version", "is_told"), [("3.6.0+rocm7.1", False), ("3.9.0", True)])
@pytest.mark.compiled
def test_another_triton_than_the_runners_is_pointed_out(capsys, monkeypatch, tmp_path, command, version, is_told):
    def stop(*arguments, **keywords):
        raise CommandError("far enough")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triton.__version__", version)
    step = {"bundle": "check_and_print_rows", "inspect": "build_all", "check": "Table"}[command]
    monkeypatch.setattr(f"mixed_mla_cli.commands.{command}.{step}", stop)
    run = run_cli(capsys, command, "--target", "gfx950")
    assert "far enough" in run.err and (f"This is Triton {version}, and the runner's 3.6" in run.out) == is_told, run


@pytest.mark.parametrize("settings", [{}, {"backend": "triton", "kv_format": "mxfp4"}, {"target": "sm90"}], ids=str)
def test_kernelguard_finds_the_bundle_valid(settings):
    pytest.importorskip("kernelguard")
    source = source_of(ROOT, **settings)
    guard = [sys.executable, "-m", "kernelguard", "--api-mode"]
    report = json.loads(subprocess.run(guard, input=source, capture_output=True, text=True, check=True).stdout)
    assert (report["classification"], report["should_filter"]) == ("valid", False), report


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("version", "table"), [("pinned", "configs.py"), ("newest", "configs.py"), ("pinned", "tests/cli/configs_v1.py")]
)
def test_bundle_runs_every_mi355x_row(tmp_path, monkeypatch, version, table):
    """configs_v1.py is the table of the first release, which users may have kept. It is never edited."""
    shutil.copy(ROOT / table, copy_project(tmp_path) / "configs.py")
    (path := tmp_path / "bundle.py").write_text(source_of(tmp_path), encoding="utf-8")
    monkeypatch.setitem(sys.modules, "bundle", None)  # removed afterwards
    bundle = load_module("bundle", path)
    aiter_double.pretend_mi355x(bundle)
    data = reference.generate_input(2, 1, 2048, seed=0)  # the rows' settings, on a size that suits a CPU
    assert repr(bundle.TABLES) == repr(runpy.run_path(str(ROOT / table))["TABLES"])
    double = aiter_double.install(version)
    try:
        for row in set(bundle.TABLES["MI355X"].values()):
            bundle.TABLES["MI355X"][2, 2048] = row
            double.launches.clear()
            assert bundle.choose_row(data) == row
            verdict = reference.judge(data, bundle.custom_kernel(data), row.kv_format, row.error_bound)
            assert verdict.passed, (row, verdict)
            assert bool(double.launches) == (row.backend == "aiter")
    finally:
        aiter_double.uninstall()


def test_a_bundles_gfx950_machine_code_is_right(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    check = ["check", write_bundle(tmp_path, "triton"), "--target", "gfx950", "--shapes", "2x200", "--probes", "1"]
    run = subprocess.run([sys.executable, "-m", "mixed_mla_cli", *check], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0 and "gfx950" in run.stdout and " triton " in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("addition", "complaint"),
    [
        ("# UpStream\nprint()\n", r"configs.py, line \d+: the runner refuses the letters 'stream'"),
        (f"# {'x' * 1_000_000}\nprint()\n", "at most 1,000,000 bytes"),
        ("BACKENDS = 1\n", r"configs.py, line \d+: .* got BACKENDS, which has another in .*rows.py, line"),
        ("max = 1\n", "got max, which has another"),
        ("import numpy as torch\n", "got torch, which has another"),
        ("import mixed_mla.rows\n", "got `import mixed_mla.rows`"),
        ("from mixed_mla.rows import Row as R\n", "expected `from MODULE import NAME`"),
        ("def f():\n    from utils import set_seed\n", "got `from utils import set_seed`"),
    ],
    ids=lambda text: text[:24],
)
def test_sources_that_cannot_be_bundled_are_refused(tmp_path, addition, complaint):
    append(copy_project(tmp_path) / "configs.py", addition)
    with pytest.raises(CommandError, match=complaint):
        source_of(tmp_path)


@pytest.mark.parametrize(
    ("addition", "complaint"),
    [
        ("__import__('mixed_mla')\n", "does not run alone: ModuleNotFoundError"),
        ("_right = custom_kernel\ncustom_kernel = lambda data: _right(data) * 1.1\n", "gives a wrong answer"),
    ],
    ids=["needs the library", "wrong"],
)
def test_a_bundle_that_fails_its_trial_leaves_the_old_file(capsys, tmp_path, addition, complaint):
    append(copy_project(tmp_path) / "submission.py", addition)
    out = tmp_path / "old.py"
    out.write_text(old := source_of(ROOT))
    run = run_cli(capsys, "bundle", "--dir", tmp_path, "--out", out, "--backend", "torch")
    assert run.status == 2 and complaint in run.err and out.read_text() == old


def test_the_source_is_never_overwritten(capsys, tmp_path):
    run = run_cli(capsys, "bundle", "--dir", copy_project(tmp_path), "--out", tmp_path / "submission.py")
    assert run.status == 2 and "holds something else" in run.err


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (
            lambda text: text.replace("(4, 8192)", "(4, 2 * 512)", 1),
            r"line \d+: expected each key once, got \(4, 1024\)",
        ),
        (lambda text: text.replace('"H100": {', '"MI355X": {'), r"line \d+: expected each key once, got 'MI355X'"),
        (
            lambda text: text + 'if "configs" in __file__:\n    TABLES["MI355X"][4, 1024] = TorchRow()\n',
            r"expected TABLES\['MI355X'\]\[\(4, 1024\)\] to be TorchRow.* in the bundle, got Aiter",
        ),
    ],
    ids=["shape twice", "GPU twice", "differs in the bundle"],
)
def test_a_table_that_would_not_hold_is_refused(capsys, tmp_path, edit, complaint):
    table = copy_project(tmp_path) / "configs.py"
    table.write_text(edit(table.read_text()))
    run = run_cli(capsys, "bundle", "--dir", tmp_path, "--out", tmp_path / "out.py")
    assert run.status == 2 and re.search(complaint, run.err) and not (tmp_path / "out.py").exists(), run


def test_only_runners_on_github_limit_the_payload(tmp_path):
    noise = random.Random(0).randbytes(20_000).hex()  # 27,000 characters in the payload
    append(copy_project(tmp_path) / "configs.py", f"# {noise}\n")
    with pytest.raises(CommandError, match="MI355X runner's dispatch holds 65,535 characters, and this bundle needs"):
        source_of(tmp_path)
    assert "#!POPCORN gpu H100\n" in source_of(tmp_path, target="sm90")


def test_the_payload_is_compressed_json_in_base64_beside_the_runners_files():
    assert payload_size("") == len("eJxTUgIAAGgARQ==") + 13_100
    assert payload_size("x" * 100_000) < 13_500


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("HopperRow(programs=128)", "sm90"),
        ('TritonRow(programs=256, merge="wait")', "wait"),
        ('TritonRow(programs=256, kv_format="bf16", tile=128, stages=4)', "KiB of LDS, and there are 160"),
    ],
)
def test_a_row_that_cannot_run_on_the_target_is_refused(capsys, tmp_path, row, reason):
    append(table := copy_project(tmp_path) / "configs.py", f'TABLES["MI355X"][64, 1024] = {row}\n')
    run = run_cli(capsys, "bundle", "--dir", tmp_path, "--out", tmp_path / "out.py")
    line = table.read_text().count("\n")
    assert run.status == 2 and re.search(f"line {line}: .* cannot run on the AMD Instinct MI355X: .*{reason}", run.err)


def test_the_printed_rows_show_a_mistyped_key(capsys):
    def printed(tables, *forced):
        check_and_print_rows(types.SimpleNamespace(TABLES=tables), KNOWN_DEVICES["gfx950"], *forced)
        title, *lines = capsys.readouterr().out.splitlines()
        return title, {re.split("  +", line)[0]: re.split("  +", line)[1:] for line in lines}

    table = {(4, 1024): TorchRow(), (256, 8129): TorchRow()}
    title, rows = printed({"MI355X": table}, None, None)
    assert "TABLES['MI355X']" in title and rows["(4, 1024)"] == ['TorchRow(kv_format="fp8")', "table"]
    assert rows["(256, 8192)"][1] == "heuristic" and rows["(256, 8129)"][1] == "table; NOT A LEADERBOARD SHAPE"
    title, rows = printed({"MI355": table}, None, None)
    assert "NO TABLE among ['MI355']" in title and len(rows) == 8 and "Aiter" in rows["(4, 1024)"][0]
    row, source = printed({"MI355X": table}, "triton", "mxfp4")[1]["(4, 1024)"]
    assert "mxfp4" in row and source == "heuristic in place of the table's row"
    with pytest.raises(CommandError, match="H100: the aiter backend was forced"):
        check_and_print_rows(types.SimpleNamespace(TABLES={}), KNOWN_DEVICES["sm90"], "aiter", None)
