"""`mixed-mla tune`: the search, with made-up times, and the editing of configs.py."""

import codecs
import math
import sys

import pytest
from cli_support import copy_project, run_cli

from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.rows import HopperRow, TorchRow, TritonRow
from mixed_mla_cli.commands import tune
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.tuning.search import beats, search
from mixed_mla_cli.workloads import parse_workload

table_edit = pytest.importorskip("mixed_mla_cli.tuning.table_edit")  # for libcst

A, B, C, D = (TritonRow(programs=programs) for programs in (1, 2, 3, 4))


class MadeUpStopwatch:
    """Takes what a call returns for its time."""

    repeats = 8

    def once(self, call):
        return call()


def search_among(times, wrong=(), deadline=math.inf):
    def find_fault(row, output):
        return "wrong" if row in wrong else None

    return search(A, [A, B, C, D], times.__getitem__, find_fault, MadeUpStopwatch(), deadline)


def test_search_takes_the_fastest_row_that_runs_and_is_accurate():
    outcome = search_among({A: 10, B: 1, D: 8}, wrong=[B])
    assert (outcome.best, outcome.tried, set(outcome.dropped)) == (D, 4, {B, C})


def test_search_keeps_the_current_row_against_a_tiny_gain():
    assert search_among({A: 100, B: 99.5, C: 200, D: 200}).best == A


def test_search_replaces_a_wrong_current_row_even_by_a_slower_one():
    assert search_among({A: 1, B: 5, C: 4, D: 6}, wrong=[A]).best == C
    with pytest.raises(CommandError, match="no row ran within the error bound"):
        search_among({A: 1}, wrong=[A])


def test_search_stops_at_the_deadline():
    outcome = search_among({A: 10, B: 1, C: 1, D: 1}, deadline=-math.inf)
    assert (outcome.best, outcome.tried) == (A, 1)


def test_a_gain_must_exceed_the_noise():
    steady, noisy = [99.9, 100, 100.1] * 3 + [900], [80, 100, 120] * 3
    assert beats([time - 5 for time in steady], steady)
    assert not beats([time - 5 for time in noisy], noisy)


BEFORE = """\
from mixed_mla.rows import TritonRow

TABLES = {
    # mine, 3 µs faster
    "H100": {
        (4, 1024): TritonRow(programs=1),  # keep this

        (4,8192): TritonRow(
            programs=2,  # and this
        ),
        (8, 64): TritonRow(programs=3)  # no comma, here
    },
    "µGPU": {(4, 1024): TritonRow(programs=4)}
}
"""
AFTER = """\
from mixed_mla.rows import HopperRow, TorchRow, TritonRow

TABLES = {
    # mine, 3 µs faster
    "H100": {
        (4, 1024): HopperRow(kv_format="fp8", programs=128, stages=3),  # keep this

        # and this
        (4,8192): TritonRow(kv_format="bf16", programs=7),
        (8, 64): TritonRow(programs=3),  # no comma, here
        (9, 9): TorchRow(kv_format="fp8"),
    },
    "µGPU": {(4, 1024): TritonRow(kv_format="fp8", programs=1)},
    "A100": {
        (1, 2): TritonRow(kv_format="fp8", programs=2),
    },
}
"""


@pytest.mark.parametrize(("mark", "newline"), [(b"", "\n"), (codecs.BOM_UTF8, "\r\n")])
def test_writing_rows_keeps_everything_else(tmp_path, monkeypatch, mark, newline):
    monkeypatch.setitem(sys.modules, "configs", None)  # restored afterwards
    path = tmp_path / "configs.py"
    path.write_bytes(mark + BEFORE.replace("\n", newline).encode())
    path.chmod(0o640)
    rows = {(4, 1024): HopperRow(programs=128, stages=3), (4, 8192): TritonRow(kv_format="bf16", programs=7)}
    table_edit.write_rows(path, "H100", rows | {(9, 9): TorchRow()})
    table_edit.write_rows(path, "µGPU", {(4, 1024): A})
    table_edit.write_rows(path, "A100", {(1, 2): B})
    assert path.read_bytes() == mark + AFTER.replace("\n", newline).encode()
    assert path.stat().st_mode & 0o777 == 0o640 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{\n  (1, 1): (\n    ONE  # why\n  )\n }", "{\n  (1, 1): (\n    ONE  # why\n  ),\n  (4, 8192): NEW,\n }"),
        ("{(1, 1): (ONE)}", "{(1, 1): (ONE),\n        (4, 8192): NEW,\n    }"),
        ("{\n\t(1, 1): ONE,  # a\n\t# b\n}", "{\n\t(1, 1): ONE,  # a\n\t# b\n\t(4, 8192): NEW,\n}"),
        ("{  # none yet\n    }", "{  # none yet\n        (4, 8192): NEW,\n    }"),
        ("{(4, 8 * 1024): (ONE)}", "{(4, 8 * 1024): NEW}"),
        ("{(4, 8192): ONE, (4, 8_192): ONE}", "{(4, 8192): ONE, (4, 8_192): NEW}"),
        ("{**{(4, 8192): ONE}}", "{**{(4, 8192): ONE},\n        (4, 8192): NEW,\n    }"),
    ],
)
def test_a_row_is_written_however_the_table_is_laid_out(tmp_path, monkeypatch, before, after):
    monkeypatch.setitem(sys.modules, "configs", None)
    text = 'import mixed_mla\n%sONE = mixed_mla.TorchRow()\nTABLES: dict = {"H100": %s}'
    (path := tmp_path / "configs.py").write_text(text % ("", before))
    table_edit.write_rows(path, "H100", {(4, 8192): A})
    new = after.replace("NEW", 'TritonRow(kv_format="fp8", programs=1)')
    assert path.read_text() == text % ("from mixed_mla.rows import TritonRow\n", new)


def test_a_gpus_name_is_written_as_text(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "configs", None)
    (path := tmp_path / "configs.py").write_text("from mixed_mla.rows import (\n  HopperRow,\n)\nTABLES = {}\n")
    table_edit.write_rows(path, name := 'A "B" \\ \n', {(1, 1): A})
    assert sys.modules["configs"].TABLES == {name: {(1, 1): A}}
    assert "(\n  HopperRow,\n  TritonRow,\n)" in path.read_text()


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (BEFORE + 'TABLES["H100"][4, 1024] = TritonRow(programs=9)\n', "overrides the new rows"),
        (BEFORE.partition("TABLES")[0] + "TABLES = dict(H100={})\n", "written out as a dict"),
    ],
)
def test_a_table_that_cannot_be_edited_is_left_alone(tmp_path, monkeypatch, source, complaint):
    monkeypatch.setitem(sys.modules, "configs", None)
    path = tmp_path / "configs.py"
    path.write_text(source)
    with pytest.raises(CommandError, match=complaint):
        table_edit.write_rows(path, "H100", {(4, 1024): B})
    assert path.read_text() == source and list(tmp_path.iterdir()) == [path]


def test_tune_writes_only_when_asked_and_check_then_uses_the_row(capsys, tmp_path):
    table = copy_project(tmp_path) / "configs.py"
    original = table.read_text()
    tune = ("tune", "--dir", tmp_path, "--shapes", "2x96", "--kv-format", "bf16", "--backend", "torch", "--repeats", 5)
    line = '(2, 96): TorchRow(kv_format="bf16"),'
    assert line in run_cli(capsys, *tune).out and table.read_text() == original
    assert run_cli(capsys, *tune, "--write").status == 0 and line in table.read_text()
    assert set(original.splitlines()) < set(table.read_text().splitlines())
    checked = run_cli(capsys, "check", "--dir", tmp_path, "--shapes", "2x96")
    assert checked.out.splitlines()[3].split()[:3] == ["2x96", "torch", "bf16"]


@pytest.mark.interpreter
def test_tune_drops_a_row_whose_answer_is_wrong(capsys, tmp_path, monkeypatch):
    with (copy_project(tmp_path) / "submission.py").open("a") as file:
        file.write("def run_row(data, row):\n    return answer * (1.01 if row == wrong else 1)\n")
        file.write("import reference\nanswer = reference.ref_kernel(reference.generate_input(1, 1, 64, seed=0))\n")
        file.write("from mixed_mla.rows import TritonRow\nwrong = TritonRow(programs=2)\n")
    monkeypatch.setattr(tune, "candidate_rows", lambda *_: [B, C, TritonRow(programs=4, math="fp8")])
    run = run_cli(capsys, "tune", "--dir", tmp_path, "--shapes", "1x64", "--backend", "triton")
    assert 'dropped TritonRow(kv_format="fp8", programs=2): an error of 1.' in run.out
    assert "tried 3 of 3" in run.out  # the current row, B and C: FP8 math was not admitted


def test_only_candidates_whose_kernels_built_are_timed(capsys, monkeypatch):
    def build_only_two_stages(variants, jobs, deadline):
        distinct = list(dict.fromkeys(variants))
        assert [variant.stages for variant in distinct] == [3, 1, 2]  # the likeliest first
        return {distinct[0]: "too large", distinct[1]: precompile.OUT_OF_TIME}

    precompile = pytest.importorskip("mixed_mla.runtime.precompile")
    monkeypatch.setattr(precompile, "compile_variants", build_only_two_stages)
    one, three = (TritonRow(programs=1, stages=stages) for stages in (1, 3))
    plans = {parse_workload("4x1024"): [three, A, one, B], parse_workload("8x1024"): [one, three, TorchRow()]}
    tune._keep_compiled(plans, KNOWN_DEVICES["sm90"], jobs=1, deadline=math.inf)
    assert list(plans.values()) == [[three, A, B], [one, TorchRow()]]  # a current row is always tried
    printed = capsys.readouterr().out
    assert printed.count("does not build: too large") == 1 and "with 1 variants left" in printed
