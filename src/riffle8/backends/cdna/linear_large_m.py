"""The product for many rows, which the matrix cores bound.

Waves split N, so each weight is fetched by one wave, straight into its matrix operands and one
step ahead. All waves need all of x, which passes through two buffers in LDS: while one is
multiplied, the next step's x is written to the other, and the one after that is fetched. That takes
one barrier a step. The largest tiles have a kernel of their own, in `linear_quadrants.py`.
"""

from collections.abc import Callable, Sequence

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from riffle8.backends.cdna.linear_quadrants import linear_quadrants_kernel
from riffle8.backends.cdna.occupancy import LargeMConfig, QuadrantsConfig, large_m_configs
from riffle8.backends.cdna.product import (
    Instruction,
    Product,
    bind_product,
    declines_product,
    product_arguments,
)
from riffle8.backends.cdna.steps import (
    accumulate,
    clear_tile,
    fetched_layout,
    finish_tile,
    load,
    load_step_scales,
    pin_loads,
    swizzled_layout,
    tile_indices,
    w_access,
    x_access,
)
from riffle8.backends.cdna.tiles import own_tile, weights_of
from riffle8.backends.gpu.epilogue import stored_dtype
from riffle8.backends.gpu.program import Program, TritonKernel
from riffle8.backends.kernel import LinearLaunch
from riffle8.problem import LinearProblem


@gluon.jit
def _linear_large_m_kernel(
    x_ptr: gl.tensor,  # [m, x_stride]
    x_scale_ptr: gl.tensor,  # [m / block_rows, k_blocks] float32, or None
    x_zero_point_ptr: gl.tensor,  # [m / block_rows] int32, or None
    w_ptr: gl.tensor,  # [n, K] in the instruction's layout
    w_scale_ptr: gl.tensor,  # [n / block_rows, k_blocks] float32, or None
    w_sums_ptr: gl.tensor,  # [n] int32, or None
    bias_ptr: gl.tensor,  # [n], or None
    out_ptr: gl.tensor,  # [m, n]
    out_scale_ptr: gl.tensor,  # one float32, or None
    amax_ptr: gl.tensor,  # or None
    offsets_ptr: gl.tensor,  # [experts] int32, or None. With it, w has a leading axis of experts
    m: gl.tensor,
    n: gl.tensor,
    P: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = P.instruction.size
    SUMS: gl.constexpr = gl.amd.AMDMFMALayout(
        P.instruction.version, [SIZE, SIZE, P.instruction.depth], P.transposed, [1, gl.num_warps()]
    )
    FETCHED: gl.constexpr = fetched_layout(P.x_pack, P.step, gl.num_warps())
    SWIZZLED: gl.constexpr = swizzled_layout(P.x_pack, P.step, P.bank_rows)
    tile = own_tile(offsets_ptr, m, n, P)
    if offsets_ptr is not None:  # noqa: SIM102  (only this test is settled when compiling)
        if tile.expert == P.experts:
            clear_tile(out_ptr, tile, n, P)
            return
    w_ptr, w_scale_ptr = weights_of(tile, w_ptr, w_scale_ptr, n, P)

    rows, columns = tile.rows, tile.columns
    x_row, x_k = tile_indices(FETCHED, P.tile_m, P.step)
    w_k, w_column = tile_indices(gl.DotOperandLayout(1, SUMS, P.pack), P.step, P.tile_n)
    row, column = tile_indices(SUMS, P.tile_m, P.tile_n)

    # Two allocations, and not one with an index, or Triton would add a barrier of its own.
    buffers = (
        gl.allocate_shared_memory(x_ptr.dtype.element_ty, [P.tile_m, P.step], SWIZZLED),
        gl.allocate_shared_memory(x_ptr.dtype.element_ty, [P.tile_m, P.step], SWIZZLED),
    )
    first_x = load(x_access(x_ptr, rows, x_row, x_k, 0, P))
    next_x = load(x_access(x_ptr, rows, x_row, x_k, P.step, P))
    w = load(w_access(w_ptr, columns, w_column, w_k, 0, P))
    scales = load_step_scales(x_scale_ptr, w_scale_ptr, rows, columns, row, column, 0, P)
    buffers[0].store(first_x)
    sums = gl.zeros([P.tile_m, P.tile_n], gl.int32 if P.sums_integers else gl.float32, SUMS)
    for pair in range(0, P.padded_k, 2 * P.step):
        for turn in gl.static_range(2):
            k = pair + (turn + 1) * P.step
            tl.debug_barrier()
            buffers[1 - turn].store(next_x)
            next_x = load(x_access(x_ptr, rows, x_row, x_k, k + P.step, P))
            next_w = load(w_access(w_ptr, columns, w_column, w_k, k, P))
            next_scales = load_step_scales(
                x_scale_ptr, w_scale_ptr, rows, columns, row, column, k, P
            )
            pin_loads()
            x = buffers[turn].load(gl.DotOperandLayout(0, SUMS, P.pack))
            sums = accumulate(sums, x, w, scales, P)
            w, scales = next_w, next_scales

    finish_tile(
        sums, x_scale_ptr, x_zero_point_ptr, w_scale_ptr, w_sums_ptr, bias_ptr, out_ptr,
        out_scale_ptr, amax_ptr, tile, n, P,
    )  # fmt: skip


def large_m_program(problem: LinearProblem, config: LargeMConfig, experts: int = 0) -> Program:
    instruction = Instruction.deepest(problem)
    product = Product.of(problem, instruction, config.tile_m, config.tile_n, experts)
    arguments = product_arguments(problem, stored_dtype(problem), experts)
    if isinstance(config, QuadrantsConfig):
        kernel = linear_quadrants_kernel
        return Program(kernel, arguments, product, config.waves, splits_registers=False)
    return Program(_linear_large_m_kernel, arguments, product, config.waves)


class LargeMLinear(TritonKernel[LinearProblem, LargeMConfig, LinearLaunch]):
    name = "cdna.linear_large_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        return declines_product(problem)

    def default_config(self, problem: LinearProblem) -> LargeMConfig:
        return large_m_configs(problem)[0]

    def configs(self, problem: LinearProblem) -> Sequence[LargeMConfig]:
        return large_m_configs(problem)

    def program(self, problem: LinearProblem, config: LargeMConfig) -> Program:
        return large_m_program(problem, config)

    def bind(
        self, problem: LinearProblem, config: LargeMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        return bind_product(problem, launch, config.programs(problem))
