"""What this machine can run."""

import importlib
import platform
from typing import Any

import torch

from riffle8.backends import BACKENDS
from riffle8.backends.cpu import core
from riffle8.convert.scheme import default_scheme_name
from riffle8.formats import dtype_name
from riffle8.hardware import capabilities_of
from riffle8.ops.storage import best_layout
from riffle8.ops.tuning import cache_file, device_name, entries_for


def describe_machine() -> dict[str, Any]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {
        "versions": {
            name: _version(name) for name in ("riffle8", "torch", "triton", "transformers")
        },
        "devices": [_describe(device) for device in (*gpus, torch.device("cpu"))],
        "native_core": _describe_core(),
    }


def describe_setting(device: torch.device) -> dict[str, Any]:
    """What a measurement on `device` depends on."""
    name, packages = device_name(device), ["riffle8", "torch"]
    if device.type == "cpu":
        name += f", threads: {torch.get_num_threads()}"
    else:
        packages.append("triton")
    return {"device": name, "versions": {package: _version(package) for package in packages}}


def _describe_core() -> dict[str, Any]:
    active = core.active()
    if active is None:
        return {"isa": None, "threads": None, "missing": core.why_missing()}
    threads = torch.get_num_threads() if core.torchs_openmp() else 1
    return {"isa": active.isa, "threads": threads, "missing": None}


def _version(package: str) -> str | None:
    # Not from package metadata: ROCm's Triton has another name there, and a checkout has none.
    try:
        return str(importlib.import_module(package).__version__)
    except ImportError:
        return None


def _describe(device: torch.device) -> dict[str, Any]:
    hardware = capabilities_of(device)
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if hardware.is_gpu else platform.machine(),
        "arch": hardware.arch,
        "fp8": hardware.fp8 and dtype_name(hardware.fp8),
        "int8": hardware.int8,
        "scheme": default_scheme_name(device),
        "layout": best_layout(hardware).name,
        "tuning": {"entries": len(entries_for(device)), "file": str(cache_file(device))},
        "backends": {name: backend.unavailable(hardware) for name, backend in BACKENDS.items()},
    }
