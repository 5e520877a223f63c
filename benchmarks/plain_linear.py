"""The plain Triton backend's INT8 product beside bf16, on Llama-3-8B's four shapes. Needs a GPU."""

import argparse
import itertools
import sys
from pathlib import Path

import torch
from timing import LLAMA_3_8B, describe_gpu, geometric_mean

from riffle8.tools.profile import Profile, Selection, Workload, profile

FEW_ROWS, MANY_ROWS = (1, 8, 17, 32, 48, 64), (128, 256, 1024, 4096)


def times(measured: Profile) -> tuple[float, float]:
    """Of the backend's untuned choice, and of bf16."""
    assert not measured.wrong, measured.wrong[0].reason
    ours = next(each for each in measured.kernels if each.name.startswith("gpu."))
    return ours.microseconds, next(e.microseconds for e in measured.peers if e.name == "bf16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--as-gpu", help="run an older NVIDIA GPU's builds, such as sm_86's")
    if arch := parser.parse_args().as_gpu:
        sys.path.append(str(Path(__file__).parents[1]))
        from tests.support.older_gpus import run_as

        run_as(arch)
    print(f"{describe_gpu()}, as {arch or 'itself'}; microseconds a call, riffle8's / bf16's")
    print("M", *(f"{n} x {k}" for n, k in LLAMA_3_8B), "Speed-up", sep=" | ")
    sizes = itertools.product(FEW_ROWS + MANY_ROWS, LLAMA_3_8B)
    work = [Workload(m, *shape, torch.int8, torch.int8, layout="plain") for m, shape in sizes]
    results = profile(work, torch.device("cuda", 0), Selection(("gpu.*",), defaults_only=True))
    rows = {}
    for m in FEW_ROWS + MANY_ROWS:
        rows[m] = row = [times(each) for each in itertools.islice(results, len(LLAMA_3_8B))]
        speedup = geometric_mean(theirs / ours for ours, theirs in row)
        cells = (f"{ours:.1f} / {theirs:.1f}" for ours, theirs in row)
        print(m, *cells, f"{speedup:.2f}x", sep=" | ", flush=True)

    few = [theirs / ours for m in FEW_ROWS for ours, theirs in rows[m]]
    print(f"Up to {FEW_ROWS[-1]} rows: {geometric_mean(few):.2f}x, and {min(few):.2f}x at worst")
    ratio, fewer, more = max(
        (a[0] / b[0], fewer, more)
        for fewer, more in itertools.combinations(rows, 2)
        for a, b in zip(rows[fewer], rows[more], strict=True)
    )
    print(f"At worst, M = {fewer} takes {ratio:.2f} times as long as M = {more}")


if __name__ == "__main__":
    main()
