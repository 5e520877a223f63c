"""The native core's Arm builds, cross-compiled and run under qemu while Python and torch stay here.

Each call sends the memory that it points to, with a list of where the pointers lie. The server
gives every region an allocation of its own, so AddressSanitizer sees a step outside any of them.
"""

import contextlib
import ctypes
import os
import shutil
import struct
import subprocess
import weakref
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from riffle8.backends.cpu.build import INSTRUCTION_SETS, LIBRARY, compile_library
from riffle8.backends.cpu.core import Core

# Each set runs on a processor that has nothing more than it needs.
PROCESSORS = {"portable": "cortex-a72", "neon_dot": "neoverse-n1", "neon_i8mm": "max,pauth=off"}
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SANITIZERS = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DUNROLL="]
_PAGE_TABLE = "attend", 8  # the one tensor that holds addresses
_storages = weakref.WeakValueDictionary()  # by their first address


@contextlib.contextmanager
def emulated_cores(folder, flags=()):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        raise RuntimeError("testing Arm needs: apt-get install g++-aarch64-linux-gnu qemu-user")
    sets = [each for each in INSTRUCTION_SETS if each.name in PROCESSORS]
    with mock.patch.dict(os.environ, CXX=COMPILER):
        compile_library(folder / LIBRARY, flags, sets)
    source = Path(__file__).with_name("arm_server.cpp")
    subprocess.run([COMPILER, *flags, "-fopenmp", source, "-o", folder / "server"], check=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", _noting_data_ptr))
        servers = {
            isa: stack.enter_context(contextlib.closing(Server(folder, isa))) for isa in PROCESSORS
        }
        yield {isa: EmulatedCore(None, isa, server) for isa, server in servers.items()}


def _noting_data_ptr(tensor, real=torch.Tensor.data_ptr):
    if start := real(tensor):
        _storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return start


class Server:
    def __init__(self, folder, isa):
        command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[isa]]
        command += [folder / "server", folder / LIBRARY, f"riffle8_replay_{isa}", "dotprod", "i8mm"]
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=environment, **pipes)
        self.features = set(self._process.stdout.readline().decode().split())

    def run(self, kernel, threads, message):
        request = [struct.pack("64sqq", kernel.encode(), threads, len(message.regions))]
        for start, size in message.regions:
            request += [struct.pack("q", size), ctypes.string_at(start, size)]
        request += [struct.pack("q", len(message.links))]
        request += [struct.pack("4q", *link) for link in message.links]
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()

        status = self._process.stdout.read(8)
        assert status, f"{kernel} ended its process"
        hold_pointers = {link[0] for link in message.links}
        for number, (start, size) in enumerate(message.regions):
            result = self._process.stdout.read(size)
            if number not in hold_pointers:
                ctypes.memmove(start, result, size)
        return int.from_bytes(status, "little")

    def close(self):
        self._process.communicate()


class Message:
    """Regions of this process's memory. The first is a Call of csrc/recording.h."""

    def __init__(self):
        self.words = (ctypes.c_uint64 * 16)()
        self.regions = [(ctypes.addressof(self.words), ctypes.sizeof(self.words))]
        self.links = []  # a pointer's region and offset, then those of what it points to

    def link(self, source, start, size, offset=0):
        if (start, size) not in self.regions:
            self.regions.append((start, size))
        self.links.append((*source, self.regions.index((start, size)), offset))
        return self.links[-1][2]

    def link_tensor(self, source, address):
        for start, storage in list(_storages.items()):
            if start == storage.data_ptr() and 0 <= address - start < storage.nbytes():
                return self.link(source, start, storage.nbytes(), address - start)
        return None

    def link_page_table(self, number):
        start, size = self.regions[number]
        for place, word in enumerate((ctypes.c_int64 * (size // 8)).from_address(start)):
            self.link_tensor((number, 8 * place), word)

    def link_plan(self, source, plan):
        number = self.link(source, ctypes.addressof(plan), ctypes.sizeof(plan))
        for name, kind in plan._fields_:
            if hasattr(kind, "contents") and (pointer := getattr(plan, name)):
                count = 1 if name == "quantizer" else 256
                field, size = getattr(type(plan), name), count * ctypes.sizeof(pointer.contents)
                self.link((number, field.offset), ctypes.addressof(pointer.contents), size)


@dataclass(frozen=True)
class EmulatedCore(Core):
    server: Server

    def function(self, name, *types):
        def call(*arguments):
            message = Message()
            for place, (kind, value) in enumerate(zip(types[:-1], arguments, strict=False)):
                source = 0, 8 * (place + 1)
                if isinstance(value, ctypes.Structure):
                    message.link_plan(source, value)
                elif kind is not ctypes.c_void_p:
                    message.words[place + 1] = int.from_bytes(kind(value), "little")
                elif value:
                    number = message.link_tensor(source, value)
                    assert number is not None, f"argument {place} of {name} is in no known tensor"
                    if (name, place) == _PAGE_TABLE:
                        message.link_page_table(number)
            return self.server.run(f"riffle8_recorded_{name}_{self.isa}", arguments[-1], message)

        return call
