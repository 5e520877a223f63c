"""The least time that a device could take for a product."""

import contextlib
import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from riffle8.compat.torch_internals import int_mm
from riffle8.hardware import capabilities_of
from riffle8.problem import LinearProblem
from riffle8.tools.timing import Contender, GraphBatch, HostBatch, time_in_turns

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

    size = 4096 if is_gpu else 768
    memory = torch.ones(1 << (28 if is_gpu else 26), dtype=torch.float32, device=device)
    singles = torch.randn(size, size, dtype=torch.float32, device=device)
    halves, codes = singles.bfloat16(), (singles * 32).clamp(-127, 127).to(torch.int8)
    calls: dict[str, Contender] = {
        "read": lambda _: memory.sum(),
        "float32": lambda _: F.linear(singles, singles),  # faster, without bfloat16 instructions
        "bfloat16": lambda _: F.linear(halves, halves),
    }
    with contextlib.suppress(RuntimeError):  # not every device has it
        int_mm(codes, codes.T)
        calls["int8"] = lambda _: int_mm(codes, codes.T)
    batches = {
        name: GraphBatch(call, 4) if is_gpu else HostBatch(call) for name, call in calls.items()
    }
    # Apart from the products, which may be so much faster that it would drop out.
    (read,) = time_in_turns({"read": batches.pop("read")}, rounds=5).values()
    best = {name: min(times) for name, times in time_in_turns(batches, rounds=10).items()}

    wide = min(best["float32"], best["bfloat16"])
    narrow = min(wide / 2, best.get("int8", wide))
    operations = 2 * size**3 / 1e6
    return Roofline(
        memory.nbytes / min(read) / 1e3, operations / wide, operations / narrow, "measured"
    )
