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

    picture, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for offset, (name, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        cases = figures["cases"].values()
        rows = [index + offset for index in range(len(cases))]
        ratios = [case[name] / case["bf16"] for case in cases]
        bars = axes.barh(rows, ratios, 0.38, color=colour, label=name)
        axes.bar_label(bars, [f"{case[name]:,.0f} tokens/s" for case in cases], padding=4)
    axes.set_yticks(range(len(figures["cases"])), figures["cases"])
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.set(xlabel="speed relative to bf16", title=f"Llama-3-8B's shape on an {figures['gpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    picture.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
