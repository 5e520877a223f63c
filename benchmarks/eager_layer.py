"""Wall time of one eager layer call at M = 1, where Python and the driver cost the most."""

import copy
import statistics
import time

import torch
from timing import describe_gpu

import riffle8 as r8

CALLS, ROUNDS = 500, 15


@torch.no_grad()
def main() -> None:
    plain = torch.nn.Linear(4096, 4096, bias=False, device="cuda", dtype=torch.bfloat16)
    layers = {"nn.Linear, bf16": plain}
    for scheme in ("fp8", "int8"):
        layers[f"r8.Linear, {scheme}"] = r8.quantize_model(copy.deepcopy(plain), scheme)
    print(f"{describe_gpu()}; 4096 x 4096, from bf16; microseconds a call")
    for m in (1, 16):
        x = torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16)
        times: dict[str, list[float]] = {name: [] for name in layers}
        for _ in range(ROUNDS):
            for name, layer in layers.items():
                layer(x)
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(CALLS):
                    layer(x)
                torch.cuda.synchronize()
                times[name].append((time.perf_counter() - start) / CALLS * 1e6)
        for name, each in times.items():
            print(f"M = {m}, {name}: {statistics.median(each):.1f}")


if __name__ == "__main__":
    main()
