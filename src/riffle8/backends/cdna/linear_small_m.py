"""The product for a few rows, which memory bounds.

Tiles are narrow and the waves of a program split K, so that nothing is fetched twice and the loop
needs neither LDS nor a barrier. Each wave keeps several steps in flight, in a ring of registers.

Where tiles are too few to occupy every compute unit, programs split K as well. They then store
bare sums, which a second launch adds up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from riffle8.backends.cdna.occupancy import MOST_SMALL_ROWS, SmallMConfig, small_m_configs
from riffle8.backends.cdna.product import (
    LANES,
    Instruction,
    Product,
    bind_product,
    declines_product,
    product_arguments,
)
from riffle8.backends.cdna.steps import (
    accumulate,
    clear_tile,
    finish_tile,
    load,
    load_step_scales,
    pin_loads,
    pinned,
    store_tile,
    w_access,
    x_access,
)
from riffle8.backends.cdna.tiles import Span, Tile, own_tile, span, weights_of
from riffle8.backends.gpu.epilogue import stored_dtype
from riffle8.backends.gpu.gluon_tiles import warp_tile_indices
from riffle8.backends.gpu.program import INT32, Program
from riffle8.backends.gpu.split_k import SplitsK, sums_dtype
from riffle8.backends.kernel import LinearLaunch
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class _Constants:
    product: Product
    config: SmallMConfig
    lane_columns: int  # how many neighbouring results a lane stores


@gluon.jit
def _fetch(
    pointers: gl.tuple,
    rows: Span,
    columns: Span,
    first_k: gl.tensor,
    SUMS: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """For each wave, one step of x, of w and of their scales."""
    P: gl.constexpr = C.product
    x_ptr, x_scale_ptr, w_ptr, w_scale_ptr = pointers
    # Loads arrive in order. Scales go first, so that an early wait for one holds up nothing else.
    wave, row, column = warp_tile_indices(SUMS, P.tile_m, P.tile_n)
    k = first_k + wave * P.step
    scales = load_step_scales(x_scale_ptr, w_scale_ptr, rows, columns, row, column, k, P)
    pin_loads()
    wave, k, column = warp_tile_indices(gl.DotOperandLayout(1, SUMS, P.pack), P.step, P.tile_n)
    # Each weight is read once, so it should not push x out of the caches.
    w = load(w_access(w_ptr, columns, column, wave * P.step + k, first_k, P), ".cg")
    wave, row, k = warp_tile_indices(gl.DotOperandLayout(0, SUMS, P.pack), P.tile_m, P.step)
    x = load(x_access(x_ptr, rows, row, wave * P.step + k, first_k, P))
    pin_loads()
    return x, w, scales


@gluon.jit
def _sum_split(
    pointers: gl.tuple,
    rows: Span,
    columns: Span,
    split: gl.tensor,
    laps: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """`[waves, tile_m, tile_n]`: each wave's sums over its steps of this split of K."""
    P: gl.constexpr = C.product
    WAVES: gl.constexpr = C.config.waves
    RING: gl.constexpr = C.config.steps_ahead
    SIZE: gl.constexpr = P.instruction.size
    SUMS: gl.constexpr = gl.amd.AMDMFMALayout(
        P.instruction.version, [SIZE, SIZE, P.instruction.depth], P.transposed, [WAVES, 1, 1]
    )
    # Splits take turns along K, so whatever any of them fetches after its last step lies past K.
    STRIDE: gl.constexpr = C.config.splits * WAVES * P.step
    first_k = split * (WAVES * P.step)

    gl.assume(laps > 0)  # or the first loads sink past the loop's guard, and lose their order
    ring: gl.tuple = ()
    for slot in gl.static_range(RING):
        ring += (_fetch(pointers, rows, columns, first_k + slot * STRIDE, SUMS, C),)
    sums = gl.zeros([WAVES, P.tile_m, P.tile_n], gl.int32 if P.sums_integers else gl.float32, SUMS)
    # A whole lap is unrolled. Rotating the ring would copy registers, and so wait for their loads.
    for lap in range(laps):
        refilled: gl.tuple = ()
        for slot in gl.static_range(RING):
            x, w, scales = ring[slot]
            sums = accumulate(sums if P.scales_each_step else pinned(sums), x, w, scales, P)
            k = first_k + ((lap + 1) * RING + slot) * STRIDE
            refilled += (_fetch(pointers, rows, columns, k, SUMS, C),)
        ring = refilled
    return sums


@gluon.jit
def _linear_small_m_kernel(
    x_ptr: gl.tensor,  # [m, x_stride]
    x_scale_ptr: gl.tensor,  # [m / block_rows, k_blocks] float32, or None
    x_zero_point_ptr: gl.tensor,  # [m / block_rows] int32, or None
    w_ptr: gl.tensor,  # [n, K] in the instruction's layout
    w_scale_ptr: gl.tensor,  # [n / block_rows, k_blocks] float32, or None
    w_sums_ptr: gl.tensor,  # [n] int32, or None
    bias_ptr: gl.tensor,  # [n], or None
    out_ptr: gl.tensor,  # [m, n], or [splits, m, n] for bare sums
    out_scale_ptr: gl.tensor,  # one float32, or None
    amax_ptr: gl.tensor,  # or None
    offsets_ptr: gl.tensor,  # [experts] int32, or None. With it, w has a leading axis of experts
    m: gl.tensor,
    n: gl.tensor,
    # Of the ring. Were it a constant, LLVM would unroll the loop and let the ring run empty.
    laps: gl.tensor,
    C: gl.constexpr,
) -> None:
    P: gl.constexpr = C.product
    WAVES: gl.constexpr = C.config.waves
    SPLITS: gl.constexpr = C.config.splits
    ACROSS: gl.constexpr = P.tile_n // C.lane_columns
    # Here one lane holds every wave's sum for its elements.
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [WAVES, 1, C.lane_columns], [1, 64 // ACROSS, ACROSS], [1, WAVES, 1], [2, 1, 0]
    )
    split = gl.program_id(0) % SPLITS
    if offsets_ptr is None:
        zero = gl.to_tensor(0)
        tile = Tile(span(zero, m, P.tile_m), span(gl.program_id(0) // SPLITS, n, P.tile_n), zero)
    else:
        tile = own_tile(offsets_ptr, m, n, P)
        if tile.expert == P.experts:
            clear_tile(out_ptr, tile, n, P)
            return
    w_ptr, w_scale_ptr = weights_of(tile, w_ptr, w_scale_ptr, n, P)

    pointers = (x_ptr, x_scale_ptr, w_ptr, w_scale_ptr)
    by_wave = _sum_split(pointers, tile.rows, tile.columns, split, laps, C)
    sums = gl.sum(gl.convert_layout(by_wave, GATHERED), 0)
    if SPLITS > 1:
        store_tile(sums, out_ptr + split.to(gl.int64) * m * n, tile, n)
    else:
        finish_tile(
            sums, x_scale_ptr, x_zero_point_ptr, w_scale_ptr, w_sums_ptr, bias_ptr, out_ptr,
            out_scale_ptr, amax_ptr, tile, n, P,
        )  # fmt: skip


def small_m_program(problem: LinearProblem, config: SmallMConfig, experts: int = 0) -> Program:
    instruction = Instruction.deepest(problem, batched=True)
    constants = _Constants(
        Product.of(problem, instruction, config.tile_m, config.tile_n, experts),
        config,
        lane_columns=min(config.tile_m * config.tile_n // (config.waves * LANES), 4),
    )
    out = stored_dtype(problem) if config.splits == 1 else sums_dtype(problem)
    arguments = (*product_arguments(problem, out, experts), INT32)
    return Program(_linear_small_m_kernel, arguments, constants, config.waves)


class SmallMLinear(SplitsK[SmallMConfig]):
    name = "cdna.linear_small_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.m > MOST_SMALL_ROWS:
            return f"takes at most {MOST_SMALL_ROWS} rows"
        return declines_product(problem)

    def default_config(self, problem: LinearProblem) -> SmallMConfig:
        return small_m_configs(problem)[0]

    def configs(self, problem: LinearProblem) -> Sequence[SmallMConfig]:
        return small_m_configs(problem)

    def program(self, problem: LinearProblem, config: SmallMConfig) -> Program:
        return small_m_program(problem, config)

    def bind(
        self, problem: LinearProblem, config: SmallMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        return bind_product(problem, launch, config.programs(problem), config.laps(problem))
