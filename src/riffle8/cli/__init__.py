"""The `riffle8` command. Results go to standard output, progress to standard error."""

import sys
from typing import Any

import torch
import typer

from riffle8.cli.generate import generate
from riffle8.cli.info import info

app = typer.Typer(
    help="Run PyTorch models with 8-bit weights and activations.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate)
app.command()(info)


_UsageError: Any = typer.BadParameter.__base__  # typer has no public name for it


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="riffle8", standalone_mode=False) or 0)
    except _UsageError as error:
        _fail(f"{error.format_message()} (see riffle8 --help)", status=2)
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        _fail(str(error), status=1)


def _fail(message: str, status: int) -> None:
    print(f"riffle8: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(status)
