"""The least time that a device could take for a product."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from riffle8.hardware import capabilities_of
from riffle8.problem import LinearProblem
from riffle8.tools.timing import GraphBatch, HostBatch, time_in_turns

# GB/s, and dense 16-bit TFLOPS. Each of these multiplies 8 bits twice as fast.
_DATASHEETS = {
    "NVIDIA A100-SXM4-80GB": (2039.0, 312.0),
    "NVIDIA H100 80GB HBM3": (3350.0, 989.5),
    "NVIDIA H200": (4800.0, 989.5),
    "AMD Instinct MI300X": (5300.0, 1307.4),
}


class Cost(NamedTuple):
    operations: int
    bytes: int
    in_8_bits: bool  # whether the device can multiply the operands as they are

    @staticmethod
    def of(product: LinearProblem, moved_bytes: int) -> "Cost":
        hardware = product.hardware
        is_native = hardware.int8 if product.is_integer else hardware.fp8 is not None
        operations = 2 * product.m * product.n * product.k
        return Cost(operations, moved_bytes, is_native and not product.weight_only)


@dataclass(frozen=True)
class Roofline:
    gb_per_second: float
    tflops_16_bit: float
    tflops_8_bit: float
    source: str  # "datasheet", or "measured" with torch's own kernels

    def microseconds(self, cost: Cost) -> float:
        tflops = self.tflops_8_bit if cost.in_8_bits else self.tflops_16_bit
        return max(cost.bytes / self.gb_per_second / 1e3, cost.operations / tflops / 1e6)


@functools.cache
def find_roofline(device: torch.device) -> Roofline:
    is_gpu = capabilities_of(device).is_gpu
    if is_gpu and (listed := _DATASHEETS.get(torch.cuda.get_device_name(device))):
        return Roofline(*listed, 2 * listed[1], "datasheet")

    def microseconds(call: Callable[[], object]) -> float:
        batch = GraphBatch(lambda _: call(), 4) if is_gpu else HostBatch(lambda _: call())
        return min(time_in_turns({"only": batch}, rounds=4)["only"])

    memory = torch.ones(1 << (28 if is_gpu else 26), dtype=torch.float32, device=device)
    bandwidth = memory.nbytes / microseconds(memory.sum) / 1e3

    size = 4096 if is_gpu else 768
    x, tera_operations = torch.randn(size, size, device=device), 2 * size**3 / 1e6
    # A processor without bfloat16 instructions is faster in float32.
    floats = (x.bfloat16(),) if is_gpu else (x.bfloat16(), x.float())
    wide = max(tera_operations / microseconds(functools.partial(F.linear, f, f)) for f in floats)
    narrow, codes = 2 * wide, (x * 32).clamp(-127, 127).to(torch.int8)
    with contextlib.suppress(RuntimeError):  # not every device has it
        torch._int_mm(codes, codes.T)
        narrow = max(narrow, tera_operations / microseconds(lambda: torch._int_mm(codes, codes.T)))
    return Roofline(bandwidth, wide, narrow, "measured")
