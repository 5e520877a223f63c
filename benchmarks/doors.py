"""Whether each way of loading and running a model is as fast, and as small, as `r8.load`.

The memory figures need Linux.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from load_memory import LARGEST_LAYER, resident_bytes
from random_models import random_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import riffle8 as r8
from riffle8.convert.default_scheme import default_scheme

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "A riffle is", 128


def through_config(name: str, device: str) -> Any:
    config = r8.Riffle8Config()
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map=device)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare_speeds(device: str, rounds: int) -> None:
    scheme = default_scheme(torch.device(device))
    loaded, model = r8.load(MODEL, scheme, device=device), through_config(MODEL, device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(PROMPT, return_tensors="pt").to(device)
    with torch.no_grad():
        is_same = torch.equal(model(**inputs).logits, loaded(**inputs).logits)
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
    runs = {
        "r8.load, r8.generate": lambda: r8.generate(loaded, **inputs, **options).tolist(),
        "from_pretrained, generate": lambda: model.generate(**inputs, **options).tolist(),
        "from_pretrained, pipeline": lambda: pipeline(PROMPT, **options),
    }
    times = [{name: seconds(run) for name, run in runs.items()} for _ in range(rounds + 1)][1:]
    print(f"{scheme} on {device}; the logits are {'the same' if is_same else 'NOT the same'}")
    print(f"  get_memory_footprint() {model.get_memory_footprint() / 1e6:.0f} MB")
    for name in runs:
        speed = TOKENS / statistics.median(each[name] for each in times)
        print(f"  {name:<28}{speed:7.1f} tokens/s")
    print(f"  load average {os.getloadavg()[0]:.1f}")


def measure_peak(folder: str, device: str) -> None:
    """In a process of its own, whose peak owes nothing to writing the checkpoint."""
    with tempfile.TemporaryDirectory() as empty:  # for the imports
        random_model("Llama-3-8B", "cpu", num_hidden_layers=0, vocab_size=8).save_pretrained(empty)
        through_config(empty, device)
    before = resident_bytes("VmRSS")
    size = through_config(folder, device).get_memory_footprint()
    host = resident_bytes("VmHWM") - before
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else host
    print(
        f"from_pretrained peaks at {peak / 1e6:.0f} MB: the model's {size / 1e6:.0f} MB and "
        f"{(peak - size) / LARGEST_LAYER:.2f} times its largest linear layer in bf16"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--layers", type=int, default=4, help="of Llama-3-8B's shape")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.folder:
        measure_peak(options.folder, options.device)
        return
    compare_speeds(options.device, options.rounds)
    with tempfile.TemporaryDirectory() as folder:
        # A small vocabulary, so that the embedding does not hide what the layers cost.
        changes = {"num_hidden_layers": options.layers, "vocab_size": 1024}
        random_model("Llama-3-8B", options.device, **changes).save_pretrained(folder)
        command = [sys.executable, __file__, "--device", options.device, "--folder", folder]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
