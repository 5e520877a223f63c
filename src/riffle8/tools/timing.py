"""Timing calls that take microseconds, fairly among several contenders.

A contender is a function of a call's number, by which it picks one of several copies of its
weights: in a model, no weight is still in a cache when its turn comes again.
"""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Protocol, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Contender = Callable[[int], object]

_ROTATED_BYTES = 200e6  # four times an H100's L2 cache
_CPU_BATCH_SECONDS = 0.003  # short, so that some rounds escape whatever else the machine is doing
# A contender that is this far behind, and takes this long for a round, is timed only once.
_HOPELESS_RATIO, _LONG_ROUND_SECONDS = 4.0, 0.02


class Batch(Protocol):
    """Several calls of one contender."""

    calls: int

    def seconds(self) -> float:
        """Run them all, and wait for them."""


class GraphBatch:
    """Calls captured in one graph on the current GPU, so that the host's time does not count."""

    def __init__(self, contender: Contender, calls: int) -> None:
        self.calls, self._graph = calls, torch.cuda.CUDAGraph()
        self._contender = contender  # the graph has only the addresses of the tensors that it holds
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            contender(0)  # libraries set themselves up for a stream in their first call
            self._graph.capture_begin()
            try:
                for index in range(calls):
                    contender(index)
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def seconds(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # keeps the GPU busy while the host queues the replay that counts
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        seconds = start.elapsed_time(end) / 1e3
        time.sleep(min(2 * seconds, 0.02))  # so that one's heat does not slow the next
        return seconds


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class HostBatch:
    """As many calls on the CPU as take a few milliseconds."""

    _numbers = itertools.count()  # shared, so that none reads the weights that another just did

    def __init__(self, contender: Contender) -> None:
        self.calls, self._contender = 1, contender
        self.calls = max(int(_CPU_BATCH_SECONDS / self.seconds()), 1)

    def seconds(self) -> float:
        start = time.perf_counter()
        for index in itertools.islice(self._numbers, self.calls):
            self._contender(index)
        return time.perf_counter() - start


def copies_to_rotate(size: int) -> int:
    """How many operands of `size` bytes to cycle through, so that none is still in a cache."""
    return max(2, math.ceil(_ROTATED_BYTES / size))


def time_in_turns(batches: Mapping[Key, Batch], rounds: int) -> dict[Key, list[float]]:
    """The microseconds of one call, for each round.

    The contenders take turns, as clocks drift with temperature by more than they differ.
    """
    times: dict[Key, list[float]] = {name: [] for name in batches}
    running = dict(batches)
    for _ in range(rounds):
        for name, batch in running.items():
            times[name].append(batch.seconds() * 1e6 / batch.calls)
        best = {name: min(times[name]) for name in running}
        running = {
            name: batch
            for name, batch in running.items()
            if best[name] < _HOPELESS_RATIO * min(best.values())
            or best[name] * batch.calls < _LONG_ROUND_SECONDS * 1e6
        }
    return times


def graph_microseconds(
    contenders: Mapping[Key, Contender], calls: int, rounds: int = 7
) -> dict[Key, float]:
    """The median time of `contender(i)`, from one CUDA graph of `calls` calls for each."""
    batches = {name: GraphBatch(contender, calls) for name, contender in contenders.items()}
    return {name: statistics.median(each) for name, each in time_in_turns(batches, rounds).items()}
