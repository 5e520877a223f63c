"""The product alone, beside torch's, on Llama-3-8B's four shapes. Needs an FP8 GPU."""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import LLAMA_3_8B, copies_to_rotate, describe_gpu, geometric_mean, graph_microseconds

import riffle8 as r8

BF16 = torch.bfloat16


def contenders(m: int, n: int, k: int, dtype: str) -> tuple[dict[str, Callable], int]:
    copies = copies_to_rotate(n * k)
    floats = [torch.randn(n, k, device="cuda", dtype=BF16) for _ in range(copies)]
    plain = [r8.quantize(each, dtype) for each in floats]
    packed = [r8.preshuffle(each) for each in plain]
    x = torch.randn(m, k, device="cuda", dtype=BF16)
    q, one = r8.quantize(x, dtype), torch.ones((), device="cuda")

    expected = q.dequantize() @ plain[0].dequantize().T
    for y in (r8.linear(q, packed[0]), r8.linear(x, packed[0])):
        assert (y - expected).norm() < 4e-3 * expected.norm(), "a wrong result is not timed"

    def scaled_mm(w: r8.PackedTensor, by_row: bool) -> torch.Tensor:
        scales = (q.scale, w.scale.T) if by_row else (one, one)
        return torch._scaled_mm(q.codes, w.codes.T, *scales, out_dtype=BF16)

    calls = {
        "riffle8": lambda i: r8.linear(q, packed[i % copies]),
        "riffle8 from bf16": lambda i: r8.linear(x, packed[i % copies]),
        "bf16": lambda i: F.linear(x, floats[i % copies]),
    }
    if dtype == "fp8":
        calls["_scaled_mm, row scales"] = lambda i: scaled_mm(plain[i % copies], by_row=True)
        calls["_scaled_mm, one scale"] = lambda i: scaled_mm(plain[i % copies], by_row=False)
    elif m > 16:
        calls["_int_mm, unscaled"] = lambda i: torch._int_mm(q.codes, plain[i % copies].codes.T)
    return calls, copies * max(1, (24 if m <= 256 else 4) // copies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--dtype", choices=["fp8", "int8"], default="fp8")
    options = parser.parse_args()
    print(f"{describe_gpu()}; {options.dtype}; microseconds a call\n")
    print("| M | |", *(f"{n} x {k} |" for n, k in LLAMA_3_8B), "riffle8's speed-up |")
    print("| --- " * 7 + "|")
    for m in options.m:
        times = [graph_microseconds(*contenders(m, n, k, options.dtype)) for n, k in LLAMA_3_8B]
        for name in times[0]:
            speedup = geometric_mean(each[name] / each["riffle8"] for each in times)
            cells = (f"{each[name]:.1f} |" for each in times)
            last = "|" if name.startswith("riffle8") else f"{speedup:.2f}x |"
            print(f"| {m} | {name} |", *cells, last, flush=True)


if __name__ == "__main__":
    main()
