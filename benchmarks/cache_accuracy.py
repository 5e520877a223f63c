"""The KL divergence from float32 that an 8-bit cache adds, decoding token by token."""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import riffle8 as r8
from riffle8.tools.text import default_text

PROMPT_TOKENS, WINDOW = 32, 448


@torch.no_grad()
def decoded(model: Any, tokens: Tensor) -> Tensor:
    """The log-probabilities after each token that follows the prompt."""
    cache, logits = None, []
    for piece in tokens.split([PROMPT_TOKENS, *[1] * (WINDOW - PROMPT_TOKENS)], 1):
        output = model(piece, past_key_values=cache)
        cache = output.past_key_values
        logits.append(output.logits[:, -1])
    return torch.cat(logits[1:]).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    text = torch.tensor(AutoTokenizer.from_pretrained(name)(default_text()).input_ids)
    tokens = text.unfold(0, WINDOW, WINDOW)

    def run(*scheme: str, **options: Any) -> Tensor:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return decoded(r8.quantize_model(model, *scheme, **options), tokens)

    exact = run(skip=["*"])
    contenders = {
        "float32, 8-bit cache": run(skip=["*"], cache="int8"),
        "int8-rotated": run("int8-rotated"),
        "int8-rotated, 8-bit cache": run("int8-rotated", cache="int8"),
    }
    for label, found in contenders.items():
        divergence = F.kl_div(found, exact, reduction="batchmean", log_target=True)
        print(f"{label}: {divergence:.5f} over {len(exact)} tokens")


if __name__ == "__main__":
    main()
