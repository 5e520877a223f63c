"""GPU timing that the benchmarks share."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key")

LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # (N, K)
_ROTATED_BYTES = 200e6  # four times an H100's L2 cache


def copies_to_rotate(size: int) -> int:
    """How many operands of `size` bytes to cycle through, so that none is still in a cache."""
    return max(2, math.ceil(_ROTATED_BYTES / size))


def graph_microseconds(
    contenders: Mapping[Key, Callable[[int], object]], calls: int, rounds: int = 7
) -> dict[Key, float]:
    """The median time of `contender(i)`, from one CUDA graph of `calls` calls for each.

    The contenders take turns, as clocks drift with temperature by more than they differ.
    """
    graphs, stream = {}, torch.cuda.Stream()
    for name, contender in contenders.items():
        graphs[name] = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            contender(0)
            graphs[name].capture_begin()
            for index in range(calls):
                contender(index)
            graphs[name].capture_end()
    torch.cuda.synchronize()

    times: dict[Key, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3 / calls)
            time.sleep(start.elapsed_time(end) * 2e-3)  # so one's heat does not slow the next
    return {name: statistics.median(each) for name, each in times.items()}


def geometric_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


def describe_gpu() -> str:
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
