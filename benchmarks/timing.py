"""What the GPU benchmarks share. They time as `riffle8 profile` does."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from statistics import geometric_mean, median

import torch

from riffle8.tools.timing import copies_to_rotate, graph_microseconds

__all__ = ["LLAMA_3_8B", "copies_to_rotate", "geometric_mean", "graph_microseconds"]

LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # (N, K)


def describe_gpu() -> str:
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def wall_seconds(
    contenders: Mapping[str, Callable[[], object]], calls: int, rounds: int
) -> dict[str, float]:
    """The median time of a call, host included. The contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: median(each) for name, each in times.items()}


def print_kernels(call: Callable[[], object], most: int = 14) -> None:
    """The kernels of one call, by the time that each adds: a kernel may start before its turn."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type.name == "CUDA"]
    times, launches, reached = Counter[str](), Counter[str](), 0.0
    for each in sorted(kernels, key=lambda each: each.time_range.end):
        times[each.name] += each.time_range.end - max(each.time_range.start, reached)
        launches[each.name] += 1
        reached = each.time_range.end
    print(f"{times.total():8.0f} µs in {launches.total()} launches")
    for name, microseconds in times.most_common(most):
        print(f"{microseconds:8.0f} {launches[name]:4} x {name[:90]}")
