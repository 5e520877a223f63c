"""The variables under which the tests run an engine: on loopback, and reporting to no one."""

import os
from pathlib import Path

import torch

from tests.engines.stand_ins import ENTRY_POINTS

ROOT = Path(__file__).parents[2]
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # Without these, both engines look for an address that leads outward.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # the tests send functions to the workers
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",  # a thread pool does not survive a fork
    "PYTHONUNBUFFERED": "1",
}


def engine_environment(folder):
    """folder: for the engines' caches."""
    paths = [ROOT / "src", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    if not torch.cuda.is_available():
        (record := folder / "stand_ins-0.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 0\n")
        (record / "entry_points.txt").write_text(ENTRY_POINTS)
        paths.append(folder)
    own = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(folder / "vllm")}
    return os.environ | _VARIABLES | own
