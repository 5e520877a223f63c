"""Loads, stores and atomics. Data moves at once, but a register is unusable until waited for."""

import numpy as np

from tests.support.amd_emulator.errors import require
from tests.support.amd_emulator.instructions.registry import models
from tests.support.amd_emulator.instructions.sources import TYPES, source
from tests.support.amd_emulator.memory import LocalAccess
from tests.support.amd_emulator.operands import M0, Register
from tests.support.amd_emulator.waves import LANES

_DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_LOADS = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2, **_DWORDS}
_STORES = {"byte": 1, "byte_d16_hi": 1, "short": 2, "short_d16_hi": 2, **_DWORDS}
_LDS_DWORDS = {"b32": 4, "b64": 8, "b96": 12, "b128": 16}
_LDS_READS = {"u8": 1, "i8": 1, "u16": 2, "i16": 2, **_LDS_DWORDS}
_LDS_WRITES = {"b8": 1, "b8_d16_hi": 1, "b16": 2, "b16_d16_hi": 2, **_LDS_DWORDS}
_SIGNED = ("sbyte", "sshort", "i8", "i16")
_CACHE_HINTS = ("sc0", "sc1", "nt")
_BUFFER_MODIFIERS = ("offen", "offset", *_CACHE_HINTS)
_RAW_BUFFER = 0x27000  # the descriptor's last dword: 32-bit elements, and no swizzle


def _form(inst):
    return inst.opcode.split("_", 2)[2]


def _receive(waves, inst, result, lanes, data, queue, local=()):
    """Active lanes outside `lanes` get zero."""
    if data.shape[1] < 4:
        data = data.view(f"{'i' if _form(inst) in _SIGNED else 'u'}{data.shape[1]}").astype("i4")
    data = data.view(np.uint32)
    require(data.shape[1] == result.count, f"{data.shape[1]} dwords for {result}")
    words = np.zeros((len(waves), LANES, result.count), np.uint32)
    words[lanes] = data
    waves.write(result, words.transpose(2, 0, 1), queue=queue, local=local)


def _outgoing(waves, inst, register, lanes, width):
    words = waves.read(register, -(-width // 4)).transpose(1, 2, 0)[lanes]
    first = 2 if inst.opcode.endswith("d16_hi") else 0
    return np.ascontiguousarray(words).view(np.uint8)[:, first : first + width]


def _transfer(waves, inst, data, addresses, lanes):
    # HSA allows unaligned global accesses, and LLVM joins 16-bit neighbours into them.
    alignment = 2 if inst.opcode.startswith("global") else 4
    if "_load_" in inst.opcode:
        loaded = waves.memory.load(addresses[lanes], _LOADS[_form(inst)], alignment)
        _receive(waves, inst, data, lanes, loaded, "vmem")
    else:
        stored = _outgoing(waves, inst, data, lanes, _STORES[_form(inst)])
        waves.memory.store(addresses[lanes], stored, alignment)
        waves.issue("vmem")


def _lane_offsets(waves, inst, operand):
    offsets = source(waves, 0 if operand == "off" else operand, TYPES["u32"])
    return offsets.astype(np.int64) + inst.modifiers.get("offset", 0)


def _buffer_addresses(waves, inst, dwords, lane_offset, descriptor, scalar_offset):
    """An offset past the descriptor's size reads zero and writes nothing: that is Triton's mask.

    That size is 2 GiB whatever the tensor's, so it protects nothing: a stray access faults here.
    """
    low, high, size, flags = (waves.read_scalar(descriptor.dword(i))[:, None] for i in range(4))
    require((high >> 16 == 0).all() and (flags == _RAW_BUFFER).all(), "this kind of buffer")
    require(("offen" in inst.modifiers) == (lane_offset != "off"), "this addressing")
    offsets = _lane_offsets(waves, inst, lane_offset)
    require(not (waves.active & (offsets >> 32 != 0)).any(), "an offset that wraps")
    lanes = waves.active & (offsets < size)
    offsets += waves.read_scalar(scalar_offset)[:, None]
    require(not (lanes & (offsets + 4 * dwords > size)).any(), "an access across the limit")
    return (high << 32 | low) + offsets, lanes


@models(*(f"buffer_load_{form}" for form in _LOADS), modifiers=("lds", *_BUFFER_MODIFIERS))
@models(*(f"buffer_store_{form}" for form in _STORES), modifiers=_BUFFER_MODIFIERS)
def _buffer(waves, inst, *operands):
    require(len(operands) == (3 if "lds" in inst.modifiers else 4), "this list of operands")
    if "lds" in inst.modifiers:
        dwords = _LOADS[_form(inst)] // 4
        return _fill_lds(waves, inst, *_buffer_addresses(waves, inst, dwords, *operands))
    data, *place = operands
    _transfer(waves, inst, data, *_buffer_addresses(waves, inst, data.count, *place))


def _fill_lds(waves, inst, addresses, lanes):
    """The bytes land side by side from M0 on. Active lanes outside `lanes` put zeros."""
    width = _LOADS[inst.opcode.rpartition("_")[2]]
    require(width == 4 or (width, waves.kernel.arch) == (16, "gfx950"), "this width into LDS")
    data = np.zeros((len(waves), LANES, width), np.uint8)
    data[lanes] = waves.memory.load(addresses[lanes], width)
    wave, lane = waves.active.nonzero()
    start = waves.read_scalar(M0) + inst.modifiers.get("offset", 0)
    access = LocalAccess("fill", waves.index[wave], start[wave] + lane * width, width)
    waves.lds.store(access, data[waves.active])
    waves.issue("vmem", local=[access])


def _global_addresses(waves, inst, address, base):
    if base == "off":
        return source(waves, address, TYPES["i64"]) + inst.modifiers.get("offset", 0)
    return waves.read_scalar(base, 2)[:, None] + _lane_offsets(waves, inst, address)


@models(*(f"global_load_{form}" for form in _LOADS), modifiers=("offset", *_CACHE_HINTS))
def _global_load(waves, inst, result, address, base):
    _transfer(waves, inst, result, _global_addresses(waves, inst, address, base), waves.active)


@models("global_load_lds_dword", "global_load_lds_dwordx4", modifiers=("offset", *_CACHE_HINTS))
def _global_load_into_lds(waves, inst, address, base):
    _fill_lds(waves, inst, _global_addresses(waves, inst, address, base), waves.active)


@models(*(f"global_store_{form}" for form in _STORES), modifiers=("offset", *_CACHE_HINTS))
def _global_store(waves, inst, address, data, base):
    _transfer(waves, inst, data, _global_addresses(waves, inst, address, base), waves.active)


@models("global_atomic_smax", modifiers=("offset",))  # sc0 would ask for the old value
def _atomic_maximum(waves, inst, address, data, base):
    addresses = _global_addresses(waves, inst, address, base)[waves.active]
    waves.memory.update(addresses, source(waves, data, TYPES["i32"])[waves.active], np.maximum)
    waves.issue("vmem")


@models("global_atomic_add", modifiers=("offset", "sc0"))
def _fetch_and_add(waves, inst, result, address, data, base):
    addresses = _global_addresses(waves, inst, address, base)[waves.active]
    addends, before = source(waves, data, TYPES["i32"])[waves.active], []
    for place, addend in zip(addresses[:, None], addends[:, None], strict=True):
        before.append(waves.memory.load(place, 4)[0])
        waves.memory.update(place, addend, np.add)
    _receive(waves, inst, result, waves.active, np.array(before, np.uint8).reshape(-1, 4), "vmem")


@models("buffer_wbl2", "buffer_inv", modifiers=_CACHE_HINTS)
def _flush_cache(waves, inst):
    """There is none here, so a missing flush goes unnoticed."""


@models(
    "s_load_dword", *(f"s_load_dwordx{count}" for count in (2, 4, 8, 16)), modifiers=("offset",)
)
def _scalar_load(waves, inst, result, base, offset):
    offset = waves.read_scalar(offset, signed=not isinstance(offset, Register))
    addresses = waves.read_scalar(base, 2) + offset + inst.modifiers.get("offset", 0)
    words = waves.memory.load(addresses, 4 * result.count).view(np.uint32)
    for index in range(result.count):
        waves.write_scalar(result.dword(index), words[:, index])
    waves.issue("smem", result)


def _lds_accesses(waves, inst, kind, address, width):
    """One or two."""
    offsets = [inst.modifiers.get("offset", 0)]
    if "2" in inst.opcode.split("_")[1]:
        stride = width * (64 if "st64" in inst.opcode else 1)
        offsets = [stride * inst.modifiers.get(name, 0) for name in ("offset0", "offset1")]
    start = source(waves, address, TYPES["u32"])[waves.active]
    owners = waves.index[waves.active.nonzero()[0]]
    return [LocalAccess(kind, owners, (start + each).astype(np.int64), width) for each in offsets]


def _in_pairs(verb):
    return (f"ds_{verb}2{stride}_{form}" for stride in ("", "st64") for form in ("b32", "b64"))


@models(*(f"ds_read_{form}" for form in _LDS_READS), modifiers=("offset",))
@models(*_in_pairs("read"), modifiers=("offset0", "offset1"))
def _lds_read(waves, inst, result, address):
    accesses = _lds_accesses(waves, inst, "read", address, _LDS_READS[_form(inst)])
    data = np.hstack([waves.lds.load(each) for each in accesses])
    _receive(waves, inst, result, waves.active, data, "lds", accesses)


@models("ds_read_b64_tr_b16", "ds_read_b64_tr_b8", modifiers=("offset",))
def _lds_read_transposed(waves, inst, result, address):
    """Sixteen lanes read four or eight rows of sixteen elements, and each keeps a column."""
    require(waves.kernel.arch == "gfx950" and waves.active.all(), "this transposing read")
    accesses = _lds_accesses(waves, inst, "read", address, 8)
    kind, count = (np.uint16, 4) if inst.opcode.endswith("b16") else (np.uint8, 8)
    rows = waves.lds.load(*accesses).view(kind).reshape(-1, count, 16)
    columns = rows.mT.reshape(-1, count).view(np.uint8)
    _receive(waves, inst, result, waves.active, columns, "lds", accesses)


@models(*(f"ds_write_{form}" for form in _LDS_WRITES), modifiers=("offset",))
@models(*_in_pairs("write"), modifiers=("offset0", "offset1"))
def _lds_write(waves, inst, address, *registers):
    width = _LDS_WRITES[_form(inst)]
    accesses = _lds_accesses(waves, inst, "write", address, width)
    for access, register in zip(accesses, registers, strict=True):
        waves.lds.store(access, _outgoing(waves, inst, register, waves.active, width))
    waves.issue("lds", local=accesses)
