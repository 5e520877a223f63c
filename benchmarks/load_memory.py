"""Peak memory while `r8.load` quantizes a checkpoint with Llama-3-8B's layers. Needs Linux."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from random_models import random_model

import riffle8 as r8
from riffle8.convert.float_weights import weight_bytes

MODEL = "Llama-3-8B"
LARGEST_LAYER = 14336 * 4096 * 2  # bytes in bf16


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(folder: str, device: str) -> None:
    """In a process of its own, whose peak owes nothing to writing the checkpoint."""
    empty = random_model(MODEL, device, num_hidden_layers=0, vocab_size=8)
    r8.quantize_model(empty, r8.Scheme(head=True))  # for its imports
    before = resident_bytes("VmRSS")
    model = r8.load(folder, device=device)
    host, size = resident_bytes("VmHWM") - before, weight_bytes(model)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else host
    on_disk = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    print(f"checkpoint {on_disk / 1e6:.0f} MB, loaded model {size / 1e6:.0f} MB")
    print(
        f"peak on {device} {peak / 1e6:.0f} MB: the model and {(peak - size) / LARGEST_LAYER:.2f} "
        f"times its largest linear layer in bf16; peak on the host {host / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        measure(options.folder, options.device)
        return
    with tempfile.TemporaryDirectory() as folder:
        # A small vocabulary, so that the embedding does not hide what the layers cost.
        changes = {"num_hidden_layers": options.layers, "vocab_size": 1024}
        random_model(MODEL, options.device, **changes).save_pretrained(folder)
        command = [sys.executable, __file__, "--device", options.device, "--folder", folder]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
