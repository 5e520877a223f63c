"""Running a function in several processes, joined by gloo on the loopback interface."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
PATIENCE = 240  # seconds

# Importing takes longer than any of the tests, so it is done once, in a process that then forks.
# CUDA does not survive that.
_processes = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_processes.set_forkserver_preload(
    [
        "ml_dtypes",
        "pytest",
        "riffle8.models.fused_forward",
        "riffle8.runtime.generation",
        "torch._dynamo",
        "transformers.models.auto.modeling_auto",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
    ]
)


def on_ranks(count, function, *arguments, backend="gloo"):
    """Calls `function(*arguments)` in each process. Fails if one raises, or does not end."""
    with tempfile.TemporaryDirectory() as folder:
        job = (Path(folder), count, backend, function, arguments)
        ranks = [_processes.Process(target=_run, args=(rank, *job)) for rank in range(count)]
        for each in ranks:
            each.start()
        deadline = time.monotonic() + PATIENCE
        for each in ranks:
            each.join(max(deadline - time.monotonic(), 0))
        statuses = [each.exitcode for each in ranks]
        for each in ranks:
            each.kill()
        errors = [file.read_text() for file in sorted(Path(folder).glob("error*"))]
    assert not errors, "\n".join(errors)
    assert statuses == [0] * count


def _run(rank, folder, count, backend, function, arguments):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        timeout = datetime.timedelta(seconds=2 * PATIENCE)
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout)
        dist.barrier()  # or a quick rank could end while another still connects to it
        function(*arguments)
    except BaseException:
        (folder / f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
