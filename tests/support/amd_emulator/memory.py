"""Global memory and LDS. Addresses come as int64 arrays, and data as `[accesses, width]` bytes."""

from typing import NamedTuple

import numpy as np

from tests.support.amd_emulator.errors import MemoryFault, MissingWait, Race

POISON = np.uint32(0x7FC0DEAD)  # in whatever was never written: a NaN, and a wild offset
_SPACING_BITS = 40  # regions lie so far apart that no stray offset reaches the next one


def _windows(data, width):
    """A view of `data` whose element i is its `width` bytes from i on."""
    return np.ndarray((data.size - width + 1,), f"V{width}", data, strides=(1,))


def _gather(data, offsets, width):
    return _windows(data, width)[offsets].view(np.uint8).reshape(-1, width)


def _scatter(data, offsets, values):
    width = values.shape[1]
    _windows(data, width)[offsets] = np.ascontiguousarray(values).view(f"V{width}")[:, 0]


def _check(name, size, offsets, width, misalignment=0, alignment=4):
    for offset in (offsets.min(), offsets.max()) if len(offsets) else ():
        if not 0 <= offset <= size - width:
            raise MemoryFault(f"{width} bytes at offset {offset} of {name}, which has {size}")
    if ((offsets + misalignment) % min(width, alignment)).any():
        raise MemoryFault(f"a misaligned access of {width} bytes to {name}")


class Region:
    """The bytes of one tensor."""

    def __init__(self, name, data, index):
        self.name, self.data = name, data
        self.base = (index << _SPACING_BITS) + data.ctypes.data % 256  # aligned as the tensor is
        self.load_widths = set()

    def offsets(self, addresses, width, alignment=4):
        offsets = addresses - self.base
        _check(self.name, self.data.size, offsets, width, self.base, alignment)
        return offsets


class GlobalMemory:
    def __init__(self):
        self.regions = {}

    def map(self, name, data):
        index = len(self.regions) + 1
        self.regions[index] = Region(name, data, index)
        return self.regions[index].base

    def load(self, addresses, width, alignment=4):
        values = np.empty((len(addresses), width), np.uint8)
        for region, which in self._split(addresses):
            offsets = region.offsets(addresses[which], width, alignment)
            values[which] = _gather(region.data, offsets, width)
            region.load_widths.add(width)
        return values

    def store(self, addresses, values, alignment=4):
        for region, which in self._split(addresses):
            offsets = region.offsets(addresses[which], values.shape[1], alignment)
            _scatter(region.data, offsets, values[which])

    def update(self, addresses, operands, ufunc):
        """Atomically, on elements of the operands' type."""
        for region, which in self._split(addresses):
            offsets = region.offsets(addresses[which], operands.itemsize)
            ufunc.at(
                region.data.view(operands.dtype), offsets // operands.itemsize, operands[which]
            )

    def _split(self, addresses):
        if not len(addresses):
            return
        nearest = (addresses + (1 << _SPACING_BITS - 1)) >> _SPACING_BITS
        is_one_region = nearest.min() == nearest.max()
        for index in nearest[:1] if is_one_region else np.unique(nearest):
            if index not in self.regions:
                raise MemoryFault(f"address {addresses[nearest == index][0]:#x} is in no tensor")
            yield self.regions[index], slice(None) if is_one_region else nearest == index


class LocalAccess(NamedTuple):
    """What one instruction touches in LDS, lane by lane."""

    kind: str  # "read", "write", or "fill" for a load from global memory
    waves: np.ndarray
    addresses: np.ndarray
    width: int

    def of(self, waves):
        kept = np.isin(self.waves, waves)
        return self._replace(waves=self.waves[kept], addresses=self.addresses[kept])


class LocalMemory:
    """The LDS of several workgroups, whose waves are numbered through.

    Waves run in lockstep here, which would hide a missing barrier. So each wave's accesses are
    recorded, and at the next barrier they must not depend on the order of the waves. An access
    that has not been waited for is recorded again after that barrier.
    """

    def __init__(self, groups, waves_per_group, size):
        self.size, self.waves_per_group = size, waves_per_group
        self.data = np.full(-(-groups * size // 4), POISON).view(np.uint8)[: groups * size]
        self._arriving = np.zeros(groups * size, np.uint8)
        self._by_wave = (groups, waves_per_group, size)
        self._read, self._wrote, self._written = np.zeros((3, np.prod(self._by_wave)), np.uint8)

    def load(self, access):
        return _gather(self.data, self._begin(access), access.width)

    def store(self, access, values):
        places = self._begin(access)
        _scatter(self._written, access.waves * self.size + access.addresses, values)
        _scatter(self.data, places, values)
        if access.kind == "fill":
            _set(self._arriving, places, access.width, 1)

    def end_fill(self, access):
        _set(self._arriving, self._places(access), access.width, 0)

    def record(self, access):
        flags = self._read if access.kind == "read" else self._wrote
        _set(flags, access.waves * self.size + access.addresses, access.width, 1)

    def synchronize(self):
        read, wrote = (each.view(bool).reshape(self._by_wave) for each in (self._read, self._wrote))
        if wrote.any():
            # Several waves may write one value to one place, as Triton's replicated layouts do.
            final = self.data.reshape(len(wrote), 1, self.size)
            if (wrote & (self._written.reshape(self._by_wave) != final)).any():
                raise Race("two waves write different values to LDS between two barriers")
            if (read & ~wrote & wrote.any(axis=1, keepdims=True)).any():
                raise Race("a wave reads LDS that another writes between the same two barriers")
        read[:] = wrote[:] = False

    def _places(self, access):
        return access.waves // self.waves_per_group * self.size + access.addresses

    def _begin(self, access):
        _check("LDS", self.size, access.addresses, access.width)
        places = self._places(access)
        if _gather(self._arriving, places, access.width).any():
            raise MissingWait("LDS is used before the load into it is waited for")
        self.record(access)
        return places


def _set(flags, offsets, width, value):
    _windows(flags, width)[offsets] = np.void(bytes([value]) * width)
