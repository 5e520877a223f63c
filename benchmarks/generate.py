"""Plain `model.generate` in FP8, beside bf16 with the same fusion, cache and graphs. Needs a GPU.

A figure is the median of 64 steps, of which the middle one has the stated context. Point
TRITON_CACHE_DIR at an empty folder to see the first token's time with nothing compiled yet.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from random_models import random_model
from steps import decoding_speed, prefill_speed, print_step_profile, prompt, refuse_uncaptured_steps
from timing import describe_gpu

import riffle8 as r8

STEPS, PREFILL_TOKENS = 64, 4096


class Case(NamedTuple):
    batch: int
    context: int
    padding: int = 0  # of all sequences but one

    def __str__(self) -> str:
        return f"{self.batch} x {self.context:,}{', padded' * bool(self.padding)}"

    def inputs(self, model: Any) -> dict[str, torch.Tensor]:
        return prompt(model, self.batch, self.context - STEPS // 2, self.padding)


SHORT = Case(1, 128)
CASES = {
    "Llama-3-8B": [SHORT, Case(32, 128), Case(128, 600), Case(32, 4200), Case(32, 1100, 825)],
    "Qwen3-0.6B": [SHORT],
    "Gemma-3-4B": [SHORT],
    "Qwen3.5-9B": [SHORT],
}
VARIANTS: dict[str, dict[str, Any]] = {
    "fp8": {"scheme": "fp8"},
    "bf16": {"skip": ["*"]},
    "int8": {"scheme": "int8"},
    "int8-rotated": {"scheme": "int8-rotated"},
    "8-bit-cache": {"scheme": "int8-rotated", "cache": "int8"},
    "fp8-head": {"scheme": r8.Scheme(head=True)},
}


def measure(name: str, variant: str, profiles: bool) -> dict[str, float]:
    """The model is alone on the GPU, so the peaks are its own."""
    model = r8.quantize_model(random_model(name, "cuda"), **VARIANTS[variant])
    start = time.perf_counter()
    model.generate(**SHORT.inputs(model), max_new_tokens=2).cpu()
    print(f"{name}, {variant}: the first two tokens after {time.perf_counter() - start:.1f} s")
    speeds = {}
    for case in CASES[name]:
        torch.cuda.reset_peak_memory_stats()
        speed = speeds[f"{name}, {case}"] = decoding_speed(model, case.inputs(model), STEPS)
        peak = torch.cuda.max_memory_allocated() / 1e9
        print(f"  {case}: {speed:,.0f} tokens/s, peak {peak:.1f} GB", flush=True)
        if profiles:
            print_step_profile(model, case.inputs(model))
    speed = speeds[f"{name}, prefill"] = prefill_speed(model, PREFILL_TOKENS, rounds=5)
    print(f"  prefill of {PREFILL_TOKENS:,}: {speed:,.0f} tokens/s", flush=True)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["fp8", "bf16"])
    parser.add_argument("--profile", action="store_true", help="show where 8 bits' time goes")
    parser.add_argument("--json", type=Path, help="where to write the figures, for chart.py")
    options = parser.parse_args()
    refuse_uncaptured_steps()
    print(describe_gpu())
    results: dict[str, dict[str, float]] = {}
    for name in options.models:
        for variant in options.variants:
            for case, speed in measure(
                name, variant, options.profile and variant != "bf16"
            ).items():
                results.setdefault(case, {})[variant] = speed
    if options.json:
        options.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cases": results}))


if __name__ == "__main__":
    main()
