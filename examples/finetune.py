"""Train a LoRA adapter on an 8-bit model, merge it, and save the result in 8 bits."""

import argparse

import peft
import torch
from transformers import AutoTokenizer

import riffle8 as r8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="the folder to write")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", default="A riffle is the shallow, fast part of a stream.")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

base = r8.load(options.model, "fp8", dtype="float32")
inputs = AutoTokenizer.from_pretrained(options.model)(options.text, return_tensors="pt")
tokens = inputs["input_ids"].to(base.device)


def report(stage: str, model: torch.nn.Module) -> None:
    with torch.no_grad():
        print(f"loss {stage}: {model(tokens, labels=tokens).loss:.2f}")


report("before training", base)
model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
for _ in range(options.steps):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
report("with the adapter", model)

# The adapter's change is smaller than an 8-bit step, so it is merged in floats.
merged = r8.dequantize_model(model).merge_and_unload()
r8.quantize_model(merged, "fp8").bfloat16().save_pretrained(options.output)
report("after merging", r8.load(options.output))
