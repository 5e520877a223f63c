"""SmolLM2-135M-Instruct on a CPU, in turns with float32 and with llama.cpp's Q8_0."""

import argparse
import dataclasses
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llama_peer import LlamaCpp
from steps import decoding_speed, prefill_speed, prompt, refuse_uncaptured_steps
from transformers import AutoModelForCausalLM, AutoTokenizer

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.convert.scheme import SCHEMES
from riffle8.tools.text import default_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, NEW_TOKENS, WINDOW, WINDOWS = 24, 64, 256, 5
WITH_HEAD, LLAMA_CPP = "riffle8, 8-bit head", "llama.cpp, Q8_0"


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def scoring_speed(model: Any, length: int) -> float:
    tokens = prompt(model, 1, length)["input_ids"]
    return length / seconds(lambda: model(tokens))


def generating_speed(model: Any, batch: int) -> float:
    """Of a whole call, the prompt included."""
    inputs = prompt(model, batch, 8) | {"max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    return batch * NEW_TOKENS / seconds(lambda: model.generate(**inputs, do_sample=False))


# For each, how to time a model, and the arguments for llama.cpp if it does the same.
TASKS: dict[str, tuple[Callable[[Any], float], dict[str, int] | None]] = {
    "decoding after 8": (
        lambda model: decoding_speed(model, prompt(model, 1, 8), STEPS),
        {"steps": STEPS, "after": 8},
    ),
    "decoding after 2,048": (
        lambda model: decoding_speed(model, prompt(model, 1, 2048), STEPS),
        {"steps": STEPS, "after": 2048},
    ),
    "prefill of 512": (lambda model: prefill_speed(model, 512, rounds=1), {"prompt": 512}),
    "all logits of 256": (lambda model: scoring_speed(model, 256), None),
    "generate, batch 1": (lambda model: generating_speed(model, 1), None),
    "generate, batch 32": (lambda model: generating_speed(model, 32), None),
}


def divergences(models: dict[str, Any]) -> dict[str, float]:
    """From the first model, over the second half of each window, as llama.cpp measures it."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(default_text(), return_tensors="pt").input_ids
    found = defaultdict(list)
    for window in tokens.split(WINDOW, 1)[:WINDOWS]:
        logits = [model(window).logits[0, WINDOW // 2 : -1] for model in models.values()]
        logs = [each.float().log_softmax(-1) for each in logits]
        for name, log in zip(models, logs, strict=True):
            found[name].append((logs[0].exp() * (logs[0] - log)).sum(-1).mean().item())
    return {name: statistics.mean(each) for name, each in found.items()}


def memory_speed(matrix: torch.Tensor) -> float:
    """Bytes a second: the faster of torch's two ways to read a matrix that no cache holds."""
    return matrix.nbytes / min(seconds(matrix.sum), seconds(lambda: matrix @ matrix[0]))


def step_bytes(model: Any, length: int) -> int:
    """The weights that a step multiplies, and the cache."""
    layers = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
    weights = sum(getattr(each.weight, "packed", each.weight).nbytes for each in layers)
    config = model.config
    heads = 2 * config.num_hidden_layers * config.num_key_value_heads
    return weights + heads * config.head_dim * model.dtype.itemsize * length


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        nargs=3,
        metavar=("BIN", "Q8_0", "F32"),
        help="the folder of its programs, and the model in two GGUF files",
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    refuse_uncaptured_steps()
    peer = options.llama_cpp and LlamaCpp(*options.llama_cpp, options.threads)
    models = {
        "transformers, float32": AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        "riffle8, no layer in 8 bits, float32": r8.load(MODEL, skip=["*"], dtype=torch.float32),
        "riffle8, default": r8.load(MODEL),
        WITH_HEAD: r8.load(MODEL, dataclasses.replace(SCHEMES["int8-rotated"], head=True)),
    }
    for model in models.values():
        for batch in (1, 32):  # capturing is paid once for a model
            decoding_speed(model, prompt(model, batch, 8), 2)

    speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    matrix, memory = torch.ones(65536, 4096), []
    for _ in range(options.rounds):
        memory.append(memory_speed(matrix))
        for task, (measure, arguments) in TASKS.items():
            for name, model in models.items():
                speeds[name][task].append(measure(model))
            if peer and arguments:
                speeds[LLAMA_CPP][task].append(peer.speed(**arguments))
    errors = divergences(models)
    if peer:
        errors[LLAMA_CPP] = peer.divergence(default_text(), WINDOW, WINDOWS)

    print(f"torch {torch.__version__}, core {core.active()}, {options.threads} threads")
    print("Tokens a second, the median of the rounds", *TASKS, "KL from float32", sep=" | ")
    for name, found in speeds.items():
        cells = (f"{statistics.median(found[task]):.1f}" if found[task] else "" for task in TASKS)
        print(name, *cells, f"{errors[name]:.4f}", sep=" | ")
    print(f"torch reads memory at {(bandwidth := statistics.median(memory)) / 1e9:.1f} GB/s")
    for task, length in zip(TASKS, (8, 2048), strict=False):
        read = step_bytes(models[WITH_HEAD], length) * statistics.median(speeds[WITH_HEAD][task])
        print(f"{WITH_HEAD}, {task}: {read / 1e9:.1f} GB/s, or {read / bandwidth:.0%}")
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
