"""How the plain product is tiled, and which tiling suits a problem."""

from dataclasses import dataclass

from riffle8.backends.gpu.codes import is_native
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.formats import HALF_DTYPES
from riffle8.problem import LinearProblem

SHORTEST_STEP = 32  # the K of one 8-bit matrix instruction
_PRECISE_STEP = 128  # how many FP8 products a tensor core may sum before float32 takes over
_FEW_ROWS = 64
_FEW_ROWS_SHARED_BYTES = 99 * 1024  # all that a GeForce has; larger GPUs then hold two programs


@dataclass(frozen=True)
class LinearConfig:
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    splits: int = 1  # of K, among programs

    def tiles(self, problem: LinearProblem) -> int:
        return ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n)


def default_config(problem: LinearProblem) -> LinearConfig:
    m, n, processors = problem.m, problem.n, problem.hardware.processors
    if m <= _FEW_ROWS:
        # Narrow where it takes that for every processor to have weights to read.
        is_wide = n >= 64 * 2 * processors or (_widens_only_w(problem) and m > 16)
        return _fit(problem, max(next_power_of_two(m), 16), 64 if is_wide else 32)
    if ceil_div(m, 128) * ceil_div(n, 128) < processors:
        return _fit(problem, 64, 64)
    is_vast = ceil_div(m, 256) * ceil_div(n, 128) >= 2 * processors
    if is_vast and _widens_only_w(problem) and not problem.scales_vary_along_k:
        return _fit(problem, 256, 128)  # each weight is widened once for all of a tile's rows
    return _fit(problem, 128, 128)


def candidate_configs(problem: LinearProblem) -> list[LinearConfig]:
    tiles = [(16, 32), (16, 64), (32, 32), (32, 64), (64, 32), (64, 64), (64, 128), (128, 128)]
    if _widens_only_w(problem) and not problem.scales_vary_along_k:
        tiles.append((256, 128))
    return [_fit(problem, *tile) for tile in tiles]


def widens(problem: LinearProblem) -> bool:
    """Whether the operands become floats of 16 bits or more before they are multiplied."""
    hardware, dtypes = problem.hardware, (problem.x_dtype, problem.w_dtype)
    if hardware.vendor == "amd" and problem.x_dtype != problem.w_dtype:
        return True  # Triton 3.6 can give each of two FP8 operands the other's format
    return problem.weight_only or not all(is_native(each, hardware) for each in dtypes)


def sums_by_step(problem: LinearProblem) -> bool:
    """Whether each step's sum is scaled, and added to the others in float32."""
    is_fp8 = not (widens(problem) or problem.is_integer)
    has_short_sums = is_fp8 and problem.hardware.vendor == "nvidia"
    return problem.scales_vary_along_k or (has_short_sums and not problem.fast_accum)


def weights_first(problem: LinearProblem, config: LinearConfig) -> bool:
    """NVIDIA's first operand has 16 or 64 rows, and is the one that wgmma takes from registers."""
    if problem.hardware.vendor != "nvidia":
        return False
    is_flat = config.tile_m < config.tile_n
    return is_flat or (_widens_only_w(problem) and config.tile_n >= 64)


def _widens_only_w(problem: LinearProblem) -> bool:
    return problem.x_dtype in HALF_DTYPES and problem.hardware.arch == "sm_90"


def _fit(problem: LinearProblem, tile_m: int, tile_n: int) -> LinearConfig:
    """A configuration for this tile that fits the architecture's shared memory."""
    hardware, itemsize = problem.hardware, problem.x_dtype.itemsize
    tile_k, is_small = problem.longest_step, tile_m * tile_n <= 64 * 64
    if not is_small or itemsize == 4:
        tile_k = min(tile_k, _PRECISE_STEP // itemsize)
    warps = 8 if tile_m >= 128 else 4
    if hardware.vendor == "amd":
        if hardware.lanes == 32:
            tile_k = SHORTEST_STEP  # RDNA holds whole rows in each lane; longer ones spill
        stages = hardware.shared_memory // ((tile_m * itemsize + tile_n) * tile_k) - 2
        return LinearConfig(tile_m, tile_n, tile_k, warps, min(max(stages, 1), 2))

    if is_small and problem.k > 1024 and not (sums_by_step(problem) or widens(problem)):
        tile_k = 256
    room = (
        min(hardware.shared_memory, _FEW_ROWS_SHARED_BYTES) if is_small else hardware.shared_memory
    )
    if room <= _FEW_ROWS_SHARED_BYTES and not is_small:
        tile_k = min(tile_k, 64)  # for a pipeline of some depth
    # Operands that are widened may pass through shared memory once more.
    spare = 2 if widens(problem) else 0
    stages = (room - 3 * 1024) // ((tile_m * itemsize + tile_n) * tile_k) - spare
    return LinearConfig(tile_m, tile_n, tile_k, warps, min(max(stages, 2), 5))
