"""The scheme of `Riffle8Config` and of the commands that generate, where none is named."""

import torch

from riffle8.hardware import capabilities_of

_SLOW_INT8 = ("sm_103",)  # its newest matrix instruction takes FP8, but not INT8


def default_scheme(device: torch.device) -> str:
    hardware = capabilities_of(device)
    has_fast_int8 = hardware.int8 and hardware.arch not in _SLOW_INT8
    return "fp8" if hardware.fp8 is not None and not has_fast_int8 else "int8-rotated"
