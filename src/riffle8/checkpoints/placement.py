"""Where each tensor of a model goes while it is filled: a device, or an offloading folder."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from riffle8.compat.accelerate_internals import write_offloaded
from riffle8.compat.modules import own_buffers, own_parameters
from riffle8.hardware import resolve_device
from riffle8.offloading import parked

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters or buffers

_CPU, _META, _DISK = torch.device("cpu"), torch.device("meta"), "disk"


class Placement:
    """Follows accelerate: what the map puts on the CPU or the disk runs on the main device."""

    def __init__(
        self,
        model: nn.Module,
        device_map: Mapping[str, Any],
        offload_folder: str | os.PathLike[str] | None = None,
        offload_buffers: bool = False,
    ) -> None:
        self._homes = {
            name: place if place == _DISK else resolve_device(place)
            for name, place in device_map.items()
        }
        if _DISK in self._homes.values() and offload_folder is None:
            raise ValueError("the device_map puts weights on the disk; pass offload_folder=")
        self._folder, self._offloads_buffers = offload_folder, offload_buffers
        self._names = {module: name for name, module in model.named_modules()}
        devices = (each for each in self._homes.values() if isinstance(each, torch.device))
        self.main = next((each for each in devices if each != _CPU), _CPU)
        self.disk_index: dict[str, Any] = {}  # accelerate's list of the offloaded files

    def runs_on(self, slot: Slot) -> torch.device:
        return self.main if (home := self.rests_on(slot)) == _CPU else home

    def rests_on(self, slot: Slot) -> torch.device:
        home = self._home(slot)
        return home if isinstance(home, torch.device) else _CPU

    def settle(self, slots: Iterable[Slot]) -> None:
        """Take the tensor that these slots share to where it waits, in the order that it has."""
        slots = list(slots)
        tensor = _table(slots[0])[slots[0][1]]
        on_disk = [slot for slot in slots if self._goes_to_disk(slot)]
        for slot in on_disk:
            assert self._folder is not None
            write_offloaded(tensor.detach(), self._name(slot), self._folder, self.disk_index)
        others = [slot for slot in slots if slot not in on_disk]
        if (device := self.rests_on(others[0]) if others else _META) != tensor.device:
            moved = parked(tensor.detach(), device)
            if isinstance(tensor, nn.Parameter):
                moved = nn.Parameter(moved, tensor.requires_grad)
            for slot in slots:
                _table(slot)[slot[1]] = moved

    def _goes_to_disk(self, slot: Slot) -> bool:
        module, name = slot
        is_parameter = name in own_parameters(module)
        return self._home(slot) == _DISK and (
            is_parameter or (self._offloads_buffers and name in module.state_dict())
        )

    def _name(self, slot: Slot) -> str:
        return f"{self._names[slot[0]]}.{slot[1]}".lstrip(".")

    def _home(self, slot: Slot) -> torch.device | str:
        parts = self._name(slot).split(".")
        for length in range(len(parts), -1, -1):
            if (prefix := ".".join(parts[:length])) in self._homes:
                return self._homes[prefix]
        if slot[1] in own_buffers(slot[0]):  # a map may leave out a module that has no weights
            return self.main
        raise ValueError(f"the device_map gives no device for {self._name(slot)}")


def _table(slot: Slot) -> dict[str, Any]:
    module, name = slot
    return own_parameters(module) if name in own_parameters(module) else own_buffers(module)
