"""Capturing a function as a CUDA graph."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from riffle8.compat.torch_internals import TorchDispatchMode, tree_leaves
from riffle8.tracing import NotCapturableError, rehearsal

aten = torch.ops.aten

ResultT = TypeVar("ResultT")


class HostReadGuard(TorchDispatchMode):
    """Raises before an operator makes the host wait for the device.

    CUDA would refuse too, but only by breaking off the capture, which leaves torch's allocator
    and random generator unusable.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if _waits_for_device(func, args, kwargs or {}, self.is_captured):
            raise NotCapturableError(f"its step calls {func}, which waits for the device")
        return func(*args, **(kwargs or {}))

    def is_captured(self, tensor: Tensor) -> bool:
        return is_captured(tensor)


class KeptUploads(TorchDispatchMode):
    """Around each run of a step: what the first run copies to the GPU, the later ones reuse.

    A capture cannot copy from the host. But where all of a step's inputs and weights are on the
    GPU, whatever it computes on the host follows from their shapes, as MPNet's positions do.
    """

    def __init__(self) -> None:
        super().__init__()
        self._uploaded: list[Tensor] = []

    def __enter__(self) -> "KeptUploads":
        self._earlier = iter(list(self._uploaded))
        return super().__enter__()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_copy = func is aten._to_copy.default and args[0].is_cpu
        if not is_copy or kwargs.get("device", args[0].device).type == "cpu":
            return func(*args, **kwargs)
        if (kept := next(self._earlier, None)) is None:
            self._uploaded.append(kept := func(*args, **kwargs))
        return kept.clone()


def _waits_for_device(
    operator: Any, args: tuple, kwargs: dict, is_captured: Callable[[Tensor], bool]
) -> bool:
    is_put = operator is aten.index_put_.default and len(args) == 3 and len(args[1]) == 1
    if is_put and args[2].is_cpu and args[2].numel() == 1:
        return False  # `x[mask] = number`, which torch turns into a masked fill
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten._to_copy.default:
        return kwargs.get("device", args[0].device).type != args[0].device.type
    if operator is aten.copy_.default:
        return args[0].device != args[1].device
    if operator.overloadpacket is aten.repeat_interleave and kwargs.get("output_size"):
        return False
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
        return any(isinstance(each, Tensor) and is_captured(each) for each in tree_leaves(args))
    return False


def is_captured(tensor: Tensor) -> bool:
    """Whether work on `tensor` goes into a graph, and does not happen at once."""
    return tensor.is_cuda


@functools.cache
def _graph_stream(device: torch.device) -> tuple[torch.cuda.Stream, threading.RLock]:
    """All graphs are captured and replayed on one stream, as they share its cuBLAS workspace."""
    # torch hands out a few streams in rotation. Of those with this priority, users seldom ask any.
    return torch.cuda.Stream(device, priority=-1), threading.RLock()


@contextlib.contextmanager
def _on_graph_stream(device: torch.device) -> Iterator[None]:
    stream, lock = _graph_stream(device)
    with lock:
        stream.wait_stream(torch.cuda.current_stream(device.index))
        with torch.cuda.stream(stream):
            yield


def await_replays(device: torch.device) -> None:
    """Hold the current stream until the replays so far are done. The host does not wait."""
    if device.type == "cuda":
        stream, lock = _graph_stream(device)
        with lock:
            torch.cuda.current_stream(device.index).wait_stream(stream)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()  # collecting an old graph now would break off this one's capture
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        if collects:
            gc.enable()


def capture(
    step: Callable[[], ResultT], device: torch.device, pool: Any = None
) -> Callable[[], ResultT]:
    """A function that starts on the device what `step` does, and returns the same tensor each time.

    That tensor may be read after `await_replays`. `step` runs once beforehand, and is not kept.
    Graphs that share a `pool` of memory overwrite each other's results.
    """
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.device(device), _on_graph_stream(device):
            with rehearsal():
                step()  # kernels are compiled, and libraries set up, outside the capture
            with _capturing(graph, pool), HostReadGuard():
                result = step()
    finally:
        await_replays(device)

    def replay() -> ResultT:
        with _on_graph_stream(device):
            graph.replay()
        return result

    return replay
