"""Users' files: which ones a command reads, how it reports their faults, and what it may replace."""

import codecs
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from cli_support import ROOT, append, copy_project, run_cli, write_submission

from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.files import Output

SMALL = ("--shapes", "1x256")
COMMANDS = [("check", *SMALL), ("bench", *SMALL), ("tune", *SMALL, "--write"), ("bundle",)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def runners_folder(folder):
    for name in ("task", "utils", "reference", "eval"):
        (folder / f"{name}.py").write_text("import aiter\n")
    write_submission(folder / "submission.py", keep="positions % 2 == 0")
    return folder


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    "table", [None, "raise SystemExit", (ROOT / "configs.py").read_text()], ids=["no", "odd", "our"]
)
def test_the_folders_submission_is_the_one_run(capsys, runners_folder, command, table):
    if table:
        (runners_folder / "configs.py").write_text(table)
    run = run_cli(capsys, command, *SMALL)
    assert run.status == 1 and f"Submission: {runners_folder / 'submission.py'}\n" in run.out


@pytest.mark.parametrize("command", [("tune", *SMALL), ("bundle",)])
def test_commands_that_need_a_table_do_not_turn_to_the_installed_one(capsys, runners_folder, command):
    run = run_cli(capsys, *command)
    assert run.status == 2 and f"as ours does, got {runners_folder / 'submission.py'}" in run.err


def test_a_named_file_runs_beside_a_broken_submission_and_with_its_own_table(capsys, folder):
    (folder / "submission.py").write_text("def custom_kernel(:")
    append(copy_project(folder / "other") / "configs.py", 'TABLES["CPU"] = {(1, 256): TorchRow(kv_format="mxfp4")}\n')
    run = run_cli(capsys, "check", "other/submission.py", *SMALL)
    assert run.status == 0 and "with the table other/configs.py" in run.out


def test_a_table_alone_in_the_folder_is_used(capsys, folder):
    shutil.copy(ROOT / "configs.py", folder)
    run = run_cli(capsys, "check", *SMALL)
    assert f"Submission: {ROOT / 'submission.py'}, with the table {folder / 'configs.py'}" in run.out


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("start", "line"),
    [
        ("# 12 µs\n".encode("cp1252"), 1),
        (codecs.BOM_UTF8 + "\r\n\r\n# é\r\n".encode() + "# 12 µs\r\n".encode("cp1252"), 4),
        ("# mine\n".encode("utf-16"), 1),
        ("\n# mine\n".encode("utf-16-le"), 2),
    ],
    ids=["cp1252", "mixed", "utf-16", "utf-16-le"],
)
def test_every_command_names_the_line_that_is_not_utf8(capsys, folder, command, start, line):
    table = copy_project(folder) / "configs.py"
    table.write_bytes(start + table.read_bytes())
    run = run_cli(capsys, *command)
    assert run.status == 2 and f"{table}, line {line}: expected text saved as UTF-8" in run.err


@pytest.mark.parametrize(
    "body",
    [
        'TABLES = {\n"A": {(4,64): GOOD},\n"B": {\n(4,64): BAD, # here\n},\n"C": {(4,64): GOOD}}\ncheck_tables(TABLES)',
        'TABLES = {"A": {(4, 64): GOOD}}\ncheck_tables(TABLES)\nbest = TABLES["A"][4, 8 * 8] = BAD # here',
        'MINE = {\n(4, 64): BAD, # here\n}\nTABLES = {"A": MINE}',
        'TABLES = {}\nTABLES["A"] = {\n(4, 64): GOOD,\n(4, 0): GOOD, # here\n}',
        'TABLES = {\n"A": {},\n"B": [GOOD], # here\n}',
        'TABLES = {"A": {\n(4, 64): TritonRow(program=1), # here\n}}',
    ],
    ids=["display", "after the check", "named table", "key", "table", "field"],
)
def test_a_bad_row_is_blamed_on_its_own_line(capsys, folder, body):
    text = "from mixed_mla.rows import *\nGOOD, BAD = TritonRow(programs=1), TritonRow(programs=0)\n" + body
    (copy_project(folder) / "configs.py").write_text(text)
    line = text.partition("# here")[0].count("\n") + 1
    run = run_cli(capsys, "check", *SMALL)
    assert run.status == 2 and f"configs.py, line {line}: " in run.err


@pytest.mark.parametrize("content", ["print('mine')\n", '{"results": []}', "[]", "\xff"])
@pytest.mark.parametrize("command", [("bench", *SMALL, "--json"), ("bundle", "--out")], ids=["bench", "bundle"])
def test_an_output_never_replaces_another_kind_of_file(capsys, folder, command, content):
    (folder / "mine").write_bytes(content.encode("latin-1"))
    (folder / "link").symlink_to("mine")
    for name in ("mine", "link"):
        run = run_cli(capsys, *command, name)
        assert run.status == 2 and "holds something else" in run.err
    assert (folder / "mine").read_bytes() == content.encode("latin-1")


def test_an_output_replaces_its_own_kind_whole_and_looks_again_before_writing(folder):
    path = folder / "out"
    path.touch(0o640)
    output = Output("--out", path, "a list", lambda content: content.startswith(b"list"))
    output.write(b"list 1")
    with path.open("rb") as reader:
        output.write(b"list 2")
        assert (reader.read(), path.read_bytes(), path.stat().st_mode & 0o777) == (b"list 1", b"list 2", 0o640)
    path.write_bytes(b"mine")
    with pytest.raises(CommandError, match="holds something else"):
        output.write(b"list 3")
    with pytest.raises(CommandError, match="expected a folder at"):
        Output("--out", path / "inside", "a list", bool)
    assert list(folder.iterdir()) == [path]


def test_a_pipe_gets_one_whole_report_and_stays_a_pipe(capsys, folder):
    os.mkfifo(pipe := folder / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    run = run_cli(capsys, "bench", "--shapes", "1x64,2x64", "--repeats", 1, "--json", pipe)
    reader.join(10)
    assert run.status == 0 and pipe.is_fifo() and len(json.loads(received[0])["results"]) == 2


def test_standard_output_is_written_to_even_if_it_is_a_file(folder):
    script = """
from pathlib import Path
from mixed_mla_cli.files import Output
print("before", flush=True)
output = Output("--out", Path("/dev/stdout"), "nothing", lambda content: False)
with output.reporting():
    print("for standard error")
    output.write(b"output\\n")
print("after")
"""
    with (folder / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, stdout=log, check=True)
    assert (folder / "log").read_text() == "before\noutput\nafter\n"
