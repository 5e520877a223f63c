"""`riffle8 tune`."""

import sys
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

from riffle8.checkpoints.source import Source
from riffle8.cli.console import (
    DeviceOption,
    JsonOption,
    RevisionOption,
    TrustOption,
    print_json,
    quiet_transformers,
)
from riffle8.cli.profile import RoundsOption, ShapeOption, describe_wrong, fail_if_any
from riffle8.cli.profile_tables import cell
from riffle8.cli.sizes import parse_dtype, parse_shapes, parse_sizes
from riffle8.convert.scheme import SCHEMES, resolve_scheme
from riffle8.formats import FORMATS
from riffle8.hardware import capabilities_of, resolve_device
from riffle8.ops import tuning
from riffle8.tools.machine import describe_setting
from riffle8.tools.model_shapes import LayerShape, model_projections
from riffle8.tools.profile.results import label
from riffle8.tools.tune import tune

_HEADER = (
    f"{'M':>12} {'N':>6} {'K':>6}  {'x':<6} {'untuned us':>10} {'best us':>10} {'ratio':>6}  kept"
)


def tune_command(
    model: Annotated[
        str | None,
        typer.Argument(help="A folder, or a name on the hub. Only its configuration is read."),
    ] = None,
    shape: ShapeOption = None,
    m: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZES", help="By default powers of two to 4096; on a CPU to 256."),
    ] = None,
    scheme: Annotated[str, typer.Option(help=f"auto, {', '.join(SCHEMES)}.")] = "auto",
    dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16 or fp32. By default the model's, or bf16.")
    ] = None,
    tensor_parallel: Annotated[
        int, typer.Option(min=1, help="Tune the shapes of one of this many shards.")
    ] = 1,
    fuse: Annotated[bool, typer.Option(help="Merge q, k and v, and gate and up.")] = True,
    bias: Annotated[bool, typer.Option("--bias", help="Each --shape adds a bias.")] = False,
    fast_accum: Annotated[
        bool, typer.Option("--fast-accum", help="Tune for calls with fast_accum=True.")
    ] = False,
    rounds: RoundsOption = 7,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove all that was tuned for this device, and stop.")
    ] = False,
    revision: RevisionOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Profile a model's products, and keep the fastest verified kernels for later runs."""
    where = resolve_device(device)
    if clear:
        if model or shape:
            raise ValueError("--clear only removes, so it takes neither a MODEL nor --shape")
        _clear(where, as_json)
        return
    if not (model or shape):
        raise ValueError("name a MODEL, or give weights' shapes with --shape NxK")
    if revision is not None and not model:
        raise ValueError("--revision is that of a MODEL, so it does not go with --shape alone")
    if tensor_parallel > 1 and not model:
        raise ValueError("--tensor-parallel splits a MODEL; with --shape, give a shard's shape")
    resolved = resolve_scheme(scheme, where)
    floats = None if dtype is None else parse_dtype("--dtype", dtype, capabilities_of(where))
    if floats in FORMATS:
        raise ValueError(f"--dtype takes bf16, fp16 or fp32, got {dtype!r}; --scheme sets the rest")
    sizes = parse_sizes("--m", m) or [2**power for power in range(9 if where.type == "cpu" else 13)]
    rows = {tuning.rows_served(size): size for size in sorted(sizes)}.values()  # one for a range
    projections = [
        LayerShape(n, k, resolved, floats or torch.bfloat16, bias) for n, k in parse_shapes(shape)
    ]
    if model:
        quiet_transformers()
        projections += model_projections(
            Source.of(model, revision=revision),
            resolved,
            where,
            dtype=floats,
            fuse=fuse,
            shards=tensor_parallel,
            trust_remote_code=trust_remote_code,
        )
    workloads = [
        replace(each.workload(size, where), fast_accum=fast_accum)
        for each in projections
        for size in rows
    ]

    outcomes = tune(workloads, where, rounds)
    problems, wrong, stream = [], [], sys.stderr if as_json else sys.stdout
    print(_HEADER, file=stream, flush=True)
    for measured, winner in outcomes:
        served = tuning.rows_served(measured.field.product.m)
        problem = measured.as_dict()
        problem |= {"serves_m": [served[0], served[-1]], "kept": winner and measured.row(winner)}
        problems.append(problem)
        wrong += describe_wrong(measured)
        print(_line(problem), file=stream, flush=True)

    path = tuning.cache_file(where)
    if as_json:
        print_json(describe_setting(where) | {"cache": str(path), "problems": problems})
    else:
        worst = max(each["untuned_over_best"] or 1.0 for each in problems)
        kept = sum(each["kept"] is not None for each in problems)
        print(f"\nuntuned / best: {worst:.2f} at worst\nwinners kept: {kept}, in {path}")
    fail_if_any(wrong)


def _clear(device: torch.device, as_json: bool) -> None:
    removed = [str(path) for path in tuning.clear(device)]
    if as_json:
        print_json({"removed": removed})
    else:
        print("\n".join(f"Removed {path}" for path in removed) or f"Nothing is tuned for {device}")


def _line(problem: dict[str, Any]) -> str:
    rows = "-".join(map(str, dict.fromkeys(problem["serves_m"])))
    untuned, best = (
        problem[name] and problem[name]["microseconds"] for name in ("untuned", "best")
    )
    figures = ((untuned, 10), (best, 10), (problem["untuned_over_best"], 6))
    return " ".join(
        (
            f"{rows:>12} {problem['n']:6} {problem['k']:6} ",
            "floats" if problem["quantizer"] or problem["weight_only"] else "codes ",
            *(cell(number, width) for number, width in figures),
            f" {label(problem['kept']) if problem['kept'] else 'nothing'}",
        )
    )
