"""The error of other models' last hidden states, against float32. Needs matplotlib, for a photo."""

from pathlib import Path
from typing import Any

import torch
from matplotlib import cbook
from PIL import Image
from transformers import AutoModel, AutoTokenizer

import riffle8 as r8

MODELS = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google/vit-base-patch16-224",
)
SCHEMES = ("fp8", "int8", "int8-group", "int8-rotated")


def sample(name: str, model: Any) -> torch.Tensor:
    if model.main_input_name == "pixel_values":
        photo = Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((224, 224))
        pixels = torch.frombuffer(bytearray(photo.tobytes()), dtype=torch.uint8)
        return pixels.view(1, 224, 224, 3).permute(0, 3, 1, 2) / 127.5 - 1
    text, tokenizer = Path(__file__).with_name("prose.txt"), AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text.read_text("utf-8"), max_length=256, truncation=True).input_ids
    return torch.tensor([tokens])


@torch.no_grad()
def main() -> None:
    print("| Model |", *(f"`{each}` |" for each in SCHEMES), "`fp8` / `int8-rotated` |")
    for name in MODELS:
        original = AutoModel.from_pretrained(name, dtype=torch.float32)
        inputs = sample(name, original)
        exact, errors = original(inputs).last_hidden_state, []
        for scheme in SCHEMES:
            model = r8.quantize_model(AutoModel.from_pretrained(name, dtype=torch.float32), scheme)
            errors.append(r8.compare(model(inputs).last_hidden_state, exact).rms_error)
        cells = (f"{each:.1%} |" for each in errors)
        print(f"| {name} |", *cells, f"{errors[0] / errors[-1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
