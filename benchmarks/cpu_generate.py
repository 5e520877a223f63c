"""SmolLM2-135M-Instruct on a CPU: decoding and a 512-token prefill, beside transformers in bf16."""

import argparse
import copy
import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.convert.scheme import resolve_scheme

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
BASELINE = "transformers, bf16"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 32, 64, 512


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


def report(
    title: str, seconds: dict[str, list[float]], summary: Callable[[list[float]], float]
) -> None:
    if not seconds[BASELINE]:
        return
    print(title)
    for name, each in seconds.items():
        ratio = summary(seconds[BASELINE]) / summary(each)
        print(f"  {name:<26}{1 / summary(each):7.1f} tokens/s {ratio:6.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["decode", "prefill"])
    parser.add_argument("--random", action="store_true", help="random weights: no download")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    if options.random:
        baseline = AutoModelForCausalLM.from_config(SHAPE, dtype=torch.bfloat16).eval()
    else:
        baseline = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with_head = dataclasses.replace(resolve_scheme("auto", baseline.device), head=True)
    contenders = {
        BASELINE: (baseline, type(baseline).generate),
        "riffle8": (r8.quantize_model(copy.deepcopy(baseline)), r8.generate),
        "riffle8, 8-bit head": (r8.quantize_model(copy.deepcopy(baseline), with_head), r8.generate),
    }
    tokens = torch.randint(100, baseline.config.vocab_size, (1, PREFILL_TOKENS))
    steps: dict[str, list[float]] = {name: [] for name in contenders}
    answers: dict[str, list[float]] = {name: [] for name in contenders}
    prefills: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, (model, generate) in contenders.items():
            if options.only != "prefill":
                seconds = step_seconds(model, generate, tokens[:, :PROMPT_TOKENS])
                steps[name] += seconds
                answers[name].append(sum(seconds) / len(seconds))
            if options.only != "decode":
                prefills[name].append(prefill_seconds(model, tokens) / PREFILL_TOKENS)

    print(f"torch {torch.__version__}, core {core.active()}, {options.threads} threads")
    report("decode, median step", steps, statistics.median)
    report(f"decode of {NEW_TOKENS} tokens with the capture, best round", answers, min)
    report("prefill, best round", prefills, min)
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
