"""How the kernels can be tiled, ranked by how well each tiling occupies the compute units.

The figures describe the hardware. None comes from timing these kernels.
"""

import math
from dataclasses import dataclass, replace

from riffle8.backends.cdna.product import COMPUTE_UNITS, LANES, PACK_BYTES, step_of
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.layouts import MFMA16
from riffle8.problem import GroupedLinearProblem, LinearProblem

MOST_SMALL_ROWS = 64

_SIMDS = 4  # in a compute unit; a wave stays on one
_REGISTERS = 512  # for each lane of a SIMD, which its waves share
_REGISTER_BYTES = 4 * LANES
_SPARE_REGISTERS = 32  # for indices, masks and the epilogue
_L2_BYTES_PER_CYCLE = 32  # to one compute unit, while all of them read
_MOST_STEPS_AHEAD = 4
_MOST_SPLITS = 16
# A second launch, as the bytes that a compute unit would fetch meanwhile.
_LAUNCH_BYTES = 48 * 1024


@dataclass(frozen=True)
class SmallMConfig:
    tile_m: int
    tile_n: int
    splits: int  # how many programs share the K of one tile
    steps_ahead: int
    waves: int = _SIMDS

    def programs(self, problem: LinearProblem) -> int:
        return ceil_div(problem.n, self.tile_n) * self.splits

    def steps(self, problem: LinearProblem) -> int:
        """Of each wave."""
        return ceil_div(problem.padded_k, self.splits * self.waves * step_of(problem))

    def laps(self, problem: LinearProblem) -> int:
        return ceil_div(self.steps(problem), self.steps_ahead)

    def registers(self, problem: LinearProblem) -> int:
        x_step, w_step = _step_bytes(problem)
        operands = self.tile_m * x_step + self.tile_n * w_step
        return _registers(problem, self.tile_m, self.tile_n, operands, self.steps_ahead)


@dataclass(frozen=True)
class LargeMConfig:
    tile_m: int
    tile_n: int
    waves: int

    def programs(self, problem: LinearProblem) -> int:
        return ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n)

    def registers(self, problem: LinearProblem) -> int:
        (x_step, w_step), columns = _step_bytes(problem), self.tile_n // self.waves
        x_fetched_and_read = (self.tile_m // self.waves + self.tile_m) * x_step // _REGISTER_BYTES
        return _registers(problem, self.tile_m, columns, columns * w_step, 2) + x_fetched_and_read

    def lds_traffic(self, problem: LinearProblem) -> int:
        """The bytes that are written and read in a step."""
        return (self.waves + 1) * self.tile_m * _step_bytes(problem)[0]

    def waves_per_simd(self, problem: LinearProblem) -> int:
        """How many there is room for."""
        programs = problem.hardware.shared_memory // (2 * self.tile_m * _step_bytes(problem)[0])
        return min(_REGISTERS // self.registers(problem), programs * self.waves // _SIMDS)


@dataclass(frozen=True)
class QuadrantsConfig(LargeMConfig):
    """Waves stand in two rows of four, and one program fills a compute unit."""

    tile_m: int = 256
    tile_n: int = 256
    waves: int = 8

    def lds_traffic(self, problem: LinearProblem) -> int:
        x_step, w_step = _step_bytes(problem)
        return (4 + 1) * self.tile_m * x_step + (2 + 1) * self.tile_n * w_step

    def waves_per_simd(self, problem: LinearProblem) -> int:
        return self.waves // _SIMDS


def small_m_configs(problem: LinearProblem) -> list[SmallMConfig]:
    """Best first: those that occupy every compute unit, then by what the busiest one fetches."""
    size, units = problem.layout.tile_rows, problem.hardware.processors
    tile_m, configs = max(next_power_of_two(problem.m), size), []
    # With the most rows, a step that is both widened and scaled spills from the widest tile.
    is_crowded = tile_m == MOST_SMALL_ROWS and problem.weight_only and problem.scales_vary_along_k
    for tile_n in (each for each in (16, 32, 64) if size <= each <= (32 if is_crowded else 64)):
        whole = SmallMConfig(tile_m, tile_n, 1, 1)
        enough = min(ceil_div(units, whole.programs(problem)), whole.steps(problem), _MOST_SPLITS)
        configs += [_ahead(problem, replace(whole, splits=each)) for each in {1, enough}]

    x_step, w_step = _step_bytes(problem)

    def cost(config: SmallMConfig) -> tuple[int, int]:
        programs = config.programs(problem)
        step = config.tile_n * w_step + config.tile_m // 4 * x_step  # x comes from L2
        fetched = ceil_div(programs, units) * config.steps(problem) * config.waves * step
        return max(units - programs, 0), fetched + _LAUNCH_BYTES * (config.splits > 1)

    return sorted((each for each in configs if each.registers(problem) <= _REGISTERS), key=cost)


def _ahead(problem: LinearProblem, config: SmallMConfig) -> SmallMConfig:
    """`config` with as many steps in flight as leave registers for a second wave on each SIMD."""
    steps, (x_step, w_step) = config.steps(problem), _step_bytes(problem)
    # Beside 16-bit inputs, a step holds half as many bytes of an 8-bit weight.
    for ahead in range(min(steps, _MOST_STEPS_AHEAD * x_step // w_step), 0, -1):
        config = replace(config, steps_ahead=ceil_div(steps, ceil_div(steps, ahead)))  # even laps
        if ahead <= 2 or config.registers(problem) <= _REGISTERS // 2:
            break
    return config


def large_m_configs(problem: LinearProblem) -> list[LargeMConfig]:
    """Best first, by the cycles that the busiest compute unit spends on one step along K."""
    core, (x_step, w_step) = COMPUTE_UNITS[problem.hardware.arch], _step_bytes(problem)
    tilings = (64, 64, 4), (64, 128, 4), (128, 128, 4), (128, 256, 4), (128, 256, 8)
    configs = [
        LargeMConfig(tile_m, tile_n, min(waves, tile_n // problem.layout.tile_rows))
        for tile_m, tile_n, waves in tilings
    ]
    if core.loads_packs_into_lds and _fits_in_quadrants(problem):
        configs.append(QuadrantsConfig())

    def cycles(config: LargeMConfig) -> int:
        tile_m, tile_n, waves = config.tile_m, config.tile_n, config.waves
        turns = ceil_div(config.programs(problem), problem.hardware.processors)
        multiplying = tile_m * tile_n * x_step // (core.products_per_cycle * min(waves, _SIMDS))
        sharing = config.lds_traffic(problem) // core.lds_bytes_per_cycle
        fetching = (tile_m * x_step + tile_n * w_step) // _L2_BYTES_PER_CYCLE
        # It takes a second wave on a SIMD to multiply while the first one waits for LDS.
        overlaps = min(config.waves_per_simd(problem), turns * waves // _SIMDS) > 1
        computing = max(multiplying, sharing) if overlaps else multiplying + sharing
        return turns * max(computing, fetching)

    def fits(config: LargeMConfig) -> bool:
        return config.waves_per_simd(problem) >= ceil_div(config.waves, _SIMDS)

    # Of equals, the largest tile fetches least.
    return sorted(filter(fits, reversed(configs)), key=cycles)


def _fits_in_quadrants(problem: LinearProblem) -> bool:
    """Their sums leave no registers to scale a step, to widen w, or for `mfma32`'s epilogue."""
    widens = problem.x_dtype.itemsize > problem.w_dtype.itemsize
    return problem.layout == MFMA16 and not (widens or problem.scales_vary_along_k)


def grouped_configs(problem: GroupedLinearProblem) -> list[SmallMConfig | LargeMConfig]:
    """Best first, for a somewhat fuller expert than the average on its share of the GPU."""
    product, busy = problem.linear, min(problem.experts, problem.linear.m)
    share = replace(product.hardware, processors=ceil_div(product.hardware.processors, busy))
    average = ceil_div(product.m, busy)
    # Counts of rows are spread by about their square root.
    one = replace(product, hardware=share, m=min(average + math.isqrt(average), product.m))
    few = small_m_configs(one) if one.m <= MOST_SMALL_ROWS else []
    return [*(each for each in few if each.splits == 1), *large_m_configs(one)]


def _step_bytes(problem: LinearProblem) -> tuple[int, int]:
    """In a row of x, and in one of w."""
    step = step_of(problem)
    return step * problem.x_dtype.itemsize, step * problem.w_dtype.itemsize


def _registers(
    problem: LinearProblem, rows: int, columns: int, operand_bytes: int, steps_held: int
) -> int:
    """An estimate for a wave that sums `rows` by `columns`, and fetches `operand_bytes` a step."""
    sums, step = rows * columns // LANES, operand_bytes // _REGISTER_BYTES
    offsets = 2 * operand_bytes // (LANES * PACK_BYTES)  # as computed, and once they are masked
    if problem.x_dtype.itemsize > problem.w_dtype.itemsize:
        sums += columns * _step_bytes(problem)[0] // _REGISTER_BYTES  # w, once it is widened
    if problem.scales_vary_along_k:
        size = problem.layout.tile_rows
        scales = rows // size + columns * size // LANES
        sums, step, offsets = 2 * sums, step + scales, offsets + scales
    return sums + steps_held * step + offsets + _SPARE_REGISTERS
