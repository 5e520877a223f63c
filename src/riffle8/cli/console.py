"""Options and output that the commands share."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(done, total)`. Where standard error is no terminal, prints one line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(description, markup=False, highlight=False, soft_wrap=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def quiet_transformers() -> None:
    """Its advice and progress bars are for programmers, and would break into the answer."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.get_logger("transformers").propagate = False


def megabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
