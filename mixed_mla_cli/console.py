"""Tables and progress for every command.

Tables go to standard output a row at a time, one line each however long, so that they can be piped and searched.
Colour and progress appear only on a terminal. No text is read as markup.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import rich.progress
import rich.table
from rich.console import Console
from rich.text import Text

_UNLIMITED_WIDTH = 1 << 20
_REDRAW_SECONDS = 0.1


class Column(NamedTuple):
    title: str
    width: int = 0  # at least; a longer cell pushes the rest of its row along
    justify: Literal["left", "right"] = "left"


class Table:
    """Prints its header when made, unless no column has a title."""

    def __init__(self, *columns: Column) -> None:
        self._columns = columns
        if any(column.title for column in columns):
            self.add_row(*(column.title for column in columns), style="bold")

    def add_row(self, *cells: object, style: str = "") -> None:
        """A row may stop short of the last column. `style` is one of rich's, such as "red"."""
        grid = rich.table.Table.grid(padding=(0, 2))
        for title, width, justify in self._columns[: len(cells)]:
            grid.add_column(min_width=max(width, len(title)), justify=justify)
        grid.add_row(*(Text(" ".join(str(cell).splitlines())) for cell in cells))
        console = Console(width=_UNLIMITED_WIDTH)
        line = "".join(segment.text for segment in console.render(grid)).rstrip()
        with console.capture() as styled:
            console.print(Text(line, style))
        print(styled.get(), end="", flush=True)  # not by the console, so that a progress bar makes way for it


@contextlib.contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Shows a bar on standard error, and yields `advance(steps=1, description=None)`. `print` works meanwhile.

    It has no thread of its own, which would disturb timings and forks, so it moves only when advanced.
    """
    console = Console(stderr=True, soft_wrap=True)
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )
    task, drawn_at = bar.add_task(description, total=total), 0.0

    def advance(steps: float = 1, description: str | None = None) -> None:
        nonlocal drawn_at
        bar.update(task, advance=steps, description=description)
        if description or time.monotonic() > drawn_at + _REDRAW_SECONDS:
            bar.refresh()
            drawn_at = time.monotonic()

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
