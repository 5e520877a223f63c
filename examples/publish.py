"""Write an FP8 checkpoint, check that it loads to the same logits, and upload it if asked."""

import argparse

import torch

import riffle8 as r8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="the folder to write")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--repository", help="upload it there, as a private model on the hub")
options = parser.parse_args()

model = r8.load(options.model, "fp8")  # the scheme that the most other tools read
model.save_pretrained(options.output)

tokens = torch.arange(1, 17, device=model.device)[None]
with torch.no_grad():
    if not torch.equal(r8.load(options.output)(tokens).logits, model(tokens).logits):
        raise SystemExit(f"{options.output} gives other logits than the model that was saved")
print(f"{options.output} loads to the same logits")

if options.repository:
    model.push_to_hub(options.repository, private=True)
