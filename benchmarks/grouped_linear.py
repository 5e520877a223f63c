"""The grouped product beside torch's, on two models' experts. Needs an FP8 GPU.

Each token chooses its experts at random, anew for each call of a graph.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
from timing import copies_to_rotate, describe_gpu, geometric_mean, graph_microseconds

import riffle8 as r8

BF16 = torch.bfloat16


class Shape(NamedTuple):
    name: str
    experts: int
    top_k: int
    n: int
    k: int


SHAPES = [
    Shape("Qwen3-30B-A3B gate-up", 128, 8, 1536, 2048),
    Shape("Qwen3-30B-A3B down", 128, 8, 2048, 768),
    Shape("Mixtral-8x7B gate-up", 8, 2, 28672, 4096),
    Shape("Mixtral-8x7B down", 8, 2, 4096, 14336),
]


class Weights(NamedTuple):
    floats: torch.Tensor
    plain: r8.PackedTensor
    packed: r8.PackedTensor


def random_weights(shape: Shape, dtype: str, block: str | tuple[int, int]) -> Weights:
    floats = torch.randn(shape.experts, shape.n, shape.k, device="cuda", dtype=BF16)
    plain = r8.quantize(floats, dtype, block)
    return Weights(floats, plain, r8.preshuffle(plain))


def random_offsets(shape: Shape, tokens: int) -> torch.Tensor:
    chosen = torch.rand(tokens, shape.experts).topk(shape.top_k).indices
    return chosen.flatten().bincount(minlength=shape.experts).cumsum(0).int()


def check(y: torch.Tensor, q: r8.PackedTensor, w: Weights, offsets: torch.Tensor) -> None:
    x, values = q.dequantize(BF16), w.plain.dequantize(BF16)
    expected = torch._grouped_mm(x, values.mT, offsets).float()
    assert (y - expected).norm() < 8e-3 * expected.norm(), "a wrong result is not timed"


def measure(shape: Shape, copies: list[Weights], tokens: int) -> tuple[dict[str, float], float]:
    """Microseconds for each contender, and the bytes of the 8-bit experts that a call reads."""
    calls = 2 * copies_to_rotate(min(tokens * shape.top_k, shape.experts) * shape.n * shape.k)
    routes = [random_offsets(shape, tokens) for _ in range(calls)]
    active = sum(int(each.diff(prepend=each.new_zeros(1)).count_nonzero()) for each in routes)
    routes = [each.cuda() for each in routes]
    x = torch.randn(tokens * shape.top_k, shape.k, device="cuda", dtype=BF16)
    first = copies[0]
    q = r8.quantize(x, first.plain.codes.dtype, (1, first.plain.block[-1]))
    check(r8.grouped_linear(q, first.packed, routes[0]), q, first, routes[0])

    def in_turn(call: Callable[[Weights, torch.Tensor], object]) -> Callable[[int], object]:
        return lambda i: call(copies[i % len(copies)], routes[i])

    def scaled(w: Weights, offsets: torch.Tensor) -> torch.Tensor:
        scales = q.scale.squeeze(-1), w.plain.scale.squeeze(-1)
        return torch._scaled_grouped_mm(q.codes, w.plain.codes.mT, *scales, offsets, out_dtype=BF16)

    contenders = {
        "riffle8": in_turn(lambda w, offsets: r8.grouped_linear(q, w.packed, offsets)),
        "bf16": in_turn(lambda w, offsets: torch._grouped_mm(x, w.floats.mT, offsets)),
    }
    if q.codes.dtype != torch.int8 and first.plain.block[-1] == shape.k:
        check(scaled(first, routes[0]), q, first, routes[0])
        contenders["_scaled_grouped_mm"] = in_turn(scaled)
    return graph_microseconds(contenders, calls, rounds=5), active / calls * shape.n * shape.k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--dtype", choices=["fp8", "int8"], default="fp8")
    parser.add_argument("--block", action="store_true", help="scales for 128 x 128 blocks")
    options = parser.parse_args()
    block = (128, 128) if options.block else "row"
    torch.manual_seed(0)
    weights = {
        shape: [random_weights(shape, options.dtype, block) for _ in range(2)] for shape in SHAPES
    }
    print(f"{describe_gpu()}; {options.dtype}, block={block}; microseconds a call\n")
    print("| Tokens | |", *(f"{shape.name} |" for shape in SHAPES), "riffle8's speed-up |")
    print("| --- " * (len(SHAPES) + 3) + "|")
    ratios: dict[str, list[float]] = {}
    for tokens in options.tokens:
        results = [measure(shape, weights[shape], tokens) for shape in SHAPES]
        cells = (
            f"{t['riffle8']:.1f} ({size / t['riffle8'] / 1e6:.2f} TB/s) |" for t, size in results
        )
        print(f"| {tokens} | riffle8 |", *cells, "|")
        for name in list(results[0][0])[1:]:
            speedups = [times[name] / times["riffle8"] for times, _ in results]
            ratios.setdefault(name, []).extend(speedups)
            cells = (f"{times[name]:.1f} |" for times, _ in results)
            print(
                f"| {tokens} | {name} |", *cells, f"{geometric_mean(speedups):.2f}x |", flush=True
            )
    print()
    for name, each in ratios.items():
        print(
            f"Against {name}: {geometric_mean(each):.2f}x on the whole, {min(each):.2f}x at worst"
        )


if __name__ == "__main__":
    main()
