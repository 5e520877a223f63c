"""Joining the other processes that torchrun has started."""

import atexit
import contextlib
import datetime
import gc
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
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield target, None
        return
    if target.type == "cuda":
        target = _own_gpu(device)
        torch.cuda.set_device(target)
    dist.init_process_group("nccl" if target.type == "cuda" else "gloo", timeout=_PATIENCE)
    # gloo's threads end only when their group is freed, and may abort the process if they outlive
    # the interpreter. torch keeps the default group for good, and a model's cycles hold this one.
    group = dist.new_group(timeout=_PATIENCE)
    atexit.register(gc.collect)
    yield target, dist.DeviceMesh.from_group(group, target.type)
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
