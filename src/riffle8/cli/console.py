"""Options and output that the commands share."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from riffle8.checkpoints.adapters import find_model
from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.source import Source
from riffle8.convert.scheme import Scheme, default_scheme_name

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ModelArgument = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face hub.")]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
SubfolderOption = Annotated[
    str, typer.Option(help="The model's folder inside it, as in a pipeline.")
]
DeviceOption = Annotated[str | None, typer.Option(help="By default the GPU, if any.")]
SkipOption = Annotated[
    list[str] | None, typer.Option(help="A glob of modules to leave in 16 bits. Repeatable.")
]
CacheOption = Annotated[
    str | None, typer.Option(help="int8 stores a decoder's keys and values in 8 bits.")
]
CalibrationOption = Annotated[
    Path | None, typer.Option(help="A text file, for smoothing and for static scales.")
]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code.")
]


def check_calibration(name: str, scheme: Scheme, calibration: Path | None) -> None:
    if scheme.needs_calibration and calibration is None:
        raise ValueError(f"{name} needs sample text: pass --calibration FILE")
    if scheme.inputs is None and calibration is not None:
        raise ValueError(f"{name} leaves inputs as they are, so it takes no --calibration")


def scheme_label(model: Source, scheme: str, device: torch.device) -> str:
    """The scheme's name, or the format of a checkpoint that brings its own."""
    if (format := stored_format(model)) is not None:
        return f"{format} checkpoint"
    return default_scheme_name(device) if scheme == "auto" else scheme


def stored_format(model: Source) -> str | None:
    """None for a float checkpoint."""
    contents = read_contents(find_model(model)[1])
    return contents.description.format if contents.description and contents.layers else None


def printable(value: object) -> str:
    """Text from a file or a path, with whatever a terminal would act on spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


@contextlib.contextmanager
def progress_bar(description: str, *, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(done, total)`. Where standard error is no terminal, prints one line."""
    console = Console(stderr=True, quiet=not shown, markup=False, emoji=False, highlight=False)
    description, label = printable(description), TextColumn("{task.description}", markup=False)
    if not console.is_terminal:
        console.print(description, soft_wrap=True)
    with Progress(
        label,
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not (shown and console.is_terminal),
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def quiet_transformers() -> None:
    """Its advice and progress bars are for programmers, and would break into the answer."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.get_logger("transformers").propagate = False


def megabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
