"""The product for few rows, which is as fast as the weights can be read.

wgmma's first operand has 64 rows, but 64 weight rows a program would leave SMs idle at N = 4096.
So the K axis is folded into those rows. With a fold of 2, the operand holds 32 weight rows at two
consecutive 128-byte chunks of K, the other operand holds x's rows at the same two chunks, and the
blocks on the product's diagonal are the ones wanted:

                     x, chunk 0   x, chunk 1
      w, chunk 0   [   wanted        waste   ]
      w, chunk 1   [   waste         wanted  ]

The waste costs nothing, since the tensor cores wait for memory anyway. It is a split of K across
the warps of one program: no workspace, no atomics, and the same bits every time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from riffle8.backends.gpu.aligned_rows import aligned_stride, aligning_rows
from riffle8.backends.gpu.codes import Encoding, encode, larger, scale_for
from riffle8.backends.gpu.epilogue import (
    Epilogue,
    apply_terms,
    column_terms,
    finish,
    operand_arguments,
    row_terms,
    stored_dtype,
)
from riffle8.backends.gpu.program import (
    INT32,
    Program,
    TritonKernel,
    linear_launch,
    pointer,
)
from riffle8.backends.gpu.rotation import rotate_runs
from riffle8.backends.hopper.operands import declines_codes
from riffle8.backends.hopper.small_m_config import SmallMConfig, candidate_configs, default_config
from riffle8.backends.kernel import LinearLaunch
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.compat.gluon import barrier, copy_to_shared, reinterpret
from riffle8.problem import LinearProblem, QuantizeLinearProblem, QuantizeProblem

_MOST_ROWS = 16
_MOST_RESIDENT_CODES = 16384  # 128 for each thread, which holds them as floats to quantize them

_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 8, 2))
_COPY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_WEIGHT_TILE = gl.constexpr(128 * 128)


@dataclass(frozen=True)
class _Constants:
    config: SmallMConfig
    x_stride: int
    k_chunks: int
    steps: int  # stages' worth of K
    epilogue: Epilogue
    is_integer: bool
    encoding: Encoding | None  # if x comes as floats
    rotated_columns: int
    resident_chunks: int


@gluon.jit
def _fetch_weights(
    w_tiles: gl.shared_memory_descriptor,
    w_ptr: gl.tensor,
    turn: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Start the copy of this program's `turn`-th stage of weights, counted across its tiles."""
    CONFIG: gl.constexpr = C.config
    tile = gl.program_id(0) + turn // C.steps * gl.num_programs(0)
    first_row, first_chunk = tile * CONFIG.tile_n, turn % C.steps * CONFIG.chunks
    source = w_ptr + (first_row // 128).to(gl.int64) * (C.k_chunks * _WEIGHT_TILE)
    source += first_chunk * _WEIGHT_TILE + first_row % 128 * 128
    lane = gl.arange(0, 64, gl.SliceLayout(1, _COPY))[:, None]
    byte = gl.arange(0, 128, gl.SliceLayout(0, _COPY))[None, :]
    for product in gl.static_range(CONFIG.depth):
        chunk = product * CONFIG.fold + lane // CONFIG.tile_n
        wanted = first_row < n
        if C.k_chunks % CONFIG.chunks != 0:
            wanted &= first_chunk + chunk < C.k_chunks
        copy_to_shared(
            w_tiles.index(turn % CONFIG.stages * CONFIG.depth + product),
            source + (chunk * _WEIGHT_TILE + lane % CONFIG.tile_n * 128 + byte),
            wanted,
        )


@gluon.jit
def _fetch_inputs(
    x_tiles: gl.shared_memory_descriptor,
    x_ptr: gl.tensor,
    turn: gl.tensor,
    m: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    lane = gl.arange(0, CONFIG.columns, gl.SliceLayout(1, _COPY))[:, None]
    byte = gl.arange(0, 128, gl.SliceLayout(0, _COPY))[None, :]
    row, first_k = lane % CONFIG.tile_m, turn % C.steps * (CONFIG.chunks * 128)
    for product in gl.static_range(CONFIG.depth):
        k = (product * CONFIG.fold + lane // CONFIG.tile_m) * 128 + byte
        wanted = row < m
        if C.x_stride % (CONFIG.chunks * 128) != 0:
            wanted &= first_k + k < C.x_stride
        copy_to_shared(
            x_tiles.index(turn % CONFIG.stages * CONFIG.depth + product),
            x_ptr + first_k + (row * C.x_stride + k),
            wanted,
        )


@gluon.jit
def _quantize_inputs(
    x_ptr: gl.tensor, m: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """All of x as tiles of codes in shared memory, and its scales. Each program makes its own."""
    ROWS: gl.constexpr = C.config.tile_m
    COLUMNS: gl.constexpr = C.config.columns
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [2, 1, 16], [4, 1, 1], [2, 0, 1])
    chunk = gl.arange(0, C.resident_chunks, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    row = gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    lane = gl.arange(0, 128, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    k = chunk[:, None, None] * 128 + lane[None, None, :]
    x = gl.load(x_ptr + row * C.x_stride + k, (row < m) & (k < C.x_stride), 0.0).to(gl.float32)
    rotated = rotate_runs(x, k + row * 0, C.rotated_columns, C.x_stride)
    x = gl.convert_layout(rotated, LAYOUT, assert_trivial=True)

    amax = gl.reduce(gl.reduce(gl.abs(x), 0, larger, keep_dims=True), 2, larger, keep_dims=True)
    scale = scale_for(amax, None, C.encoding.format.qmax)
    codes = encode(x, scale, C.encoding).to(DTYPE, bitcast=True)
    codes = codes.reshape([C.resident_chunks * ROWS, 128])
    resident = gl.allocate_shared_memory(DTYPE, codes.shape, _SHARED, codes)
    tiles = reinterpret(resident, DTYPE, [codes.shape[0] // COLUMNS, COLUMNS, 128], _SHARED)
    return tiles, scale.reshape([ROWS])


@gluon.jit
def _hidden(STEPS: gl.constexpr, m: gl.tensor) -> gl.tensor:
    """STEPS, in a form that ptxas cannot count: unrolling three INT8 steps, it loses a product.

    A `nounroll` pragma acts only at the very start of a loop, where LLVM may put other things.
    """
    return STEPS + gl.minimum(m, 0) if STEPS > 1 else STEPS


@gluon.jit
def _linear_small_m_kernel(
    x_ptr: gl.tensor,  # [m, x_stride] codes, or floats
    x_scale_ptr: gl.tensor,  # the operands are those of LinearOperands; None for floats
    x_zero_point_ptr: gl.tensor,
    w_ptr: gl.tensor,  # [n, K] in the hopper layout
    w_scale_ptr: gl.tensor,
    w_sums_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,  # [m, n]
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    TILE_M: gl.constexpr = CONFIG.tile_m
    TILE_N: gl.constexpr = CONFIG.tile_n
    DEPTH: gl.constexpr = CONFIG.depth
    STAGES: gl.constexpr = CONFIG.stages
    COLUMNS: gl.constexpr = CONFIG.columns
    RESIDENT: gl.constexpr = C.encoding is not None
    SUM: gl.constexpr = gl.int32 if C.is_integer else gl.float32
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32])
    OUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [1, 4], [0, 1])
    out_row = gl.arange(0, TILE_M, gl.SliceLayout(0, OUT))

    # The weights stream in while the previous kernel still runs; nothing else may be read yet.
    w_tiles = gl.allocate_shared_memory(w_ptr.dtype.element_ty, [STAGES * DEPTH, 64, 128], _SHARED)
    for early in gl.static_range(STAGES - 1):
        _fetch_weights(w_tiles, w_ptr, gl.to_tensor(early), n, C)
        if RESIDENT:
            async_copy.commit_group()
    gdc_wait()
    gdc_launch_dependents()

    if RESIDENT:
        x_tiles, x_scale = _quantize_inputs(x_ptr, m, w_ptr.dtype.element_ty, C)
        of_rows = gl.convert_layout(x_scale, gl.SliceLayout(0, OUT)), out_row * 0
    else:
        X: gl.constexpr = x_ptr.dtype.element_ty
        x_tiles = gl.allocate_shared_memory(X, [STAGES * DEPTH, COLUMNS, 128], _SHARED)
        for early in gl.static_range(STAGES - 1):
            _fetch_inputs(x_tiles, x_ptr, gl.to_tensor(early), m, C)
            async_copy.commit_group()
        of_rows = row_terms(x_scale_ptr, x_zero_point_ptr, gl.minimum(out_row, m - 1), C.epilogue)

    w_chunk = gl.arange(0, 64, gl.SliceLayout(1, MMA))[:, None] // TILE_N
    x_chunk = gl.arange(0, COLUMNS, gl.SliceLayout(0, MMA))[None, :] // TILE_M
    zeros = gl.zeros([64, COLUMNS], SUM, MMA)
    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(n, TILE_N), gl.num_programs(0)):
        # Asked for now, these have arrived when the sums are ready.
        out_column = tile * TILE_N + gl.arange(0, TILE_N, gl.SliceLayout(1, OUT))
        column = gl.minimum(out_column, n - 1)
        of_columns = column_terms(w_scale_ptr, w_sums_ptr, bias_ptr, column, C.epilogue)

        sums = zeros
        for step in range(_hidden(C.steps, m)):
            async_copy.wait_group(STAGES - 2)
            fence_async_shared()
            barrier()
            first_w = turn % STAGES * DEPTH
            first_x = step * CONFIG.x_tiles if RESIDENT else first_w
            products = ()
            for index in gl.static_range(DEPTH):
                w = w_tiles.index(first_w + index)
                x = x_tiles.index(first_x + index * CONFIG.x_tiles // DEPTH).permute((1, 0))
                products += (warpgroup_mma(w, x, zeros, use_acc=False, is_async=True),)  # type: ignore[assignment]
            # The barrier above also says that every warp has done with the stage refilled here.
            _fetch_weights(w_tiles, w_ptr, turn + STAGES - 1, n, C)
            if not RESIDENT:
                _fetch_inputs(x_tiles, x_ptr, turn + STAGES - 1, m, C)
            async_copy.commit_group()

            # Each product spans 128 of K, which is all that FP8 tensor cores sum precisely.
            products = warpgroup_mma_wait(0, products)
            for index in gl.static_range(DEPTH):
                shift = index * CONFIG.fold % (COLUMNS // TILE_M)
                sums += gl.where(x_chunk == w_chunk + shift, products[index], zeros)
            turn += 1

        blocks = sums.reshape([CONFIG.fold, TILE_N, COLUMNS // TILE_M, TILE_M])
        total = gl.convert_layout(gl.sum(gl.sum(blocks, 2), 0), OUT)
        y = apply_terms(total, of_rows, of_columns, 1, C.epilogue)
        inside = (out_row < m)[None, :] & (out_column < n)[:, None]
        y = finish(y, inside, out_scale_ptr, amax_ptr, C.epilogue.output)
        gl.store(out_ptr + out_row.to(gl.int64)[None, :] * n + out_column[:, None], y, inside)
    async_copy.wait_group(0)


class SmallMLinear(TritonKernel[LinearProblem, SmallMConfig, LinearLaunch]):
    name = "hopper.linear_small_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.m > _MOST_ROWS:
            return f"is for at most {_MOST_ROWS} rows"
        return _declines(problem)

    def default_config(self, problem: LinearProblem) -> SmallMConfig:
        return default_config(problem, resident=False)

    def configs(self, problem: LinearProblem) -> Sequence[SmallMConfig]:
        return candidate_configs(problem, resident=False)

    def program(self, problem: LinearProblem, config: SmallMConfig) -> Program:
        return _program(problem, config, None)

    def bind(
        self, problem: LinearProblem, config: SmallMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        return aligning_rows(_bind(problem, config, launch), problem)


class SmallMQuantizeLinear(TritonKernel[QuantizeLinearProblem, SmallMConfig, LinearLaunch]):
    """The same kernel, with every program quantizing x for itself while its weights arrive."""

    name = "hopper.quantize_linear_small_m"
    solves = QuantizeLinearProblem

    def declines(self, problem: QuantizeLinearProblem) -> str | None:
        inputs = problem.quantize
        if reason := _declines(problem.linear):
            return reason
        if (
            inputs.scaling != "computed"
            or inputs.block_rows != 1
            or inputs.amax_limit
            or inputs.zero_point
        ):
            return "computes plain row scales only"
        rows = next_power_of_two(inputs.rows)
        if rows > 4 or rows * next_power_of_two(inputs.columns) > _MOST_RESIDENT_CODES:
            return "x is too large for every program to quantize"
        return None

    def default_config(self, problem: QuantizeLinearProblem) -> SmallMConfig:
        return default_config(problem.linear, resident=True)

    def configs(self, problem: QuantizeLinearProblem) -> Sequence[SmallMConfig]:
        return candidate_configs(problem.linear, resident=True)

    def program(self, problem: QuantizeLinearProblem, config: SmallMConfig) -> Program:
        return _program(problem.linear, config, problem.quantize)

    def bind(
        self, problem: QuantizeLinearProblem, config: SmallMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        return _bind(problem.linear, config, launch)


def _declines(problem: LinearProblem) -> str | None:
    if reason := declines_codes(problem):
        return reason
    return "takes row or tensor scales" if problem.scales_vary_along_k else None


def _program(
    problem: LinearProblem, config: SmallMConfig, inputs: QuantizeProblem | None
) -> Program:
    x_dtype, encoding = (inputs.dtype, Encoding.of(inputs)) if inputs else (problem.x_dtype, None)
    k_chunks = problem.padded_k // 128
    steps = ceil_div(k_chunks, config.chunks)
    constants = _Constants(
        replace(config, programs_per_sm=1),  # which only the launch needs
        problem.k if encoding else aligned_stride(problem.k),
        k_chunks,
        steps,
        Epilogue.of(problem),
        problem.is_integer,
        encoding,
        inputs.rotated_columns if inputs else 0,
        resident_chunks=next_power_of_two(steps * config.chunks),
    )
    x, w = pointer(x_dtype, aligned=True), pointer(problem.w_dtype, aligned=True)
    _, x_scale, *others = operand_arguments(problem, x, w, pointer(stored_dtype(problem)))
    arguments = (x, None if encoding else x_scale, *others, INT32, INT32)
    return Program(_linear_small_m_kernel, arguments, constants, warps=4, dependent_launch=True)


def _bind(
    problem: LinearProblem, config: SmallMConfig, launch: Callable[..., None]
) -> LinearLaunch:
    tiles = ceil_div(problem.n, config.tile_n)
    # The fewest programs that finish in as few rounds, so that all of them finish together.
    programs = ceil_div(
        tiles, ceil_div(tiles, problem.hardware.processors * config.programs_per_sm)
    )
    m, n = problem.m, problem.n
    return linear_launch(lambda *operands: launch(programs, *operands, m, n))
