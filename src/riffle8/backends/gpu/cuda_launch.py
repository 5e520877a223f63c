"""Launching a compiled Triton kernel through NVIDIA's driver.

Triton's launcher encodes every TMA descriptor anew, and in 3.6 builds C code for each signature.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
import triton
from triton.compiler import CompiledKernel

from riffle8.backends.gpu.cuda_driver import kernel_launch, load_kernel
from riffle8.compat.triton_launch import direct_launch
from riffle8.compat.triton_parameters import MappedMatrix, packed_format, parameter_sizes


def cuda_launch(
    binary: CompiledKernel, kinds: Sequence[str | None], device: torch.device
) -> Callable[..., None]:
    """`launch(grid, *arguments)`, for arguments of these Triton types. None is a constant."""
    sizes, metadata = parameter_sizes(binary, list(filter(None, kinds))), binary.metadata
    if sizes is None:
        warnings.warn(
            f"Triton {triton.__version__} passes a kernel's arguments in a way that riffle8 does "
            "not know, so its own launcher is used, which is slower",
            stacklevel=1,
        )
        return _through_triton(binary, device)
    return kernel_launch(
        load_kernel(binary.kernel, binary.name, metadata.shared, device),
        [kind and packed_format(kind) for kind in kinds],
        sizes,
        device,
        threads=32 * metadata.num_warps,
        shared_bytes=metadata.shared,
        dependent_launch=metadata.launch_pdl,
    )


def _through_triton(binary: CompiledKernel, device: torch.device) -> Callable[..., None]:
    run = direct_launch(binary, device)

    def launch(grid: int, *arguments: object) -> None:
        run(grid, *[a.for_triton() if isinstance(a, MappedMatrix) else a for a in arguments])

    return launch
