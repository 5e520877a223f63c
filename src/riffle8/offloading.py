"""Weights that an offloading library carries between the device that runs them and storage.

Such a weight keeps the layout of the device that runs it, so that a trip is a plain copy.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

from riffle8.compat.accelerate_internals import offload_in_own_format
from riffle8.formats import FORMATS
from riffle8.hardware import capabilities_of
from riffle8.ops.storage import TENSOR_FIELDS, Spec, Storage, best_layout
from riffle8.tensor import PackedTensor, storage_of

TensorT = TypeVar("TensorT", bound=Tensor)

_STORES = ("cpu", "meta")  # where weights wait


def parked(tensor: TensorT, device: torch.device) -> TensorT:
    """The tensor on `device`, with its bytes in the order that they have."""
    moved: Any
    if isinstance(tensor, PackedTensor):
        moved = PackedTensor(storage_of(tensor).copied_to(device), tensor.dtype, tensor._transposed)
    else:
        moved = tensor.to(device)
    return moved


def carried(q: PackedTensor, device: torch.device, non_blocking: bool) -> Storage:
    """A copy of q's storage on `device`. If that needs another layout, q takes it too, once."""
    stored = storage_of(q)
    moved = stored.copied_to(device, non_blocking)
    if device.type in _STORES or not stored.spec.auto or _suits(stored, device):
        return moved
    moved = moved.packed_as(None)
    if q.device.type == "cpu":
        waiting = moved.copied_to(q.device)
        waiting = pinned(waiting) if stored.packed.is_pinned() else waiting
        PackedTensor.__init__(q, waiting, q.dtype, q._transposed)
    return moved


def pinned(stored: Storage) -> Storage:
    return stored._replace(**{name: each.pin_memory() for name, each in _tensors(stored).items()})  # type: ignore[arg-type]


def _tensors(stored: Storage) -> dict[str, Tensor]:
    return {name: each for name in TENSOR_FIELDS if (each := getattr(stored, name)) is not None}


def _suits(stored: Storage, device: torch.device) -> bool:
    hardware, format = capabilities_of(device), FORMATS.get(stored.packed.dtype)
    has_dialect = format is None or format == format.in_dialect(fnuz=hardware.fnuz)
    return has_dialect and stored.layout == best_layout(hardware, stored.packed.itemsize)


def allow_disk_offloading() -> None:
    offload_in_own_format(PackedTensor, _write, _read)


def _write(q: PackedTensor, file: str) -> None:
    """The bytes as they lie, unlike a pickle, which holds the codes in logical order."""
    stored = storage_of(q).copied_to(torch.device("cpu"))
    facts = stored.shape, tuple(stored.spec), q.dtype, q._transposed
    torch.save((*facts, _tensors(stored)), file)


def _read(file: str) -> PackedTensor:
    shape, spec, dtype, transposed, tensors = torch.load(file, weights_only=True)
    parts = (tensors.get(name) for name in TENSOR_FIELDS)
    return PackedTensor(Storage(shape, Spec(*spec), *parts), dtype, transposed)
