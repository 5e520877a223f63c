"""How the large-M kernel is tiled, and which tiling suits a problem."""

from dataclasses import dataclass, replace

from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import GroupedLinearProblem, LinearProblem

_SHARED_BYTES = 224 * 1024  # the rest of an SM's is for barriers and the epilogue's terms
_BATCH_CHUNKS = 4  # 16 bytes of each row's block scales


@dataclass(frozen=True)
class LargeMConfig:
    tile_m: int
    tile_n: int
    depth: int  # chunks of K in a stage; their products are in flight together
    stages: int
    splits: int = 1  # of K, among programs
    band: int = 8
    early: bool = False

    @property
    def consumers(self) -> int:
        return min(self.tile_m // 64, 2)

    @property
    def parts(self) -> int:
        """A consumer's runs of 64 rows."""
        return self.tile_m // 64 // self.consumers

    @property
    def has_staging(self) -> bool:
        """Whether the output is worth a buffer from which TMA stores it."""
        return self.tile_m >= 128 == self.tile_n

    def boxes(self, problem: LinearProblem) -> tuple[int, int]:
        """The rows of x in one copy, and the copies for a tile. Two cover an x that is shorter."""
        if problem.m >= self.tile_m:
            return self.tile_m, 1
        return max(next_power_of_two(problem.m) // 2, 8), 2

    def steps(self, problem: LinearProblem) -> int:
        return ceil_div(problem.padded_k, 128 * self.depth * self.splits)

    def tiles(self, problem: LinearProblem) -> int:
        return ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n) * self.splits


def _filled(tile_m: int, tile_n: int, depth: int) -> LargeMConfig:
    config = LargeMConfig(tile_m, tile_n, depth, 0)
    room = _SHARED_BYTES - config.consumers * 64 * tile_n * 2
    return replace(config, stages=room // ((tile_m + tile_n) * 128 * depth))


# Each with the nanoseconds that an H100 takes for 128 of K.
_CHUNK_TIME = {
    _filled(256, 128, 1): 790,
    _filled(128, 128, 1): 413,
    _filled(128, 64, 2): 270,
    _filled(64, 128, 2): 270,
    _filled(64, 64, 2): 180,
    _filled(64, 32, 4): 135,
    _filled(128, 128, 2): 380,
    # SWEEP
    **{
        replace(_filled(*a), early=True): 999
        for a in (
            (256, 128, 1),
            (128, 128, 1),
            (128, 128, 2),
            (128, 64, 2),
            (64, 64, 2),
            (64, 32, 4),
        )
    },
    replace(_filled(256, 128, 1), band=2): 999,
    replace(_filled(128, 128, 2), band=4): 999,
    replace(_filled(128, 128, 2), band=2): 999,
}


def candidate_configs(problem: LinearProblem) -> list[LargeMConfig]:
    found = []
    for config in _CHUNK_TIME:
        if (
            config.tiles(problem) > 8 * problem.hardware.processors
            and config.tile_n < 128 <= problem.m // 4
        ):
            continue
        if config.tile_m >= 2 * max(problem.m, 64) or not _has_registers(problem, config):
            continue
        for splits in (1, 2, 4, 8) if _CHUNK_TIME[config] < 999 else (1,):
            split = replace(config, splits=splits)
            fits_one_wave = split.tiles(problem) <= problem.hardware.processors
            if splits == 1 or (fits_one_wave and split.steps(problem) * config.depth >= 8):
                found.append(split)
    return found


def default_config(problem: LinearProblem) -> LargeMConfig:
    def time(config: LargeMConfig) -> float:
        waves = ceil_div(config.tiles(problem), problem.hardware.processors)
        chunks = config.steps(problem) * config.depth
        return waves * chunks * _CHUNK_TIME[replace(config, splits=1)] + 12000 * (config.splits > 1)

    return min(candidate_configs(problem), key=time)


def grouped_configs(problem: GroupedLinearProblem) -> list[LargeMConfig]:
    return [each for each in _CHUNK_TIME if _has_registers(problem.linear, each)]


def grouped_default(problem: GroupedLinearProblem) -> LargeMConfig:
    """For rows that are spread about evenly."""
    product = problem.linear
    groups = min(problem.experts, product.m)
    rows = product.m / groups

    def time(config: LargeMConfig) -> float:
        row_tiles = groups * max(rows / config.tile_m + 0.5, 1)
        waves = -(-row_tiles * ceil_div(product.n, config.tile_n) // product.hardware.processors)
        return waves * (config.steps(product) * config.depth * _CHUNK_TIME[config] + 600)

    return min(grouped_configs(problem), key=time)


def w_scales(problem: LinearProblem, config: LargeMConfig) -> int:
    """How many block scales a tile's columns have, for one chunk."""
    is_shared = (problem.w_block_rows or config.tile_n) % config.tile_n == 0
    return 1 if is_shared or problem.w_k_blocks == 1 else config.tile_n


def scale_batches(problem: LinearProblem, config: LargeMConfig) -> tuple[int, int]:
    """The steps in a batch of block scales, and how many batches the ring can hold at once."""
    if not problem.scales_vary_along_k:
        return 1, 0
    batch, steps = max(_BATCH_CHUNKS // config.depth, 1), config.steps(problem)
    firsts = range(0, steps, batch)
    # The turn with which each batch arrives, and the last in which it is read, over many tiles.
    lives = [
        (tile + max(first - config.early, 0), tile + min(first + batch, steps) - 1)
        for tile in range(0, steps + 2 * config.stages + steps, steps)
        for first in firsts
    ]
    return batch, max(
        sum(last > arrives - config.stages for _, last in lives[: index + 1])
        for index, (arrives, _) in enumerate(lives)
    )


def _has_registers(problem: LinearProblem, config: LargeMConfig) -> bool:
    if (config.early and not problem.scales_vary_along_k) or (
        config.band != 8 and (problem.m < 1024 or problem.scales_vary_along_k)
    ):
        return False
    return w_scales(problem, config) <= 64
