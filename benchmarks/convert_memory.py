"""Peak memory of `riffle8 convert`, for a model and for one ten times its size. Needs Linux."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from riffle8.checkpoints.shards import ShardWriter


def write_model(folder: Path, layers: int) -> None:
    """A shard at a time: a child process starts out with the peak of its parent."""
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, vocab_size=1024
    )
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    config.save_pretrained(folder)
    writer = ShardWriter(folder, shard_bytes=1)
    for name, tensor in shapes.items():
        writer.add({name: torch.rand(tensor.shape, dtype=torch.bfloat16)})
    writer.finish()


def peak_megabytes(source: Path, target: Path, shard_size: int) -> float:
    command = [sys.executable, "-m", "riffle8", "convert", str(source), str(target), "--overwrite"]
    options = ["--device", "cpu", "--shard-size", str(shard_size)]
    process = subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the conversion failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    for layers, shard_sizes in ((2, [50]), (20, [50, 500])):
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "source"), Path(folder, "target")
            write_model(source, layers)
            size = sum(file.stat().st_size for file in source.iterdir()) / 1e6
            for shard_size in shard_sizes:
                peak = peak_megabytes(source, target, shard_size)
                print(f"| {size:.0f} MB | {shard_size} MB | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
