"""A model of Llama-3-8B's shape from end to end, in bf16 and in 8 bits. Needs a GPU.

Each figure is the wall time of whole calls, reading the prompt included. Point TRITON_CACHE_DIR at
an empty folder to see the first token's time with nothing compiled yet.
"""

import argparse
import collections
import copy
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from llama import random_llama
from timing import describe_gpu

import riffle8 as r8

PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 32, 200, 4096


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1, 128256, (batch, length), device="cuda")


def speeds(models: dict[str, Any], call: Callable[[Any], object], count: int) -> dict[str, float]:
    """Tokens a second: the median of three rounds, in which the models take turns."""
    rounds = [
        {name: seconds(partial(call, each)) for name, each in models.items()} for _ in range(3)
    ]
    return {name: count / statistics.median(each[name] for each in rounds) for name in models}


def print_step_profile(model: Any, batch: int) -> None:
    """Where a step's time goes. Kernels overlap, so each is charged up to the moment it ends."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        r8.generate(model, tokens(batch, PROMPT_TOKENS), max_new_tokens=12)
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    events.sort(key=lambda each: each.time_range.end)
    picks = [index for index, each in enumerate(events) if "ArgMax" in each.name]
    steps, times, counts = len(picks) - 3, collections.Counter(), collections.Counter()
    for before, event in zip(
        events[picks[2] :], events[picks[2] + 1 : picks[-1] + 1], strict=False
    ):
        idle = max(event.time_range.start - before.time_range.end, 0)
        idle = idle if idle > 5 else 0  # shorter gaps are part of a launch
        times["waiting for the host"] += idle
        times[event.name[:70]] += event.time_range.end - before.time_range.end - idle
        counts[event.name[:70]] += 1
    print(f"\nOne step at batch {batch}, under the profiler: {times.total() / steps:.0f} µs")
    for name, total in times.most_common(14):
        print(f"{total / steps:7.0f} µs {counts[name] / steps:5.0f} launches  {name}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="where to write the figures, for chart.py")
    options = parser.parse_args()
    bf16 = random_llama("cuda")
    models = {"bf16": bf16, "fp8": r8.quantize_model(copy.deepcopy(bf16), "fp8")}
    first = seconds(partial(r8.generate, models["fp8"], tokens(1, PROMPT_TOKENS), max_new_tokens=2))
    print(
        f"{describe_gpu()}\nFirst two tokens in fp8, with the graph's capture, after {first:.1f} s",
        flush=True,
    )
    variants = {
        "int8": r8.quantize_model(copy.deepcopy(bf16), "int8"),
        "fp8, head=True": r8.quantize_model(copy.deepcopy(models["fp8"]), r8.Scheme(head=True)),
        "fp8, fuse=False": r8.quantize_model(copy.deepcopy(bf16), "fp8", fuse=False),
    }

    one, many, long = tokens(1, PROMPT_TOKENS), tokens(32, PROMPT_TOKENS), tokens(1, PREFILL_TOKENS)
    cases = {
        "r8.generate, batch 1": (
            models | variants,
            lambda model: r8.generate(model, one, max_new_tokens=NEW_TOKENS),
            NEW_TOKENS,
        ),
        "r8.generate, batch 32": (
            models,
            lambda model: r8.generate(model, many, max_new_tokens=NEW_TOKENS),
            32 * NEW_TOKENS,
        ),
        "model.generate, batch 1": (
            models,
            lambda model: model.generate(one, max_new_tokens=32),
            32,
        ),
        "prefill of 4096 tokens": (
            models,
            lambda model: model(long, logits_to_keep=1),
            PREFILL_TOKENS,
        ),
    }
    results = {}
    for title, case in cases.items():
        results[title] = speeds(*case)
        for name, speed in results[title].items():
            ratio = speed / results[title]["bf16"]
            print(f"{title}, {name}: {speed:.1f} tokens/s, {ratio:.2f}x bf16", flush=True)
    if options.json:
        options.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cases": results}))
    for batch in (1, 32):
        print_step_profile(models["fp8"], batch)


if __name__ == "__main__":
    main()
