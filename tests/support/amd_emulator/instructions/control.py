"""Branches and waits."""

import numpy as np

from tests.support.amd_emulator.instructions.registry import models
from tests.support.amd_emulator.operands import EXEC, VCC

_TAKEN = {
    "s_branch": lambda waves: np.True_,
    "s_cbranch_scc0": lambda waves: ~waves.scc,
    "s_cbranch_scc1": lambda waves: waves.scc,
    "s_cbranch_vccz": lambda waves: waves.read_scalar(VCC, 2) == 0,
    "s_cbranch_vccnz": lambda waves: waves.read_scalar(VCC, 2) != 0,
    "s_cbranch_execz": lambda waves: waves.read_scalar(EXEC, 2) == 0,
    "s_cbranch_execnz": lambda waves: waves.read_scalar(EXEC, 2) != 0,
}


@models(*_TAKEN)
def _branch(waves, inst, label):
    taken, diverged = _TAKEN[inst.opcode](waves), None
    if taken.any():
        if not taken.all():
            diverged = waves.split_off(~taken)
        waves.pc = waves.kernel.labels[label]
    return diverged


@models("s_nop", "s_setprio", "s_barrier", "s_endpgm")
def _nothing(waves, inst, *operands):
    """The first two only shift time, and the launch acts on the others."""


@models("s_waitcnt", modifiers=("vmcnt", "lgkmcnt", "expcnt"))
def _wait(waves, inst):
    """Memory and LDS answer in order. Scalar loads do not, so only a count of 0 covers one.

    A count that is not written is encoded as the largest that its field holds. `expcnt` counts
    exports, which no modelled instruction makes.
    """
    counts = {"vmcnt": 63, "lgkmcnt": 15} | inst.modifiers
    waves.wait("vmem", counts["vmcnt"])
    waves.wait("lds", counts["lgkmcnt"])
    if counts["lgkmcnt"] == 0:
        waves.wait("smem", 0)
