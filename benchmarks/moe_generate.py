"""`model.generate` for Qwen3-30B-A3B's shape, in FP8 and in equally fused bf16. Needs a GPU.

bf16 runs its experts in each of transformers' two ways, and the faster one counts.
"""

import argparse
import copy
from typing import Any

from random_models import random_model
from steps import decoding_speed, prefill_speed, prompt, refuse_uncaptured_steps
from timing import describe_gpu
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import riffle8 as r8

PROMPT_TOKENS, STEPS, PREFILL_TOKENS = 96, 64, 4096


def running_experts_by(model: Any, implementation: str) -> Any:
    """`model` has its projections merged, so the variant shares its weights."""
    # Under another name, or `generate` would exchange one implementation for the other.
    alias = f"always_{implementation}"
    ALL_EXPERTS_FUNCTIONS.register(alias, ALL_EXPERTS_FUNCTIONS[implementation])
    variant = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    variant.config._experts_implementation_internal = alias
    return variant


def report(title: str, speeds: dict[str, float]) -> None:
    best = max(speed for name, speed in speeds.items() if name.startswith("bf16"))
    for name, speed in speeds.items():
        print(f"{title}, {name}: {speed:,.0f} tokens/s, {speed / best:.2f}x the best bf16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=24, help="of 48; each takes 1.9 GB")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    refuse_uncaptured_steps()
    print(f"{describe_gpu()}; {options.layers} layers", flush=True)

    def fused(**scheme: Any) -> Any:
        model = random_model("Qwen3-30B-A3B", "cuda", num_hidden_layers=options.layers)
        return r8.quantize_model(model, **scheme)

    fp8, bf16 = fused(scheme="fp8"), fused(skip=["*"])
    models = {"fp8": fp8, "bf16, grouped_mm": running_experts_by(bf16, "grouped_mm")}
    for batch in options.batch:
        contenders, inputs = dict(models), prompt(fp8, batch, PROMPT_TOKENS)
        if batch == 1:  # batched_mm copies an expert for each token, so it cannot win with more
            contenders["bf16, batched_mm"] = running_experts_by(bf16, "batched_mm")
        speeds = {name: decoding_speed(each, inputs, STEPS) for name, each in contenders.items()}
        report(f"Decoding, batch {batch}", speeds)
    speeds = {name: prefill_speed(each, PREFILL_TOKENS, rounds=5) for name, each in models.items()}
    report(f"Prefill of {PREFILL_TOKENS:,}", speeds)


if __name__ == "__main__":
    main()
