"""Joining the other processes that torchrun has started."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from riffle8.hardware import resolve_device

_PATIENCE = datetime.timedelta(minutes=10)  # ranks may finish loading minutes apart


@contextlib.contextmanager
def launched_ranks(device: str | None) -> Iterator[tuple[torch.device, Any]]:
    """This process's device, and the mesh of all of them; None for a process that runs alone."""
    target = resolve_device(device)
    if "LOCAL_RANK" not in os.environ or (count := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        yield target, None
        return
    if target.type == "cuda":
        target = _own_gpu(device)
        torch.cuda.set_device(target)
    dist.init_process_group("nccl" if target.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield target, dist.init_device_mesh(target.type, (count,))
    # Not after an error: this may wait for the other ranks, which may be waiting for this one.
    dist.destroy_process_group()


def _own_gpu(device: str | None) -> torch.device:
    if device is not None and torch.device(device).index is not None:
        raise ValueError(f"each rank takes a GPU of its own, so pass --device cuda, not {device}")
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if (needed := int(os.environ.get("LOCAL_WORLD_SIZE", rank + 1))) > gpus:
        raise ValueError(
            f"{needed} ranks need a GPU each, and this machine has {gpus}; start fewer, or pass "
            "--device cpu"
        )
    return torch.device("cuda", rank)
