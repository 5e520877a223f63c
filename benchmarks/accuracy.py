"""Mean KL divergence of SmolLM2-135M-Instruct's predictions from float32's, on prose.txt."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import riffle8 as r8
from riffle8.nn.scheme import SCHEMES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def main() -> None:
    text = Path(__file__).with_name("prose.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids

    def predictions(model: Any) -> torch.Tensor:
        return model(tokens.to(model.device)).logits[0].float().log_softmax(-1).cpu()

    def report(name: str, model: Any) -> None:
        divergence = (exact.exp() * (exact - predictions(model))).sum(-1).mean()
        print(f"{name}: {divergence:.4f}", flush=True)

    exact = predictions(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    print(f"{tokens.numel()} tokens")
    report("bf16", r8.load(MODEL, skip=["*"]))
    for name, scheme in SCHEMES.items():
        if not scheme.static:
            report(name, r8.load(MODEL, name))


if __name__ == "__main__":
    main()
