"""The `cuquant` command. Each subcommand has a file."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import cuquant
from cuquant._cli.bench import bench
from cuquant._cli.console import CommandError
from cuquant._cli.doctor import doctor

_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_app.command()(bench)
_app.command()(doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"cuquant {cuquant.__version__}")
        raise typer.Exit


@_app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """CUDA kernels for quantized models."""


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        # Not standalone, because typer would answer a bad flag with a usage block.
        return int(_app(words, prog_name="cuquant", standalone_mode=False) or 0)
    except CommandError as error:
        message, status = str(error), error.status
    except typer.Abort:
        return 130
    except Exception as error:
        # The parser's errors have no public base class that every version of typer shares.
        if not hasattr(error, "format_message"):
            raise
        message, status = error.format_message(), 2
    print(f"cuquant: {' '.join(message.split())}", file=sys.stderr)
    return status
