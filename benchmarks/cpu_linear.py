"""`r8.linear` from bfloat16 input on a CPU, beside bf16 `F.linear` and prepacked oneDNN INT8.

oneDNN is timed twice: on codes that are already quantized, and from bfloat16 as riffle8 is, with
torch finding one scale for the input. Weights are rotated through more memory than a cache holds.
"""

import argparse
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.convert.scheme import SCHEMES

SHAPES = [(4096, 4096), (1536, 576)]  # (N, K)
ROW_COUNTS = [1, 16, 128, 1024]
_ROTATED_BYTES = 150e6
_ROUND_SECONDS = 0.003  # short, so that some rounds escape whatever else the machine is doing

Contender = Callable[[Tensor], Callable[[], object]]


def contenders(n: int, k: int) -> dict[str, Contender]:
    """For each, a function that takes x and gives the call to time."""
    weight, copies = torch.randn(n, k).bfloat16(), math.ceil(_ROTATED_BYTES / (n * k))
    halves = itertools.cycle([weight.clone() for _ in range(math.ceil(copies / 2))])
    q = r8.quantize(weight, "int8")
    scales, zeros = q.scale.flatten(), torch.zeros(n, dtype=torch.long)
    prepacked = itertools.cycle(
        [torch.ops.onednn.qlinear_prepack(q.codes, [1, k]) for _ in range(copies)]
    )

    def quantize(x: Tensor) -> tuple[Tensor, float]:
        low, high = x.aminmax()
        scale = max(-low.item(), high.item()) / 127
        return x.float().mul_(1 / scale).add_(128.5).to(torch.uint8), scale

    def onednn(codes: Tensor, scale: float) -> Tensor:
        # Told of a zero point, oneDNN is slower, so it is spared the correction.
        return torch.ops.onednn.qlinear_pointwise(
            codes,
            scale,
            0,
            next(prepacked),
            scales,
            zeros,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )

    def onednn_on_codes(x: Tensor) -> Callable[[], object]:
        quantized = quantize(x)
        return lambda: onednn(*quantized)

    def riffle8(scheme: str) -> Contender:
        packed = SCHEMES[scheme].pack(weight)
        weights = itertools.cycle([packed.clone() for _ in range(copies)])
        return lambda x: lambda: r8.linear(x, next(weights))

    return {
        "bf16": lambda x: lambda: F.linear(x, next(halves)),
        "oneDNN, codes": onednn_on_codes,
        "oneDNN": lambda x: lambda: onednn(*quantize(x)),
        **{scheme: riffle8(scheme) for scheme in ("int8", "int8-group", "fp8")},
    }


def best_milliseconds(
    calls: Mapping[str, Callable[[], object]], seconds: float
) -> dict[str, float]:
    """Each one's best round. They take turns for `seconds`, and for five rounds at least."""

    def timed(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    for call in calls.values():
        call()
    best, rounds, end = dict.fromkeys(calls, math.inf), 0, time.perf_counter() + seconds
    while rounds < 5 or time.perf_counter() < end:
        for name, call in calls.items():
            best[name] = min(best[name], timed(call, max(int(_ROUND_SECONDS / best[name]), 1)))
        rounds += 1
    return {name: each * 1e3 for name, each in best.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=3.0, help="for each size")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, core {core.active()}, {options.threads} threads; ms a call")

    rows = []
    for n, k in SHAPES:
        field = contenders(n, k)
        print(f"\n{f'{n} x {k}':<14}" + "".join(f"{name:>15}" for name in field))
        for m in ROW_COUNTS:
            x = torch.randn(m, k).bfloat16()
            rows.append(
                best_milliseconds({name: each(x) for name, each in field.items()}, options.seconds)
            )
            print(f"M = {m:<10}" + "".join(f"{ms:15.3f}" for ms in rows[-1].values()), flush=True)
        del field
    print()
    for peer, ours in itertools.product(("oneDNN, codes", "oneDNN"), ("int8", "int8-group")):
        ratios = [row[peer] / row[ours] for row in rows]
        mean = statistics.geometric_mean(ratios)
        print(
            f"{ours} against {peer}: {min(ratios):.2f}x at worst, {mean:.2f}x as a geometric mean"
        )
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
