"""Timing the steps of `model.generate`, and seeing where their time goes."""

import collections
import itertools
import logging
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria


class _Clock(StoppingCriteria):
    """transformers waits for the device once between any two calls of this."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self.times.append(time.perf_counter())
        return False


class _RefuseUncaptured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "uncaptured" in record.getMessage():
            raise RuntimeError(f"such a step is not timed: {record.getMessage()}")


def refuse_uncaptured_steps() -> None:
    logging.getLogger("riffle8").addHandler(_RefuseUncaptured())
    logging.getLogger("riffle8").setLevel(logging.INFO)


def prompt(model: Any, batch: int, length: int, padding: int = 0) -> dict[str, Tensor]:
    """All sequences but the last are padded."""
    tokens = torch.randint(1, model.config.vocab_size, (batch, length), device=model.device)
    tokens[:-1, :padding] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def step_seconds(model: Any, inputs: dict[str, Any], steps: int) -> list[float]:
    clock, lengths = _Clock(), {"max_new_tokens": steps + 1, "eos_token_id": None}
    model.generate(**inputs, **lengths, do_sample=False, stopping_criteria=[clock])
    return [after - before for before, after in itertools.pairwise(clock.times)]


def decoding_speed(model: Any, inputs: dict[str, Any], steps: int) -> float:
    """Tokens a second, by the median step."""
    return len(inputs["input_ids"]) / statistics.median(step_seconds(model, inputs, steps))


@torch.no_grad()
def prefill_speed(model: Any, length: int, rounds: int) -> float:
    """Tokens a second, by the median round."""
    tokens, seconds = prompt(model, 1, length)["input_ids"], []
    for _ in range(rounds):
        start = time.perf_counter()
        model(tokens, logits_to_keep=1).logits.cpu()
        seconds.append(time.perf_counter() - start)
    return length / statistics.median(seconds)


def print_step_profile(model: Any, inputs: dict[str, Any]) -> None:
    """On a GPU. Kernels overlap, so each is charged up to the moment it ends."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step_seconds(model, inputs, 12)
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    events.sort(key=lambda each: each.time_range.end)
    picks = [index for index, each in enumerate(events) if "ArgMaxOps<float" in each.name][-9:]
    steps, times, counts = len(picks) - 1, collections.Counter(), collections.Counter()
    for before, event in itertools.pairwise(events[picks[0] : picks[-1] + 1]):
        idle = max(event.time_range.start - before.time_range.end, 0)
        idle = idle if idle > 5 else 0  # shorter gaps are part of a launch
        name = "torch's small kernels" if "at::native" in event.name else event.name[:60]
        times["waiting for the host"] += idle
        times[name] += event.time_range.end - before.time_range.end - idle
        counts[name] += 1
    print(f"  a step under the profiler: {times.total() / steps:.0f} µs")
    for name, total in times.most_common(10):
        print(f"{total / steps:9.0f} µs {counts[name] / steps:5.0f} launches  {name}")
