"""Each scheme's accuracy on SmolLM2-135M-Instruct, as `riffle8 eval` measures it."""

import argparse
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import riffle8 as r8
from riffle8.convert.scheme import SCHEMES
from riffle8.tools.evaluate import evaluate, expected_outputs
from riffle8.tools.tasks import NextToken
from riffle8.tools.text import CALIBRATION_TOKENS, Tokenizing, calibration_windows, default_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=list(SCHEMES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reference", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args()
    name = options.model
    task = NextToken()
    examples = task.cut(Tokenizing(name), default_text(), max_tokens=8192)
    samples = calibration_windows(name, Path(__file__).with_name("prose.txt"), CALIBRATION_TOKENS)
    original = r8.load(name, skip=["*"], dtype=getattr(torch, options.reference))
    expected = list(expected_outputs(task, original, examples))

    def report(label: str, calibrated: str, model: Any) -> None:
        result = SimpleNamespace(**evaluate(task, model, expected, examples))
        print(
            f"| {label} | {calibrated} | {result.kl_divergence:.4f} | {result.top1_agreement:.1%} "
            f"| {result.perplexity:.2f} against {result.reference_perplexity:.2f} |",
            flush=True,
        )

    for label in options.schemes:
        if not SCHEMES[label].static:
            report(label, "no", r8.load(name, label))
        if SCHEMES[label].inputs is not None:
            model = r8.load(name, skip=["*"])
            report(label, "yes", r8.quantize_model(model, label, calibration=samples))
    other = "float32" if options.reference == "bfloat16" else "bfloat16"
    report(other, "", r8.load(name, skip=["*"], dtype=getattr(torch, other)))


if __name__ == "__main__":
    main()
