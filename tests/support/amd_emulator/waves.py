"""The state of waves that are at the same instruction, and so can execute it as one array."""

import copy
from collections import deque
from typing import NamedTuple

import numpy as np

from tests.support.amd_emulator.errors import MissingWait, require
from tests.support.amd_emulator.memory import POISON
from tests.support.amd_emulator.operands import EXEC, Register

LANES = 64
LANE = np.arange(LANES)


class _InFlight(NamedTuple):
    registers: list  # that it fills
    local: tuple  # its LocalAccesses


class Waves:
    """A scalar register is `[waves]`, and a vector register `[waves, 64]`."""

    def __init__(self, kernel, memory, lds, trace, count):
        self.kernel, self.memory, self.lds, self.trace = kernel, memory, lds, trace
        self.index, self.pc = np.arange(count), 0
        self.files = {
            file: np.full((size, count) if file == "s" else (size, count, LANES), POISON)
            for file, size in kernel.registers.items()
        }
        self.scc = np.zeros(count, bool)
        # The accesses that no s_waitcnt has covered yet.
        self.queues = {"vmem": deque(), "lds": deque(), "smem": deque()}
        self._awaited = {}  # (file, index) to the queue and the newest access that fills it
        self.write_scalar(EXEC, -1)

    def __len__(self):
        return len(self.index)

    def split_off(self, leaving):
        """Remove the waves that a branch sends elsewhere, and return them."""
        other = copy.copy(self)
        other.queues = {name: queue.copy() for name, queue in self.queues.items()}
        other._awaited = self._awaited.copy()
        for waves, kept in ((other, leaving), (self, ~leaving)):
            waves.index, waves.scc = waves.index[kept], waves.scc[kept]
            waves.files = {file: each.compress(kept, 1) for file, each in waves.files.items()}
            waves._note_exec()
        return other

    # Scalar registers. Values are int64, which holds either signedness of a dword.

    def read_scalar(self, operand, dwords=1, signed=False):
        if isinstance(operand, Register):
            require(operand == Register("s", operand.first, dwords), f"{operand} as this operand")
            self._check_arrived(operand)
            words = self.files["s"][operand.span]
        else:
            words = np.repeat(_constant(operand, dwords)[:, None], len(self), 1)
        if dwords == 2:
            return words[0] | words[1].astype(np.int64) << 32
        return words[0].view(np.int32 if signed else np.uint32).astype(np.int64)

    def write_scalar(self, register, value):
        require(register.file == "s" and register.count <= 2, f"{register} as a scalar result")
        self._check_arrived(register)
        for index in range(register.count):
            self.files["s"][register.first + index] = value >> 32 * index & 0xFFFFFFFF
        if register.first >= EXEC.first:
            self._note_exec()

    def read_mask(self, operand):
        packed = self.read_scalar(operand, 2).view(np.uint8).reshape(-1, 8)
        return np.unpackbits(packed, axis=1, bitorder="little").view(bool)

    def write_mask(self, register, lanes):
        packed = np.packbits(lanes & self.active, axis=1, bitorder="little")
        self.write_scalar(register, packed.view(np.int64)[:, 0])

    def _note_exec(self):
        self.active = self.read_mask(EXEC)
        self._where = True if self.active.all() else self.active

    # Vector registers

    def read(self, operand, dwords=1):
        """`[dwords, waves, 64]` bits, not to be written. Sign modifiers are the caller's job."""
        if not isinstance(operand, Register):
            words = _constant(operand, dwords)[:, None, None]
        else:
            require(operand.count == dwords, f"{operand} as {dwords} dwords")
            self._check_arrived(operand)
            words = self.files[operand.file][operand.span]
            if operand.file != "s":
                return words
            words = words[:, :, None]
        return np.broadcast_to(words, (dwords, len(self), LANES))

    def write(self, register, words, lanes=None, queue=None, local=()):
        """To the active lanes, or to `lanes`. With `queue`, the value has yet to arrive."""
        require(register.file != "s", f"{register} as a vector result")
        self._check_arrived(register, but_from=queue)  # one queue's loads arrive in order
        target = self.files[register.file][register.span]
        np.copyto(target, words, where=self._where if lanes is None else lanes)
        if queue:
            self.issue(queue, register, local)

    # Accesses in flight

    def issue(self, queue, register=None, local=()):
        filled = [] if register is None else _keys(register)
        self.queues[queue].append(_InFlight(filled, local))
        self._awaited.update(dict.fromkeys(filled, (queue, filled)))

    def wait(self, queue, outstanding):
        while len(self.queues[queue]) > outstanding:
            filled, local = self.queues[queue].popleft()
            for key in filled:
                if self._awaited[key][1] is filled:
                    del self._awaited[key]
            for access in local:
                if access.kind == "fill":
                    self.lds.end_fill(access.of(self.index))

    def pass_barrier(self):
        """A barrier waits for no access, so those in flight may yet happen after it."""
        for _, local in (*self.queues["vmem"], *self.queues["lds"]):
            for access in local:
                self.lds.record(access.of(self.index))

    def _check_arrived(self, register, but_from=None):
        if self._awaited:
            for key in _keys(register):
                if key in self._awaited and self._awaited[key][0] != but_from:
                    raise MissingWait("{}{} is used before its load is waited for".format(*key))


def _keys(register):
    return [(register.file, register.first + index) for index in range(register.count)]


def _constant(value, dwords):
    if isinstance(value, float):
        require(dwords == 1, "a float constant as a wide operand")
        return np.array([value], np.float32).view(np.uint32)
    return np.array([value >> 32 * index & 0xFFFFFFFF for index in range(dwords)], np.uint32)
