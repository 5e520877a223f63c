"""Draws the README's chart from the figures that `generate.py --json` wrote. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"bf16": "#9aa5b1", "fp8": "#0b7285"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    figures = json.loads(options.figures.read_text())

    picture, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    shown = {
        title: case
        for title, case in figures["cases"].items()
        if title.startswith("Llama") or not title.endswith("prefill")
    }
    for offset, (name, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        cases = shown.values()
        rows = [index + offset for index in range(len(cases))]
        ratios = [case[name] / case["bf16"] for case in cases]
        bars = axes.barh(rows, ratios, 0.38, color=colour, label=name)
        axes.bar_label(bars, [f"{case[name]:,.0f} tokens/s" for case in cases], padding=4)
    axes.set_yticks(range(len(shown)), shown)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.set(xlabel="speed relative to equally fused bf16", ylabel="shape, batch x context")
    axes.set(title=f"model.generate on an {figures['gpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    picture.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
