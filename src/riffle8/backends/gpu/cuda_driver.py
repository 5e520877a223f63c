"""The few calls of NVIDIA's driver that load a kernel, describe a matrix to TMA, and launch."""

import ctypes
import functools
import itertools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from riffle8.compat.torch_internals import raw_cuda_queries

# Values of cuda.h's enums.
_MOST_DYNAMIC_SHARED_BYTES, _OVERLAPS_PREVIOUS_KERNEL = 8, 6
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # by size: TMA only moves the bytes
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_L2_LINES_OF_128_BYTES = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    function = getattr(_driver(), name)
    status = function(*arguments)
    if status and _bind_context():
        status = function(*arguments)
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error in {name}: {(text.value or b'unknown').decode()}")


def _bind_context() -> bool:
    """Whether this thread had none. torch binds one only when it has work for the GPU itself."""
    context = c_void_p()
    _driver().cuCtxGetCurrent(byref(context))
    if context:
        return False
    _driver().cuDevicePrimaryCtxRetain(byref(context), torch.cuda.current_device())
    return not _driver().cuCtxSetCurrent(context)


def load_kernel(image: bytes, name: str, shared_bytes: int, device: torch.device) -> c_void_p:
    """From a cubin, or from PTX. It stays loaded for good."""
    module, kernel = c_void_p(), c_void_p()
    with torch.cuda.device(device):
        _call("cuModuleLoadData", byref(module), image)
        _call("cuModuleGetFunction", byref(kernel), module, name.encode())
        _call("cuFuncSetAttribute", kernel, _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
    return kernel


def kernel_launch(
    kernel: c_void_p,
    formats: Sequence[str | None],
    sizes: Sequence[int],
    device: torch.device,
    *,
    threads: int,
    shared_bytes: int,
    dependent_launch: bool,
) -> Callable[..., None]:
    """`launch(grid, *arguments)` on the device's current stream, for a grid of one dimension.

    formats: how `struct` packs each argument; None for one that the kernel does not take.
    sizes: of the kernel's parameters. They lie side by side, and are zero beyond the arguments.
    """
    attribute = ctypes.create_string_buffer(struct.pack("=QI", _OVERLAPS_PREVIOUS_KERNEL, 1), 72)
    # A CUlaunchConfig is the grid's width, these fields, the stream, and the attributes.
    shape = struct.pack("=6I4x", 1, 1, threads, 1, 1, shared_bytes)
    attributes = struct.pack("=QI4x", ctypes.addressof(attribute), dependent_launch)
    config = "=I28sQ16s"
    start = struct.calcsize(config)
    buffer = ctypes.create_string_buffer(start + sum(sizes))
    places = itertools.accumulate(sizes[:-1], initial=ctypes.addressof(buffer) + start)
    parameters = (c_void_p * len(sizes))(*places)

    pack = struct.Struct(config + "".join(filter(None, formats))).pack_into
    taken = operator.itemgetter(*(place for place, each in enumerate(formats) if each))
    start_kernel, buffer_in_use = _driver().cuLaunchKernelEx, threading.Lock()
    converted = byref(buffer), c_void_p.from_param(kernel.value), byref(parameters), None
    index, (current_device, current_stream) = device.index, raw_cuda_queries()
    has_neighbours = torch.cuda.device_count() > 1

    def launch(grid: int, *arguments: object) -> None:
        if has_neighbours and current_device() != index:
            with torch.cuda.device(index):
                return launch(grid, *arguments)
        with buffer_in_use:
            pack(buffer, 0, grid, shape, current_stream(index), attributes, *taken(arguments))
            if start_kernel(*converted):
                _call("cuLaunchKernelEx", *converted)

    launch.attribute = attribute  # type: ignore[attr-defined]  # only its address is packed
    return launch


def tensor_map_encoder(
    itemsize: int, shape: tuple[int, int], tile: tuple[int, int], swizzle_bytes: int
) -> Callable[[int], bytes]:
    """From the address of a contiguous matrix to its CUtensorMap."""
    sizes, stride = (c_uint64 * 2)(*shape[::-1]), (c_uint64 * 1)(shape[1] * itemsize)
    # A copy is as wide as the swizzle. Triton makes several for a wider tile.
    box, steps = (c_uint32 * 2)(swizzle_bytes // itemsize, tile[0]), (c_uint32 * 2)(1, 1)
    options = 0, _SWIZZLES[swizzle_bytes], _L2_LINES_OF_128_BYTES, 0
    is_small = shape[0] * stride[0] < 128 * 1024

    def encode(address: int) -> bytes:
        room = ctypes.create_string_buffer(256)
        found = (c_uint64 * 16).from_buffer(room, -ctypes.addressof(room) % 128)
        matrix = _UNSIGNED_TYPES[itemsize], 2, c_void_p(address), sizes, stride
        _call("cuTensorMapEncodeTiled", found, *matrix, box, steps, *options)
        if is_small and _version() <= 13010:
            found[1] &= ~(1 << 21)  # these drivers may set it wrongly; CUTLASS clears it too
        return bytes(found)

    return encode


@functools.cache
def _version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value
