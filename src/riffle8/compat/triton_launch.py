"""Compiling and launching a Triton function without Triton's own launcher."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.compiler import ASTSource, CompiledKernel

from riffle8.compat.torch_internals import raw_cuda_queries


def hash_callees_first(function: Any) -> None:
    """Triton's disk cache key otherwise depends on which kernels the process used before."""
    if function.hash is not None:
        return
    for name in function.fn.__code__.co_names:
        callee = function.fn.__globals__.get(name)
        if isinstance(callee, triton.JITFunction):
            hash_callees_first(callee)
    hash(function)


def source_class(function: Any) -> Any:
    if not function.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource  # may be broken; Triton is not

    return GluonASTSource


def direct_launch(binary: CompiledKernel, device: torch.device) -> Callable[..., None]:
    """`launch(grid, *arguments)` on the device's current stream, for a grid of one dimension."""
    index = device.index
    with torch.cuda.device(index):
        run = binary.run  # loads the binary into this device's context
    function, metadata = binary.function, binary.packed_metadata
    current_device, current_stream = raw_cuda_queries()

    def launch(grid: int, *arguments: object) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(grid, *arguments)
        stream = current_stream(index)
        # The Nones stand for Triton's three profiling hooks and, last, for the constants.
        run(grid, 1, 1, stream, function, metadata, None, None, None, *arguments, None)

    launch.binary = binary  # type: ignore[attr-defined]  # it must stay loaded
    return launch
