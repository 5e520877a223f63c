"""Making riffle8 take the CPU for an AMD GPU.

Only two things are replaced: what architecture the CPU is, and how a compiled program is launched.
Packing, kernel choice, compiling and every argument are the product's own.
"""

import contextlib
import ctypes
import functools
import importlib
import struct
import sys
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import torch

from riffle8 import hardware as hardware_module
from riffle8.ops import safety_net
from tests.support import forgetting_plans
from tests.support.amd_emulator.errors import MemoryFault, require
from tests.support.amd_emulator.launch import AddressTable, Launch

_SCALARS = {"i32": "<i", "i64": "<q", "fp32": "<f"}


@dataclass
class Device:
    hardware: hardware_module.Capabilities
    launches: list = field(default_factory=list)
    traces: list = field(default_factory=list)  # one for each launch
    # Decides how a launch runs. A test may replace it, to plant a fault or to skip programs.
    run: object = Launch.run
    _extents: dict = field(default_factory=dict)

    def note_address(self, tensor):
        """Launchers pass bare addresses. A kernel may touch the tensor that each was taken from."""
        address = torch._C.TensorBase.data_ptr(tensor)
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        elements = tensor.numel() and sum((size - 1) * stride for size, stride in steps) + 1
        # The storage is kept, so that a launch can be run again.
        self._extents[address] = elements * tensor.itemsize, tensor.untyped_storage()
        return address

    def launcher(self, program, hardware, device):
        binary = _compile(program, hardware)
        names = program.function.arg_names[:-1]
        if binary.metadata.shared > hardware.shared_memory:
            raise MemoryFault(f"{binary.name} asks for {binary.metadata.shared} bytes of LDS")

        def launch(programs, *values):
            arguments = {
                name: self._argument(name, kind, value)
                for name, kind, value in zip(names, program.arguments, values, strict=True)
                if kind is not None
            }
            waves, lds_bytes = binary.metadata.num_warps, binary.metadata.shared
            self.launches.append(
                Launch(binary.name, binary.asm["amdgcn"], programs, waves, lds_bytes, arguments)
            )
            self.traces.append(self.run(self.launches[-1]))

        return launch

    def _argument(self, name, kind, value):
        if value is None and kind.type[0] == "*":
            return bytes(8)  # a null pointer, so any use faults
        if kind.divisor > 1 and value % kind.divisor:
            raise MemoryFault(f"{name} was compiled as a multiple of {kind.divisor}, and is not")
        if kind.type in _SCALARS:
            return struct.pack(_SCALARS[kind.type], value)
        require(kind.type[0] == "*" and value in self._extents, f"{value!r} as {name}")
        if name != "table_ptr":
            return self._bytes_at(value)
        entries = self._bytes_at(value).view(np.int64)
        addresses = self._extents.keys() & set(entries.tolist())
        return AddressTable(entries, {each: self._bytes_at(each) for each in sorted(addresses)})

    def _bytes_at(self, address):
        size = self._extents[address][0]
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


@functools.cache
def _compile(program, hardware):
    return program.compile(hardware)


@contextlib.contextmanager
def emulate(arch, *, processors=None, trials=False):
    """CPU tensors behave as if they were on `arch`. Yields the `Device`.

    With few `processors`, a small problem gets the tiles that a large one would. The safety net
    is off unless `trials` is set, since its launches would mingle with a test's own.
    """
    hardware = hardware_module.capabilities(arch)
    device = Device(replace(hardware, processors=processors or hardware.processors))
    with contextlib.ExitStack() as stack:
        for patch in (
            forgetting_plans(),
            mock.patch.dict(hardware_module.ARCHITECTURES, cpu=device.hardware),
            mock.patch.object(safety_net, "needs_trial", safety_net.needs_trial if trials else _no),
            mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: device.note_address(tensor)),
            *(
                mock.patch.object(each, "launcher", device.launcher)
                for each in _launching_modules()
            ),
        ):
            stack.enter_context(patch)
        yield device


def _no(hardware):
    return False


@functools.cache
def _launching_modules():
    importlib.import_module("riffle8.backends.cdna")  # and with it the plain Triton backend
    launcher = sys.modules["riffle8.backends.gpu.program"].launcher
    ours = (module for name, module in sys.modules.items() if name.startswith("riffle8."))
    return [module for module in ours if vars(module).get("launcher") is launcher]
