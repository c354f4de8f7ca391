"""Tables and progress, piped and on a terminal."""

import io
import sys

import pytest

from mixed_mla_cli.console import Column, Table, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_a_piped_table_has_one_plain_line_a_row(capsys):
    with progress("working", 2) as advance:
        table = Table(Column("shape", 8), Column("us", 6, "right"), Column("note"))
        table.add_row("4x1024", 10.5, "[bold]:smile:[/x]", style="red")
        advance()
        table.add_row("a longer shape", 1, "word " * 100 + "\nend")
        table.add_row("short")
    lines = [
        "shape         us  note",
        "4x1024      10.5  [bold]:smile:[/x]",
        "a longer shape       1  " + "word " * 100 + " end",
        "short",
    ]
    assert capsys.readouterr() == ("\n".join(lines) + "\n", "")


def test_progress_on_a_terminal_leaves_piped_output_in_its_pipe(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress("first", 4) as advance:
        advance(2, "[/mine].py")
        Table(Column("")).add_row("row", style="red")
    assert "[/mine].py" in terminal.getvalue() and "50%" in terminal.getvalue()
    assert capsys.readouterr().out == "row\n"
