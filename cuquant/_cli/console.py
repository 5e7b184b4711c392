"""What the subcommands share: errors, and a line of progress."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
