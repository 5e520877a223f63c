"""`riffle8 profile`."""

import itertools
import json
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from riffle8.cli.console import DeviceOption, JsonOption, print_json
from riffle8.cli.profile_tables import heading, summary, table
from riffle8.cli.sizes import parse_block, parse_dtype, parse_shapes, parse_sizes
from riffle8.formats import FORMATS
from riffle8.hardware import capabilities_of, resolve_device
from riffle8.tools.machine import describe_setting
from riffle8.tools.profile import Profile, Selection, Workload, profile
from riffle8.tools.profile.chart import check_can_draw, draw

ShapeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NxK", help="A weight's shape, or several with commas between."),
]
RoundsOption = Annotated[int, typer.Option(min=1, help="How often each candidate is timed.")]


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def profile_command(
    m: Annotated[list[str], typer.Option(metavar="SIZES", help="Rows of x: 16, or 1,16,256.")],
    n: Annotated[list[str] | None, typer.Option(metavar="SIZES", help="Rows of w.")] = None,
    k: Annotated[list[str] | None, typer.Option(metavar="SIZES", help="Columns of both.")] = None,
    shape: ShapeOption = None,
    dtype: Annotated[str, typer.Option(help="w's format: fp8, e5m2 or int8.")] = "fp8",
    block: Annotated[
        str, typer.Option(help="What shares a scale in w: tensor, row, column, 128x128, ...")
    ] = "row",
    x_dtype: Annotated[
        str | None,
        typer.Option(help="By default w's. With bf16, fp16 or fp32, quantizing x is timed too."),
    ] = None,
    x_block: Annotated[
        str, typer.Option(help="What shares a scale in x. A row is cut where w's blocks are.")
    ] = "row",
    out_dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16, fp32 or an 8-bit format. By default as x.")
    ] = None,
    layout: Annotated[str, typer.Option(help="The order in which w is stored.")] = "auto",
    weight_only: Annotated[bool, _flag("--weight-only", "x stays in floats.")] = False,
    static: Annotated[bool, _flag("--static", "x has one scale, fixed beforehand.")] = False,
    zero_point: Annotated[bool, _flag("--zero-point", "INT8 x has a zero point.")] = False,
    rotation: Annotated[
        int | None, typer.Option(help="64: x is rotated as it is quantized.")
    ] = None,
    bias: Annotated[bool, _flag("--bias", "Add a bias.")] = False,
    amax: Annotated[bool, _flag("--amax", "Also find the result's largest magnitude.")] = False,
    fast_accum: Annotated[bool, _flag("--fast-accum", "Allow short FP8 accumulators.")] = False,
    kernel: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Only these, and the untuned choice. Repeatable."),
    ] = None,
    defaults: Annotated[
        bool, _flag("--defaults", "Only each kernel's default configuration.")
    ] = False,
    peers: Annotated[bool, typer.Option(help="Also time torch's own products.")] = True,
    rounds: RoundsOption = 7,
    device: DeviceOption = None,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Keep the JSON here, after each problem.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw a chart into this file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Verify and time every kernel that can run a product, beside torch's own."""
    where = resolve_device(device)
    w_type = parse_dtype("--dtype", dtype, capabilities_of(where))
    x_name = x_dtype or ("bf16" if weight_only or rotation else dtype)
    x_type = parse_dtype("--x-dtype", x_name, capabilities_of(where))
    float_type = torch.bfloat16 if x_type in FORMATS else x_type
    out_type = (
        float_type
        if out_dtype is None
        else parse_dtype("--out-dtype", out_dtype, capabilities_of(where))
    )
    workloads = [
        Workload(
            rows,
            *weight_shape,
            w_dtype=w_type,
            x_dtype=x_type,
            w_block=parse_block("--block", block),
            x_block=parse_block("--x-block", x_block),
            out_dtype=out_type,
            bias_dtype=(float_type if out_type in FORMATS else out_type) if bias else None,
            layout=layout,
            weight_only=weight_only,
            static=static,
            zero_point=zero_point,
            fast_accum=fast_accum,
            amax=amax,
            rotation=rotation,
        )
        for weight_shape, rows in itertools.product(_shapes(n, k, shape), parse_sizes("--m", m))
    ]
    _check_files(output, plot, peers)
    if where.type == "cpu" and (amax or out_type in FORMATS):
        warnings.warn("a CPU's kernels give float32, and that step alone is profiled", stacklevel=1)

    selection = Selection(tuple(kernel or ()), defaults)
    report: dict[str, Any] = {}
    wrong = []
    for measured in profile(workloads, where, selection, with_peers=peers, rounds=rounds):
        if not report:
            report = describe_setting(where) | {
                "roofline": asdict(measured.roofline),
                "problems": [],
            }
            print(heading(report), file=sys.stderr if as_json else sys.stdout)
        report["problems"].append(problem := measured.as_dict())
        wrong += describe_wrong(measured)
        if output is not None:
            output.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        if as_json:
            print(f"{problem['problem']}: done", file=sys.stderr)
        else:
            print(f"\n{table(problem)}", flush=True)

    if as_json:
        print_json(report)
    elif len(workloads) > 1:
        print(f"\n{summary(report['problems'])}")
    if plot is not None:
        draw(report, plot)
    fail_if_any(wrong)


def describe_wrong(measured: Profile) -> list[str]:
    product = measured.field.product
    sizes = f"M={product.m} N={product.n} K={product.k}"
    return [f"{each.candidate} is wrong at {sizes}: {each.reason}" for each in measured.wrong]


def fail_if_any(wrong: list[str]) -> None:
    for line in wrong:
        print(f"riffle8: {line}", file=sys.stderr)
    if wrong:
        raise typer.Exit(1)


def _shapes(
    n: list[str] | None, k: list[str] | None, shape: list[str] | None
) -> list[tuple[int, int]]:
    if bool(n) != bool(k) or not (n or shape):
        raise ValueError("give the weight's shape: --n and --k together, or --shape NxK")
    pairs = itertools.product(parse_sizes("--n", n), parse_sizes("--k", k))
    return list(dict.fromkeys((*pairs, *parse_shapes(shape))))


def _check_files(output: Path | None, plot: Path | None, peers: bool) -> None:
    for path in (output, plot):
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")
    if plot is not None:
        if not peers:
            raise ValueError("a chart compares with bf16, so --plot cannot go with --no-peers")
        check_can_draw(plot)
