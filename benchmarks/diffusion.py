"""Flux's transformer at 1024 px on a GPU, in 8 bits and in bf16, eager and compiled."""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from timing import describe_gpu, print_kernels, wall_seconds

import riffle8 as r8

SCHEMES = ("bf16", "fp8", "int8-rotated")
IMAGE_TOKENS, TEXT_TOKENS = 4096, 512


def flux(scheme: str, blocks: list[int]) -> Any:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = FluxTransformer2DModel(num_layers=blocks[0], num_single_layers=blocks[1]).eval()
    torch.set_default_dtype(torch.float32)
    return model if scheme == "bf16" else r8.quantize_model(model, scheme)


def step_inputs() -> dict[str, torch.Tensor]:
    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0))
    return {
        "hidden_states": random(1, IMAGE_TOKENS, 64),
        "encoder_hidden_states": random(1, TEXT_TOKENS, 4096),
        "pooled_projections": random(1, 768),
        "timestep": random(1).sigmoid(),
        "img_ids": places.cuda().bfloat16(),
        "txt_ids": 0 * random(TEXT_TOKENS, 3),
    }


@torch.no_grad()
def cold_compile_seconds(scheme: str) -> float:
    """In a new process, with empty caches. riffle8's own kernels count too."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = folder
        model, inputs = flux(scheme, [1, 1]), step_inputs()
        start = time.perf_counter()
        model.compile_repeated_blocks(fullgraph=True)
        model(**inputs).sample.cpu()
        return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs=2, default=[2, 4], help="FLUX.1 has 19 38")
    parser.add_argument("--compile-time", action="store_true", help="measure only that")
    parser.add_argument("--profile", action="store_true", help="list the compiled kernels too")
    options = parser.parse_args()
    if options.compile_time:
        with ProcessPoolExecutor(len(SCHEMES), multiprocessing.get_context("spawn")) as pool:
            for scheme, seconds in zip(
                SCHEMES, pool.map(cold_compile_seconds, SCHEMES), strict=True
            ):
                print(f"{scheme}: the first compiled step takes {seconds:.1f} s")
        return

    models, inputs = {each: flux(each, options.blocks) for each in SCHEMES}, step_inputs()
    calls = {name: functools.partial(model, **inputs) for name, model in models.items()}
    exact = calls["bf16"]().sample.float()
    print(f"{describe_gpu()}; {options.blocks} blocks; milliseconds a step (error from bf16)")
    print("", *SCHEMES, sep=" | ")
    for mode in ("eager", "compiled"):
        for model in models.values() if mode == "compiled" else ():
            model.compile_repeated_blocks(fullgraph=True)
        errors = [(call().sample - exact).norm() / exact.norm() for call in calls.values()]
        times = wall_seconds(calls, calls=max(30 // sum(options.blocks), 1), rounds=7).values()
        cells = (
            f"{each * 1e3:.2f} ({error:.4f})" for each, error in zip(times, errors, strict=True)
        )
        print(mode, *cells, sep=" | ", flush=True)
    for name, call in calls.items() if options.profile else ():
        print(name)
        print_kernels(call, most=24)


if __name__ == "__main__":
    main()
