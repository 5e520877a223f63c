"""Tokens a second for a model of Llama-3-8B's shape, in bf16 and in 8 bits. Needs a GPU.

Each figure is the wall time of whole calls, reading the prompt included.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable

import torch
from llama import random_llama
from timing import describe_gpu

import riffle8 as r8

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 200, 3


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["fp8", "int8"])
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    models = {"bf16": random_llama("cuda")}
    for scheme in options.schemes:
        models[scheme] = r8.quantize_model(copy.deepcopy(models["bf16"]), scheme)
    prompt = torch.randint(1, 128256, (options.batch, PROMPT_TOKENS), device="cuda")
    calls = {
        name: functools.partial(r8.generate, model, prompt, max_new_tokens=NEW_TOKENS)
        for name, model in models.items()
    }

    print(f"{describe_gpu()}; batch {options.batch}, {PROMPT_TOKENS} + {NEW_TOKENS} tokens")
    first = {
        name: seconds(functools.partial(call, max_new_tokens=2)) for name, call in calls.items()
    }
    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    median = {name: statistics.median(each[name] for each in rounds) for name in calls}
    for name in calls:
        print(
            f"r8.generate, {name}: {options.batch * NEW_TOKENS / median[name]:.1f} tokens/s, "
            f"{median['bf16'] / median[name]:.2f}x bf16; ready after {first[name]:.1f} s"
        )


if __name__ == "__main__":
    main()
