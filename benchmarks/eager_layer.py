"""Wall time of one eager layer call on few rows, where Python and the driver cost the most."""

import copy
import functools

import torch
from timing import describe_gpu, wall_seconds

import riffle8 as r8

ROW_COUNTS = (1, 4, 16, 32, 64, 128, 256)


@torch.no_grad()
def main() -> None:
    plain = torch.nn.Linear(4096, 4096, bias=False, device="cuda", dtype=torch.bfloat16)
    layers = {"nn.Linear": plain}
    for scheme in ("fp8", "int8-rotated"):
        layers[scheme] = r8.quantize_model(copy.deepcopy(plain), scheme)
    print(f"{describe_gpu()}; 4096 x 4096, from bf16; microseconds a call")
    print("M", *layers, sep=" | ")
    for m in ROW_COUNTS:
        x = torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16)
        calls = {name: functools.partial(layer, x) for name, layer in layers.items()}
        times = wall_seconds(calls, calls=500, rounds=15)
        print(m, *(f"{each * 1e6:.1f}" for each in times.values()), sep=" | ")


if __name__ == "__main__":
    main()
