"""The `riffle8` command. Results go to standard output, progress to standard error."""

import signal
import sys
import warnings
from typing import Any

import torch
import typer

from riffle8.cli.chat import chat
from riffle8.cli.compile import compile_command
from riffle8.cli.console import printable
from riffle8.cli.convert import convert
from riffle8.cli.eval import eval_command
from riffle8.cli.generate import generate
from riffle8.cli.info import info
from riffle8.cli.inspect import inspect
from riffle8.cli.profile import profile_command
from riffle8.cli.serve import serve
from riffle8.cli.tune import tune_command
from riffle8.tools.profile import DeviceFaultError

app = typer.Typer(
    help="Run PyTorch models with 8-bit weights and activations.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(chat)
app.command()(serve)
app.command()(generate)
app.command()(info)
app.command("profile")(profile_command)
app.command("tune")(tune_command)
app.command("compile")(compile_command)
app.command()(convert)
app.command()(inspect)
app.command("eval")(eval_command)


_UsageError: Any = typer.BadParameter.__base__  # typer has no public name for it


def main() -> None:
    # As an exception, so that a half-written checkpoint is removed on the way out.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run()
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show_warning(message: Warning | str, *origin: Any, **options: Any) -> None:
    print(f"riffle8: note: {printable(message)}", file=sys.stderr)


def _run() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="riffle8", standalone_mode=False) or 0)
    except _UsageError as error:
        _fail(f"{error.format_message()} (see riffle8 --help)", status=2)
    except (ValueError, OSError, torch.OutOfMemoryError, DeviceFaultError) as error:
        _fail(str(error), status=1)


def _fail(message: str, status: int) -> None:
    lines = (line.strip() for line in message.split("\n"))
    print(f"riffle8: {printable(' '.join(filter(None, lines)))}", file=sys.stderr)
    sys.exit(status)
