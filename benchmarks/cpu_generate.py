"""`model.generate` on a CPU for SmolLM2-135M-Instruct, in 8 bits and in floats."""

import argparse
import dataclasses
import os
import statistics
from typing import Any

import torch
from steps import prefill_speed, prompt, refuse_uncaptured_steps, step_seconds
from transformers import AutoModelForCausalLM

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.convert.scheme import resolve_scheme

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, STEPS, PREFILL_TOKENS = 32, 12, 512  # short turns, as memory's speed drifts


def contenders() -> dict[str, Any]:
    def model(dtype: torch.dtype = torch.bfloat16) -> Any:
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

    with_head = dataclasses.replace(resolve_scheme("auto", torch.device("cpu")), head=True)
    return {
        "transformers, float32": model(torch.float32),
        "transformers, bf16": model(),
        "fused float32": r8.quantize_model(model(torch.float32), skip=["*"]),
        "fused bf16": r8.quantize_model(model(), skip=["*"]),
        "8 bits": r8.quantize_model(model()),
        "8 bits, rotated": r8.quantize_model(model(), "int8-rotated"),
        "8 bits, the head too": r8.quantize_model(model(), with_head),
    }


def report(title: str, speeds: dict[str, float]) -> None:
    best = max(speed for name, speed in speeds.items() if not name.startswith("8 bits"))
    print(title)
    for name, speed in speeds.items():
        print(f"  {name:<24}{speed:7.1f} tokens/s {speed / best:5.2f}x the best in floats")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    refuse_uncaptured_steps()

    models = contenders()
    steps: dict[str, list[float]] = {name: [] for name in models}
    prefills: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(options.rounds):
        for name, model in models.items():
            steps[name] += step_seconds(model, prompt(model, 1, PROMPT_TOKENS), STEPS)
            prefills[name].append(prefill_speed(model, PREFILL_TOKENS, rounds=1))

    print(f"torch {torch.__version__}, core {core.active()}, {options.threads} threads")
    report("decoding, median step", {n: 1 / statistics.median(each) for n, each in steps.items()})
    report(
        f"prefill of {PREFILL_TOKENS}, median",
        {n: statistics.median(e) for n, e in prefills.items()},
    )
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
