"""Running a grid of workgroups."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tests.support.amd_emulator.assembly import parse
from tests.support.amd_emulator.errors import EmulatorError, require
from tests.support.amd_emulator.memory import GlobalMemory, LocalMemory
from tests.support.amd_emulator.operands import Register
from tests.support.amd_emulator.waves import LANE, LANES, Waves

_WAVES_AT_ONCE = 256
_MOST_INSTRUCTIONS = 1_000_000  # between two barriers; it turns an endless loop into an error


@dataclass
class Trace:
    """What a launch did."""

    opcodes: Counter = field(default_factory=Counter)
    load_widths: dict = field(default_factory=dict)  # of each tensor argument, in bytes a lane
    # How many loads from memory were in flight, whenever a matrix instruction issued.
    loads_in_flight: set = field(default_factory=set)


@dataclass(frozen=True)
class AddressTable:
    """An argument that holds addresses among its integers. The kernel sees the emulator's."""

    entries: np.ndarray
    targets: dict  # the bytes at each address

    def relocated(self, name, memory):
        entries = self.entries.copy()
        for index, (address, data) in enumerate(self.targets.items()):
            entries[self.entries == address] = memory.map(f"target {index} of {name}", data)
        return entries.view(np.uint8)


@dataclass(frozen=True)
class Launch:
    """To plant a fault, change one with `dataclasses.replace` and run it again."""

    name: str
    assembly: str
    programs: int
    waves: int  # in each program
    lds_bytes: int
    arguments: dict  # by name and in order: a tensor's bytes as an array, or a scalar's as bytes

    def run(self, only=None):
        """Run all programs, or only those in the range `only`."""
        kernel, memory, trace = parse(self.assembly), GlobalMemory(), Trace()
        kernarg = memory.map("the arguments", self._argument_block(kernel, memory))
        programs, step = np.array(only or range(self.programs)), _WAVES_AT_ONCE // self.waves
        for batch in np.split(programs, range(step, len(programs), step)):
            lds = LocalMemory(len(batch), self.waves, self.lds_bytes)
            waves = Waves(kernel, memory, lds, trace, len(batch) * self.waves)
            self._start(waves, kernarg, batch)
            waiting = [waves]
            while waiting:
                with np.errstate(all="ignore"):
                    waiting = _run_to_barriers(waiting)
                lds.synchronize()
                for each in waiting:
                    each.pass_barrier()
        trace.load_widths = {each.name: each.load_widths for each in memory.regions.values()}
        return trace

    def _argument_block(self, kernel, memory):
        block = np.full(kernel.settings["kernarg_size"] + 64, 0xFF, np.uint8)  # s_load reads ahead
        # Triton appends two pointers to scratch memory. They are null, so any use faults.
        given = [*self.arguments.items(), ("scratch", bytes(8)), ("profiling scratch", bytes(8))]
        hidden = {
            "hidden_block_count_x": self.programs,
            "hidden_group_size_x": self.waves * LANES,
            "hidden_remainder_x": 0,
        }
        for kind, offset, size in kernel.arguments:
            if kind in hidden:
                block[offset : offset + size] = list(hidden[kind].to_bytes(size, "little"))
            elif not kind.startswith("hidden_"):
                name, value = given.pop(0)
                if isinstance(value, AddressTable):
                    value = value.relocated(name, memory)
                if isinstance(value, np.ndarray):
                    value = memory.map(name, value).to_bytes(8, "little")
                require(len(value) == size, f"{len(value)} bytes for the {size} of {name}")
                block[offset : offset + size] = list(value)
        require(not given, "a launch with more arguments than its kernel")
        return block

    def _start(self, waves, kernarg, programs):
        # Nothing is preloaded: a kernel begins with a prologue for firmware that does not either.
        settings = waves.kernel.settings
        # Two pointers may come first. They are left poisoned, so any use faults.
        first = 2 * (settings["user_sgpr_dispatch_ptr"] + settings["user_sgpr_queue_ptr"])
        waves.write_scalar(Register("s", first, 2), kernarg)
        axes = [axis for axis in "xyz" if settings[f"system_sgpr_workgroup_id_{axis}"]]
        for index, axis in enumerate(axes, settings["user_sgpr_count"]):
            ids = programs.repeat(self.waves) if axis == "x" else 0
            waves.write_scalar(Register("s", index), ids)
        threads = waves.index[:, None] % self.waves * LANES + LANE
        waves.write(Register("v", 0), threads.astype(np.uint32))


def _run_to_barriers(running):
    """Run every wave to its next barrier or its end, and return those that are at a barrier."""
    waiting = []
    while running:
        waves = running.pop()
        for _ in range(_MOST_INSTRUCTIONS):
            inst = waves.kernel.instructions[waves.pc]
            waves.pc += 1
            waves.trace.opcodes[inst.opcode] += 1
            try:
                diverged = inst.execute(waves, inst, *inst.operands)
            except EmulatorError as error:
                raise type(error)(f"{error}, at `{inst.text}`") from None
            if diverged is not None:
                running.append(diverged)
            if inst.opcode == "s_barrier":
                waiting.append(waves)
            if inst.opcode in ("s_barrier", "s_endpgm"):
                break
        else:
            raise EmulatorError(f"no barrier and no end within {_MOST_INSTRUCTIONS} instructions")
    return waiting
