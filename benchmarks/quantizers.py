"""Memory bandwidth of the row quantizers, beside torch.compile of the same formulas."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import describe_gpu, geometric_mean, graph_microseconds
from torch import Tensor

import riffle8 as r8

SHAPES = [(8192, 4096), (4096, 14336)]
COPIES = 3  # at 100 MB or more a call, no operand is still in a cache


def rows(y: Tensor) -> tuple[Tensor, Tensor]:
    scale = y.abs().amax(-1, keepdim=True).clamp_min(2.0**-96) / 448
    return (y / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    h = x + residual
    wide = h.float()
    return rows(wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight), h


# Bytes moved for each element, riffle8's call, and torch's.
OPERATIONS: dict[str, tuple[int, Callable, Callable]] = {
    "quantize": (3, lambda x, *_, **to: r8.quantize(x, **to), lambda x, *_: rows(x.float())),
    "add_rmsnorm_quantize": (7, r8.add_rmsnorm_quantize, norm),
    "silu_mul_quantize": (
        5,
        lambda gate, up, _, **to: r8.silu_mul_quantize(gate, up, **to),
        lambda gate, up, _: rows(F.silu(gate.float()) * up),
    ),
}


def rotating(call: Callable, inputs: list[tuple[Tensor, ...]]) -> Callable[[int], None]:
    results: list[object] = [None] * COPIES  # kept, so that outputs rotate too

    def run(index: int) -> None:
        results[index % COPIES] = call(*inputs[index % COPIES])

    return run


def main() -> None:
    print(f"{describe_gpu()}; bf16 to FP8, and to rotated INT8\n")
    print("| | Shape | µs | TB/s | torch.compile, µs | Rotated, TB/s |\n" + "| --- " * 6 + "|")
    bandwidths, rotated = [], []
    for m, k in SHAPES:
        inputs = [
            tuple(torch.randn(shape, device="cuda").bfloat16() for shape in ((m, k), (m, k), (k,)))
            for _ in range(COPIES)
        ]
        for name, (size, ours, theirs) in OPERATIONS.items():
            calls = {"ours": ours, "theirs": torch.compile(theirs, dynamic=False)}
            calls["rotated"] = functools.partial(ours, dtype="int8", rotation=64)
            times = graph_microseconds({key: rotating(f, inputs) for key, f in calls.items()}, 12)
            bandwidths.append(size * m * k / times["ours"] / 1e6)
            rotated.append(size * m * k / times["rotated"] / 1e6)
            print(
                f"| `{name}` | {m} x {k} | {times['ours']:.1f} | {bandwidths[-1]:.2f} "
                f"| {times['theirs']:.1f} | {rotated[-1]:.2f} |",
                flush=True,
            )
    print(f"\nGeometric mean: {geometric_mean(bandwidths):.2f} TB/s", end="")
    print(f", and {geometric_mean(rotated):.2f} rotated")


if __name__ == "__main__":
    main()
