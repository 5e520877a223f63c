"""Compiling and launching a Triton function without Triton's own launcher."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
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


@tl.core.builtin
def target_arch(_semantic: Any = None) -> Any:
    """In a kernel, what it is being compiled for. `tl.target_info` asks the GPU that is present."""
    return tl.constexpr(_semantic.builder.options.arch)


def direct_launch(binary: CompiledKernel, device: torch.device) -> Callable[..., None]:
    """`launch(grid, *arguments)` on the device's current stream, for a grid of one dimension."""
    index = device.index
    with torch.cuda.device(index):
        run = binary.run  # loads the binary into this device's context
    if not _is_called_as_expected(binary):
        warnings.warn(
            f"riffle8's direct launch does not fit Triton {triton.__version__}, so kernels go "
            "through Triton's own launcher, which takes longer on the host",
            stacklevel=1,  # so that it is shown once
        )
        return _own_launch(binary, index)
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


def _own_launch(binary: CompiledKernel, index: int) -> Callable[..., None]:
    def launch(grid: int, *arguments: object) -> None:
        with torch.cuda.device(index):
            binary[grid, 1, 1](*arguments, None)

    launch.binary = binary  # type: ignore[attr-defined]
    return launch


class _Listener:
    """Stands in for a binary, and notes what Triton's own launcher passes to its `run`."""

    def __init__(self, binary: CompiledKernel) -> None:
        self._binary = binary
        self.heard: tuple[object, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._binary, name)

    def launch_metadata(self, *arguments: object) -> None:
        return None

    def run(self, *arguments: object) -> None:
        self.heard = arguments


def _is_called_as_expected(binary: CompiledKernel) -> bool:
    """A misplaced argument would be taken for an address, so this is not left to an exception."""
    listener, grid, stream, argument = _Listener(binary), (2, 3, 5), object(), object()
    try:
        hooks = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
        expected = (*grid, stream, binary.function, binary.packed_metadata, None, *hooks, argument)
        type(binary).__getitem__(listener, grid)(argument, stream=stream)
    except (AttributeError, TypeError):
        return False
    return listener.heard == expected
