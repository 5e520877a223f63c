"""The host's share of a step: `model.generate` on a tiny eight-layer model of each family.

Run it as `PYTHONPATH=. python benchmarks/cpu_families.py`, as it takes the tests' models.
"""

import argparse
import copy
import statistics
from typing import Any

import torch
from steps import prompt, step_seconds

import riffle8 as r8
from tests.support.family_models import COMMON, OTHERS, tiny_family

PROMPT_TOKENS, STEPS, ROUNDS = 16, 24, 3


def eight_layers(name: str) -> Any:
    settings = tiny_family(name).config.get_text_config().to_dict()  # of four
    by_layer = {
        key: value * 2
        for key, value in settings.items()
        if "layer" in key and isinstance(value, list) and len(value) == 4
    }
    return tiny_family(name, num_hidden_layers=8, **by_layer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=COMMON + OTHERS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'':<22}{'float32, µs':>12}{'8 bits, µs':>12}")
    for name in options.families:
        floats = eight_layers(name)
        models = floats, r8.quantize_model(copy.deepcopy(floats))
        inputs = prompt(floats, 1, PROMPT_TOKENS)
        seconds: tuple[list[float], list[float]] = [], []
        for _ in range(ROUNDS):
            for model, times in zip(models, seconds, strict=True):
                times += step_seconds(model, inputs, STEPS)
        before, after = (statistics.median(each) * 1e6 for each in seconds)
        print(f"{name:<22}{before:12.0f}{after:12.0f}{before / after:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
