"""Instructions that move values between lanes, or between a lane and a scalar register."""

import re

import numpy as np

from tests.support.amd_emulator.errors import require
from tests.support.amd_emulator.instructions.registry import models
from tests.support.amd_emulator.instructions.sources import TYPES, source
from tests.support.amd_emulator.waves import LANE, LANES


def _dword(waves, operand):
    return source(waves, operand, TYPES["u32"])


@models("v_readlane_b32", "v_readfirstlane_b32")
def _read_lane(waves, inst, result, value, lane=None):
    lane = waves.active.argmax(1) if lane is None else waves.read_scalar(lane) % LANES
    waves.write_scalar(result, _dword(waves, value)[np.arange(len(waves)), lane])


@models("v_writelane_b32")
def _write_lane(waves, inst, result, value, lane):
    waves.write(result, _dword(waves, value), waves.read_scalar(lane)[:, None] % LANES == LANE)


@models("v_mbcnt_lo_u32_b32", "v_mbcnt_hi_u32_b32")
def _count_lower_lanes(waves, inst, result, mask, addend):
    lower = (1 << np.clip(LANE - 32 * ("_hi_" in inst.opcode), 0, 32)) - 1
    waves.write(result, np.bitwise_count(_dword(waves, mask) & lower) + _dword(waves, addend))


@models("v_permlane16_swap_b32", "v_permlane32_swap_b32")
def _swap_rows(waves, inst, first, second):
    """The odd runs of 16 or 32 lanes in the first register trade with the second's even ones."""
    require(waves.active.all(), "a swap among inactive lanes")
    run, a, b = int(inst.opcode[10:12]), _dword(waves, first), _dword(waves, second)
    is_odd = LANE & run != 0
    a, b = np.where(is_odd, b[:, LANE ^ run], a), np.where(is_odd, b, a[:, LANE ^ run])
    waves.write(first, a)
    waves.write(second, b)


# These three pass through the LDS unit without touching its memory. An inactive lane gives zero.


def _addressed_lane(waves, inst, address):
    return (_dword(waves, address) + inst.modifiers.get("offset", 0)) // 4 % LANES


@models("ds_bpermute_b32", modifiers=("offset",))
def _pull(waves, inst, result, address, value):
    offered = np.where(waves.active, _dword(waves, value), 0)
    pulled = np.take_along_axis(offered, _addressed_lane(waves, inst, address), 1)
    waves.write(result, pulled, queue="lds")


@models("ds_permute_b32", modifiers=("offset",))
def _push(waves, inst, result, address, value):
    received, lane = np.zeros((len(waves), LANES), np.uint32), _addressed_lane(waves, inst, address)
    received[waves.active.nonzero()[0], lane[waves.active]] = _dword(waves, value)[waves.active]
    waves.write(result, received, queue="lds")


@models("ds_swizzle_b32", modifiers=("offset",))
def _swizzle(waves, inst, result, value):
    swap = re.fullmatch(r"swizzle\(SWAP,(\d+)\)", str(inst.modifiers["offset"]))
    require(swap, "this swizzle")
    offered = np.where(waves.active, _dword(waves, value), 0)
    waves.write(result, offered[:, LANE ^ int(swap[1])], queue="lds")
