"""`riffle8 compile`."""

import itertools
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from riffle8.backends.kernel import describe_error
from riffle8.cli.console import JsonOption, print_json, progress_bar
from riffle8.cli.sizes import parse_block, parse_dtype, parse_shapes, parse_sizes
from riffle8.hardware import Capabilities, capabilities
from riffle8.layouts import layout_named
from riffle8.tools.compile import ROW_COUNTS, SHAPES, Build, model_builds


def compile_command(
    arch: Annotated[str, typer.Option(help="Such as gfx942 or sm_90. It need not be present.")],
    m: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZES", help="Rows of x. By default 1,2,4 and so on to 4096."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NxK", help="Weights' shapes. By default Llama-3-8B's four."),
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="Weights' formats, of fp8, e5m2, int8, bf16 and fp16.")
    ] = "fp8,int8",
    block: Annotated[
        str, typer.Option(help="What shares a scale in w: tensor, row, 128x128, ...")
    ] = "row",
    layout: Annotated[str, typer.Option(help="The order in which w is stored.")] = "auto",
    backend: Annotated[
        str | None, typer.Option(help="Pass over the backends that are faster than this one.")
    ] = None,
    weight_only: Annotated[
        bool, typer.Option("--weight-only", help="Only the products, with x in bfloat16.")
    ] = False,
    experts: Annotated[
        int | None,
        typer.Option(min=1, help="Only the products, over this many experts, which share M rows."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Build a GPU's default kernels without it; report registers, spills and main loops."""
    hardware = capabilities(arch)
    builds = model_builds(
        hardware,
        parse_shapes(shape) or SHAPES,
        sorted(parse_sizes("--m", m)) or ROW_COUNTS,
        [parse_dtype("--dtype", name.strip(), hardware) for name in dtype.split(",")],
        parse_block("--block", block),
        layout_named(hardware.layout if layout == "auto" else layout),
        backend,
        weight_only=weight_only,
        experts=experts,
    )
    reports = []
    with progress_bar(f"Compiling {len(builds)} kernels for {hardware.arch}") as report:
        for build in builds:
            reports.append(_report(build, hardware))
            report(len(reports), len(builds))

    if as_json:
        limit = hardware.shared_memory
        print_json({"arch": hardware.arch, "shared_bytes_limit": limit, "kernels": reports})
    else:
        _print(reports, hardware)
    for each in (failed := [each for each in reports if each["error"]]):
        print(f"riffle8: {each['kernel']} {each['error']}", file=sys.stderr)
    if failed:
        raise typer.Exit(1)


def _report(build: Build, hardware: Capabilities) -> dict[str, Any]:
    report: dict[str, Any] = {
        "kernel": build.kernel,
        "config": str(build.config),
        "problems": list(dict.fromkeys(map(str, build.problems))),
        "error": None,
    }
    try:
        resources = build.compile()
    except Exception as error:  # compilers fail in many ways, and the other kernels still count
        return report | {"error": f"could not be built: {describe_error(error)}"}
    if resources.shared_bytes > hardware.shared_memory:
        report["error"] = f"needs {resources.shared_bytes} bytes of {_shared_name(hardware)}"
    return report | asdict(resources)


def _shared_name(hardware: Capabilities) -> str:
    return "LDS" if hardware.vendor == "amd" else "shared memory"


def _print_loop(loop: dict[str, Any]) -> None:
    counts = (
        f"{count} {kind.replace('lds', 'LDS')}" for kind, count in loop["instructions"].items()
    )
    print(f"    a turn of the main loop, in each wave: {', '.join(counts)}")
    work = ""
    if loop["operations"]:
        work = f" for {loop['operations']} operations, {loop['bytes_per_operation']:.3g} for each"
    print(f"    all waves fetch {loop['fetched_bytes']} bytes{work}")


def _print(reports: list[dict[str, Any]], hardware: Capabilities) -> None:
    for kernel, builds in itertools.groupby(reports, lambda each: each["kernel"]):
        print(kernel)
        for each in builds:
            first, *others = each["problems"]
            print(f"  {first}" + (f", and {len(others)} more" if others else ""))
            print(f"    {each['config']}")
            if "registers" in each:
                scalars = each["spilled_scalar_registers"]
                print(
                    f"    {each['registers']} registers, {each['spilled_bytes']} bytes spilled"
                    + (f" (and {scalars} scalar registers, to lanes)" if scalars else "")
                    + f", {each['shared_bytes']} bytes of {_shared_name(hardware)}"
                )
                for mnemonic, count in each["matrix_instructions"].items():
                    print(f"    {count} x {mnemonic}")
                if each["main_loop"]:
                    _print_loop(each["main_loop"])
            if each["error"]:
                print(f"    {each['error']}")
    failed = sum(bool(each["error"]) for each in reports)
    spilling = sum(bool(each.get("spilled_bytes")) for each in reports)
    print(f"\n{len(reports)} kernels for {hardware.arch}: {failed} failed, {spilling} spill")
