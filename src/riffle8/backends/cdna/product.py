"""Which products the matrix cores take, and the facts about one that every kernel compiles in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from riffle8.backends.gpu.aligned_rows import aligned_stride, with_aligned_rows
from riffle8.backends.gpu.codes import is_native
from riffle8.backends.gpu.epilogue import Epilogue, operand_arguments
from riffle8.backends.gpu.program import INT32, Argument, addresses, pointer, size_like
from riffle8.backends.gpu.scale_grid import ScaleGrid
from riffle8.backends.kernel import LinearOperands
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.formats import FORMATS, HALF_DTYPES, dtype_name
from riffle8.layouts import MFMA16, MFMA32
from riffle8.problem import LinearProblem

LANES = 64
PACK_BYTES = 16  # what a lane fetches in one load, and the width of a tile in both layouts
LARGEST_TILE = 256  # rows or columns


@dataclass(frozen=True)
class ComputeUnit:
    units_per_chiplet: int
    lds_bytes_per_cycle: int  # four from each bank
    products_per_cycle: int  # of bytes, in one SIMD
    loads_packs_into_lds: bool  # without passing through registers


COMPUTE_UNITS = {
    "gfx942": ComputeUnit(38, 128, 512, loads_packs_into_lds=False),
    "gfx950": ComputeUnit(32, 256, 1024, loads_packs_into_lds=True),
}


def step_of(problem: LinearProblem) -> int:
    """The elements of K that a wave multiplies at a time: up to a cache line of each row of x."""
    return min(problem.longest_step, 128 // problem.x_dtype.itemsize)


@dataclass(frozen=True)
class Instruction:
    """An MFMA instruction: `[size, depth]` times `[depth, size]`."""

    version: int  # of CDNA
    size: int
    depth: int
    # gfx950's FP8 instruction of twice the rate is told its operands' formats by name.
    x_format: str | None = None
    w_format: str | None = None

    @staticmethod
    def deepest(problem: LinearProblem, *, batched: bool = False) -> "Instruction":
        """`batched` says that waves split K, which Triton cannot do with the named formats."""
        size, itemsize = problem.layout.tile_rows, problem.x_dtype.itemsize
        lanes_along_k = LANES // size
        if problem.hardware.arch == "gfx942":
            return Instruction(3, size, 8 * lanes_along_k // itemsize)
        if problem.is_integer or itemsize == 2:
            return Instruction(4, size, 16 * lanes_along_k // itemsize)
        if batched or problem.longest_step < 32 * lanes_along_k:
            return Instruction(4, size, 8 * lanes_along_k)
        x_format, w_format = (
            "e4m3" if FORMATS[dtype].mantissa_bits == 3 else "e5m2"
            for dtype in (problem.x_dtype, problem.w_dtype)
        )
        return Instruction(4, size, 32 * lanes_along_k, x_format, w_format)


@dataclass(frozen=True)
class Product:
    instruction: Instruction
    tile_m: int
    tile_n: int
    step: int
    pack: int  # w's elements in PACK_BYTES. A lane multiplies as many of x's with them
    x_pack: int
    bank_rows: int  # how many rows of a step of x it takes to cover every bank of LDS
    chiplets: int
    experts: int  # 0 for a dense product
    x_stride: int
    padded_k: int
    x_scales: ScaleGrid
    w_scales: ScaleGrid
    is_integer: bool
    # Transposed, a lane holds four neighbouring columns of the result, which it stores at once.
    # To transpose, Triton 3.6 exchanges the operands but not their formats, so those must be equal.
    transposed: bool
    epilogue: Epilogue

    @staticmethod
    def of(
        problem: LinearProblem, instruction: Instruction, tile_m: int, tile_n: int, experts: int
    ) -> "Product":
        core, step = COMPUTE_UNITS[problem.hardware.arch], step_of(problem)
        return Product(
            instruction,
            tile_m,
            tile_n,
            step,
            PACK_BYTES // problem.w_dtype.itemsize,
            PACK_BYTES // problem.x_dtype.itemsize,
            core.lds_bytes_per_cycle // (step * problem.x_dtype.itemsize),
            ceil_div(problem.hardware.processors, core.units_per_chiplet),
            experts,
            aligned_stride(problem.k, problem.x_dtype.itemsize),
            problem.padded_k,
            *ScaleGrid.of(problem),
            problem.is_integer,
            problem.weight_only or problem.x_dtype == problem.w_dtype,
            Epilogue.of(problem),
        )

    @property
    def groups(self) -> int:
        """Room for the experts and for the rows that none takes, in whole registers."""
        return max(next_power_of_two(self.experts + 1), LANES)

    @property
    def scales_each_step(self) -> bool:
        return self.x_scales.k_blocks > 1 or self.w_scales.k_blocks > 1

    @property
    def sums_integers(self) -> bool:
        return self.is_integer and not self.scales_each_step

    @property
    def tile_shares_w_scale(self) -> bool:
        return (self.w_scales.block_rows or 0) % self.tile_n == 0


def declines_product(problem: LinearProblem) -> str | None:
    layout, hardware = problem.layout, problem.hardware
    if layout not in (MFMA16, MFMA32):
        return f"reads the mfma16 or mfma32 layout, not {layout.name}; r8.preshuffle(w) gives it"
    if problem.w_block is None:
        if problem.x_dtype != problem.w_dtype:
            return f"takes an x of the weight's own dtype, {dtype_name(problem.w_dtype)}"
    elif problem.weight_only and problem.x_dtype not in HALF_DTYPES:
        return f"takes an x of 8 or 16 bits, not {dtype_name(problem.x_dtype)}"
    for dtype in (problem.x_dtype, problem.w_dtype):
        # Triton would convert the other dialect in software, and multiply in 16 bits.
        if not is_native(dtype, hardware):
            return f"{hardware.arch} does not multiply {dtype_name(dtype)}; r8.to_dialect converts"
    if problem.longest_step < layout.padded_row_bytes:
        return f"scale blocks must span a multiple of {layout.padded_row_bytes} along K"
    if problem.zero_point and problem.scales_vary_along_k:
        return "takes a zero point only with row or tensor scales"
    if problem.may_overflow_int32 and not problem.scales_vary_along_k:
        return "sums of this length can overflow int32"
    # Each program starts from its own tile's 64-bit address, so only a tile has to stay in reach.
    longest_row = max(problem.padded_k * problem.x_dtype.itemsize, problem.n * 4)
    if LARGEST_TILE * longest_row >= 2**31 - PACK_BYTES or problem.m >= 2**31 - LARGEST_TILE:
        return "a tile's rows must lie within the 2 GiB that a buffer offset reaches"
    return None


def product_arguments(
    problem: LinearProblem, out: torch.dtype, experts: int
) -> tuple[Argument | None, ...]:
    """The types of a `LinearOperands`, then of the experts' offsets, M and N."""
    matrices = (pointer(each, aligned=True) for each in (problem.x_dtype, problem.w_dtype, out))
    offsets = pointer(torch.int32 if experts else None)
    return *operand_arguments(problem, *matrices), offsets, INT32, size_like(problem.n)


def bind_product(
    problem: LinearProblem, launch: Callable[..., None], programs: int, *more: int
) -> Callable[..., None]:
    """For a kernel that takes those arguments, and then `more`."""
    sizes = problem.m, problem.n, *more

    def run(operands: LinearOperands, offsets: Tensor | None = None) -> None:
        x = with_aligned_rows(operands.x, problem.k)
        launch(programs, *addresses((x, *operands[1:], offsets)), *sizes)

    return run
