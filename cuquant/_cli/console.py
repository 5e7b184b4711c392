"""What the subcommands share: errors, progress and tables."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cuquant._checkpoint.errors import plain_text

_WIDEST_COLUMN = 100


class CommandError(Exception):
    """Ends the command with one line. Status 2 is for a bad flag, and 1 for anything else."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Shows what is running, on a terminal only. It has no thread of its own that could disturb a timing."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda message: live.update(Text(message, style="dim"), refresh=True)


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str, int], None]]:
    """On a terminal only. Call what it gives with the name and the size of each piece of work, as that begins."""
    if not sys.stderr.isatty():
        yield lambda name, size: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = BarColumn(24), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task, running = progress.add_task("", total=total), 0

        def begin(name: str, size: int) -> None:
            nonlocal running
            progress.update(task, advance=running, description=plain_text(name[-40:]))
            running = size

        yield begin


def say(line: str = "") -> None:
    """Print text that may come from a file. Flushing lets the parser end quietly when a pipe has closed."""
    print(plain_text(line), flush=True)


def say_table(rows: Sequence[Sequence[str]], *, numbers_from: int) -> None:
    """A line for each row, however long, so that it can be searched. The later columns are set to the right."""
    cells = [[plain_text(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{'<>'[index >= numbers_from]}{widths[index]}}" for index, cell in enumerate(row))
        say("  ".join(padded).rstrip())


def size_text(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
