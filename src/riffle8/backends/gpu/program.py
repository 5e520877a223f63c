"""Compiling a Triton function for a named architecture, and launching it at the least cost.

An ordinary Triton launch inspects every argument to find its binary, which takes longer than a
small product runs. A `Program` states its argument types instead. So it compiles without the GPU,
never recompiles behind the caller's back, and launches through the compiled stub directly.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from riffle8.backends.gpu.cuda_launch import cuda_launch
from riffle8.backends.kernel import ConfigT, Kernel, LaunchT, LinearLaunch, ProblemT, offering
from riffle8.compat.triton_launch import direct_launch, hash_callees_first, source_class
from riffle8.hardware import Capabilities

TRITON_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2fnuz: "fp8e5b16",
}


@dataclass(frozen=True)
class Argument:
    """The type of a run-time argument."""

    type: str
    divisor: int = 1  # of an integer, or of an address in bytes; it decides how wide loads are


INT32, FLOAT32 = Argument("i32"), Argument("fp32")


def pointer(dtype: torch.dtype | None, *, aligned: bool = False) -> Argument | None:
    """A pointer argument; None, which the kernel sees as a constant, if there is no dtype."""
    return None if dtype is None else Argument(f"*{TRITON_TYPES[dtype]}", 16 if aligned else 1)


def size_like(size: int) -> Argument:
    """An integer that is a multiple of the same power of two as `size`, up to 16."""
    return Argument("i32", min(size & -size, 16))


def address(tensor: Tensor | None) -> int | None:
    # Given a tensor, the launcher would ask the driver whether its memory is the GPU's.
    return None if tensor is None else tensor.data_ptr()


def addresses(tensors: Iterable[Tensor | None]) -> list[int | None]:
    return [None if each is None else each.data_ptr() for each in tensors]


def linear_launch(by_address: Callable[..., None]) -> LinearLaunch:
    """From a function of the addresses of `LinearOperands`."""
    return offering(by_address, lambda operands: by_address(*addresses(operands)))


@dataclass(frozen=True)
class _Constants:
    """A dataclass as a kernel sees it: every field and property is a `constexpr` too."""

    _source: object

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._source, name)
        return tl.constexpr(_Constants(value) if is_dataclass(value) else value)


@dataclass(frozen=True)
class Program:
    """A kernel function with every compile-time choice made.

    The function takes the run-time arguments, then one constant: a frozen dataclass.
    """

    function: Any
    arguments: tuple[Argument | None, ...]
    constants: object
    warps: int
    stages: int = 1
    dependent_launch: bool = False
    max_registers: int | None = None
    # On CDNA, Triton 3.9 sets half of the registers aside for matrix instructions, unless told.
    splits_registers: bool = True

    def __post_init__(self) -> None:
        hash_callees_first(self.function)

    def compile(self, hardware: Capabilities) -> CompiledKernel:
        *names, constants_name = self.function.arg_names
        signature = dict.fromkeys(self.function.arg_names, "constexpr")
        values: dict[str, object] = {constants_name: _Constants(self.constants)}
        hints = {}
        for position, (name, argument) in enumerate(zip(names, self.arguments, strict=True)):
            if argument is None:
                values[name] = None
                continue
            signature[name] = argument.type
            if argument.divisor > 1:
                hints[position,] = [["tt.divisibility", argument.divisor]]

        # Whatever changes results is stated. Triton 3.10 stops fusing multiply-adds by default.
        options: dict[str, object] = {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "enable_fp_fusion": True,
        }
        if hardware.vendor == "nvidia":
            target = GPUTarget("cuda", int(hardware.arch.removeprefix("sm_")), hardware.lanes)
            options |= {"launch_pdl": self.dependent_launch, "maxnreg": self.max_registers}
            options |= {"enable_reflect_ftz": True}  # libdevice's functions flush subnormals
        else:
            target = GPUTarget("hip", hardware.arch, hardware.lanes)
            options |= {"allow_flush_denorm": False}  # `widen` passes through subnormals
            if not self.splits_registers:
                options["llvm_fn_attrs"] = (("amdgpu-agpr-alloc", "0,0"),)
        source = source_class(self.function)(self.function, signature, values, hints)
        return triton.compile(source, target=target, options=options)


@functools.cache
def launcher(program: Program, hardware: Capabilities, device: torch.device) -> Callable[..., None]:
    """`launch(programs, *arguments)`, which runs on the device's current stream."""
    binary = program.compile(hardware)
    if hardware.vendor == "nvidia":
        kinds = [None if each is None else each.type for each in program.arguments]
        return cuda_launch(binary, kinds, device)
    return direct_launch(binary, device)


class TritonKernel(Kernel[ProblemT, ConfigT, LaunchT]):
    """A kernel made of one Triton or Gluon program."""

    @abstractmethod
    def program(self, problem: ProblemT, config: ConfigT) -> Program:
        """What to compile. M must not appear in it, or each new M would compile anew."""

    @abstractmethod
    def bind(self, problem: ProblemT, config: ConfigT, launch: Callable[..., None]) -> LaunchT:
        """Turn `launch(programs, *arguments)` into the operation's own signature."""

    def prepare(self, problem: ProblemT, config: ConfigT, device: torch.device) -> LaunchT:
        launch = launcher(self.program(problem, config), problem.hardware, device)
        return self.bind(problem, config, launch)
