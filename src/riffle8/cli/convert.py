"""`riffle8 convert`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from riffle8.checkpoints import convert as streaming
from riffle8.checkpoints.save import save
from riffle8.checkpoints.shards import DEFAULT_SHARD_BYTES
from riffle8.checkpoints.source import Source
from riffle8.checkpoints.summary import summarize
from riffle8.cli.console import (
    CalibrationOption,
    DeviceOption,
    JsonOption,
    ModelArgument,
    RevisionOption,
    SkipOption,
    SubfolderOption,
    TrustOption,
    check_calibration,
    megabytes,
    print_json,
    printable,
    progress_bar,
    quiet_transformers,
)
from riffle8.convert.scheme import SCHEMES, resolve_scheme
from riffle8.hardware import resolve_device
from riffle8.tools.calibrated import load_calibrated
from riffle8.tools.text import CALIBRATION_TOKENS, calibration_windows


def convert(
    source: ModelArgument,
    target: Annotated[Path, typer.Argument(help="The folder to write.")],
    scheme: Annotated[
        str | None, typer.Option(help=f"{', '.join(SCHEMES)}. By default fp8.")
    ] = None,
    skip: SkipOption = None,
    calibration: CalibrationOption = None,
    calibration_tokens: Annotated[
        int, typer.Option(min=2, help="How much of that text to use.")
    ] = CALIBRATION_TOKENS,
    revision: RevisionOption = None,
    subfolder: SubfolderOption = "",
    device: DeviceOption = None,
    shard_size: Annotated[float, typer.Option(min=0.001, max=1e9, help="In MB.")] = (
        DEFAULT_SHARD_BYTES / 1e6
    ),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is in TARGET.")
    ] = False,
    compact: Annotated[
        bool,
        typer.Option("--compact", help="Write experts as codes even if transformers needs floats."),
    ] = False,
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write an 8-bit checkpoint in the compressed-tensors format."""
    where, shard_bytes = resolve_device(device), round(shard_size * 1e6)
    name = streaming.DEFAULT_SCHEME if scheme in (None, "auto") else str(scheme)
    resolved = resolve_scheme(name, where)
    check_calibration(name, resolved, calibration)
    origin = Source.of(source, revision=revision, subfolder=subfolder)
    streaming.check_paths(origin, target, overwrite=overwrite)
    quiet_transformers()

    if calibration is None:
        with progress_bar(f"Converting {source}") as report:
            streaming.convert(
                origin,
                target,
                resolved if name == scheme else None,
                skip=skip or (),
                device=where,
                overwrite=overwrite,
                compact=compact,
                shard_bytes=shard_bytes,
                trust_remote_code=trust_remote_code,
                progress=report,
            )
    else:
        windows = calibration_windows(origin, calibration, calibration_tokens, trust_remote_code)
        with progress_bar(f"Calibrating {source} on {where}") as report:
            model = load_calibrated(
                origin,
                resolved,
                windows,
                device=where,
                skip=skip or (),
                trust_remote_code=trust_remote_code,
                progress=report,
            )
        with progress_bar(f"Writing {target}") as report:
            save(
                model,
                target,
                overwrite=overwrite,
                compact=compact,
                shard_bytes=shard_bytes,
                progress=report,
            )

    summary = summarize(str(target))
    if as_json:
        print_json({"source": source, "target": str(target), **asdict(summary)})
        return
    layers = sum(len(each.layers) for each in summary.schemes)
    print(f"{printable(target)}: {layers} layers in 8 bits, {megabytes(summary.tensor_bytes)}")
