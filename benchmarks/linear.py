"""The product's variants beside torch's, on Llama-3-8B's four shapes. Needs an FP8 GPU.

Each kernel is the untuned choice, and is verified before it is timed.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timing import LLAMA_3_8B, describe_gpu, geometric_mean

from riffle8.tools.profile import Profile, Selection, Workload, profile
from riffle8.tools.profile.chart import draw

FP8, INT8, BF16 = torch.float8_e4m3fn, torch.int8, torch.bfloat16
SCALED_MM = ("_scaled_mm, row scales", "_scaled_mm, one scale")


class Case(NamedTuple):
    row_counts: tuple[int, ...]
    peers: tuple[str, ...]  # the faster one counts
    options: dict[str, Any]


CASES = {
    "fp8": Case((1, 16, 64, 128, 256, 1024, 4096), SCALED_MM, {}),
    "fast_accum": Case((1024, 4096), SCALED_MM, {"fast_accum": True}),
    "blocks": Case(
        (16, 64, 128, 256, 1024, 4096), ("_scaled_mm, block scales",), {"w_block": (128, 128)}
    ),
    "int8": Case((256, 1024, 4096), ("_int_mm, unscaled",), {"w_dtype": INT8, "x_dtype": INT8}),
    "weight_only": Case((1, 16, 64, 4096), ("bf16",), {"x_dtype": BF16, "weight_only": True}),
}
# Each awkward shape with its aligned neighbour.
NEIGHBOURS = {(4100, 4096): (4096, 4096), (4096, 10944): (4096, 11008)}
AWKWARD_ROW_COUNTS = (1, 16, 64, 256, 1024, 4096)


def workloads(name: str) -> list[Workload]:
    if name == "awkward":
        sizes = itertools.product(AWKWARD_ROW_COUNTS, itertools.chain(*NEIGHBOURS.items()))
        return [Workload(m, *shape, FP8, FP8) for m, shape in sizes]
    options = {"w_dtype": FP8, "x_dtype": FP8} | CASES[name].options
    sizes = itertools.product(CASES[name].row_counts, LLAMA_3_8B)
    return [Workload(m, *shape, **options) for m, shape in sizes]


def ours(measured: Profile) -> float:
    assert measured.untuned is not None
    assert not measured.wrong, measured.wrong[0].reason
    return measured.untuned.microseconds


def theirs(measured: Profile, names: tuple[str, ...]) -> float:
    return min(each.microseconds for each in measured.peers if each.name in names)


def print_speedups(case: Case, by_m: dict[int, list[Profile]]) -> None:
    columns = {"Speed-up": case.peers}
    if case.peers == SCALED_MM:
        columns["Over row scales"] = SCALED_MM[:1]
    if case.peers != ("bf16",):
        columns["Over bf16"] = ("bf16",)
    titles = ["M", *(f"{n} x {k}" for n, k in LLAMA_3_8B), *columns]
    print("|", " | ".join(titles), "|\n" + "| --- " * len(titles) + "|")
    for m, row in by_m.items():
        cells = (f"{ours(each):.1f} / {theirs(each, case.peers):.1f} |" for each in row)
        speedups = (
            geometric_mean(theirs(each, names) / ours(each) for each in row)
            for names in columns.values()
        )
        print(f"| {m} |", *cells, *(f"{each:.2f}x |" for each in speedups))
    ratios = [theirs(each, case.peers) / ours(each) for row in by_m.values() for each in row]
    print(f"\n{geometric_mean(ratios):.2f}x on the whole, {min(ratios):.2f}x at worst")


def print_awkward(by_m: dict[int, list[Profile]]) -> None:
    """The time for each weight, relative to the neighbour's."""
    print("| M |", *(f"{m} |" for m in by_m), "\n" + "| --- " * (len(by_m) + 1) + "|")
    for index, ((n, k), (near_n, near_k)) in enumerate(NEIGHBOURS.items()):
        pairs = (row[2 * index : 2 * index + 2] for row in by_m.values())
        ratios = (ours(a) / (n * k) / (ours(b) / (near_n * near_k)) for a, b in pairs)
        print(f"| {n} x {k} over {near_n} x {near_k} |", *(f"{each:.2f} |" for each in ratios))


def main() -> None:
    names = [*CASES, "awkward"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--plot", type=Path, help="where to draw the fp8 case")
    options = parser.parse_args()
    print(f"{describe_gpu()}; microseconds a call, riffle8's / the peer's")
    work = {name: workloads(name) for name in options.cases}
    device, defaults = torch.device("cuda", 0), Selection(defaults_only=True)
    results = profile(list(itertools.chain(*work.values())), device, defaults)
    for name, wanted in work.items():
        measured, by_m = list(itertools.islice(results, len(wanted))), defaultdict(list)
        for each in measured:
            by_m[each.field.workload.m].append(each)
        print(f"\n{name}\n", flush=True)
        if name == "awkward":
            print_awkward(by_m)
        else:
            print_speedups(CASES[name], by_m)
        if name == "fp8" and options.plot:
            problems = [each.as_dict() for each in measured]
            draw({"device": torch.cuda.get_device_name(), "problems": problems}, options.plot)


if __name__ == "__main__":
    main()
