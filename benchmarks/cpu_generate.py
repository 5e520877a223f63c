"""SmolLM2-135M-Instruct on a CPU: decoding and a 512-token prefill, beside transformers in bf16."""

import argparse
import dataclasses
import itertools
import os
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.nn.scheme import resolve_scheme

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 32, 24, 512


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt's


def step_seconds(model: Any, generate: Any, prompt: Tensor) -> list[float]:
    clock = Clock()
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    mask = torch.ones_like(prompt)
    generate(model, prompt, attention_mask=mask, do_sample=False, streamer=clock, **lengths)
    return [after - before for before, after in itertools.pairwise(clock.times)]


@torch.no_grad()
def prefill_seconds(model: Any, tokens: Tensor) -> float:
    start = time.perf_counter()
    model(tokens, logits_to_keep=1)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    baseline = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with_head = dataclasses.replace(resolve_scheme("auto", baseline.device), head=True)
    contenders = {
        "transformers, bf16": (baseline, type(baseline).generate),
        "riffle8": (r8.load(MODEL, device="cpu"), r8.generate),
        "riffle8, 8-bit head": (r8.load(MODEL, with_head, device="cpu"), r8.generate),
    }
    tokens = torch.randint(100, baseline.config.vocab_size, (1, PREFILL_TOKENS))
    steps: dict[str, list[float]] = {name: [] for name in contenders}
    prefills: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, (model, generate) in contenders.items():
            steps[name] += step_seconds(model, generate, tokens[:, :PROMPT_TOKENS])
            prefills[name].append(prefill_seconds(model, tokens))

    print(f"torch {torch.__version__}, core {core.active()}, {options.threads} threads")
    decode = {name: 1 / statistics.median(each) for name, each in steps.items()}
    prefill = {name: PREFILL_TOKENS / min(each) for name, each in prefills.items()}
    for title, rates in (("decode, median step", decode), ("prefill, best round", prefill)):
        print(title)
        for name, rate in rates.items():
            print(f"  {name:<22}{rate:7.1f} tokens/s {rate / rates['transformers, bf16']:6.2f}x")
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
