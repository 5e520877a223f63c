"""How the large-M kernel is tiled, and which tiling suits a problem."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import GroupedLinearProblem, LinearProblem

_SHARED_BYTES = 224 * 1024  # the rest of an SM's is for barriers and the epilogue's terms
_BATCH_CHUNKS = 4  # 16 bytes of each row's block scales
_FEWEST_SPLIT_CHUNKS = 8
_BYTES_PER_NANOSECOND = 3000


@dataclass(frozen=True)
class LargeMConfig:
    tile_m: int
    tile_n: int
    depth: int  # chunks of K in a stage; their products are in flight together
    stages: int
    splits: int = 1  # of K, among programs

    @property
    def consumers(self) -> int:
        return min(self.tile_m // 64, 2)

    @property
    def parts(self) -> int:
        """A consumer's runs of 64 rows."""
        return self.tile_m // 64 // self.consumers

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
    """With as many stages as fit beside the buffer through which the output goes."""
    room = _SHARED_BYTES - min(tile_m, 128) * tile_n * 2
    return LargeMConfig(tile_m, tile_n, depth, room // ((tile_m + tile_n) * 128 * depth))


class _Times(NamedTuple):
    """Nanoseconds on an H100."""

    by_chunk: int  # for 128 of K that is summed apart
    with_blocks: int
    in_place: int
    per_tile: int


_TIMES = {
    _filled(256, 128, 1): _Times(720, 785, 655, 2000),
    _filled(128, 128, 2): _Times(365, 392, 380, 700),
    _filled(128, 128, 1): _Times(380, 410, 345, 700),
    _filled(128, 64, 2): _Times(240, 270, 240, 400),
    _filled(64, 128, 2): _Times(270, 280, 270, 400),
    _filled(64, 64, 2): _Times(165, 180, 165, 250),
    _filled(64, 32, 4): _Times(118, 130, 118, 200),
}


def candidate_configs(problem: LinearProblem) -> list[LargeMConfig]:
    found = []
    for config in _tilings(problem):
        found.append(config)
        for split in (replace(config, splits=splits) for splits in (2, 4, 8)):
            is_long = split.steps(problem) * split.depth >= _FEWEST_SPLIT_CHUNKS
            if is_long and split.tiles(problem) <= problem.hardware.processors:
                found.append(split)
    return found


def default_config(problem: LinearProblem) -> LargeMConfig:
    return min(
        candidate_configs(problem), key=lambda each: _time(problem, each, each.tiles(problem))
    )


def grouped_configs(problem: GroupedLinearProblem) -> list[LargeMConfig]:
    return _tilings(problem.linear)


def grouped_default(problem: GroupedLinearProblem) -> LargeMConfig:
    """For rows that are spread about evenly."""
    product = problem.linear
    groups = min(problem.experts, product.m)
    rows = product.m / groups

    def time(config: LargeMConfig) -> float:
        # A group's last tile is half empty on average, and a tile of two parts can skip one.
        row_tiles = groups * max(rows / config.tile_m + 0.5 / config.parts, 1)
        tiles = row_tiles * ceil_div(product.n, config.tile_n)
        return _time(product, config, math.ceil(tiles), groups)

    return min(grouped_configs(problem), key=time)


def w_scales(problem: LinearProblem, config: LargeMConfig) -> int:
    """How many block scales a tile's columns have, for one chunk."""
    is_shared = (problem.w_block_rows or config.tile_n) % config.tile_n == 0
    return 1 if is_shared or problem.w_k_blocks == 1 else config.tile_n


def scale_batches(problem: LinearProblem, config: LargeMConfig) -> tuple[int, int]:
    """The steps in a batch of block scales, and how many batches are in use at once."""
    if not problem.scales_vary_along_k:
        return 1, 0
    batch, steps = max(_BATCH_CHUNKS // config.depth, 1), config.steps(problem)
    # A batch is copied once the step before its own has a free stage. In use then are it, the
    # batch of the ring's oldest step, and those that the later steps begin.
    begins = [step % steps % batch == 0 for step in range(steps + config.stages)]
    return batch, 2 + max(sum(begins[step + 1 : step + config.stages]) for step in range(steps))


def _tilings(problem: LinearProblem) -> list[LargeMConfig]:
    return [
        each for each in _TIMES if each.tile_m < 2 * max(problem.m, 64) and _fits(problem, each)
    ]


def _fits(problem: LinearProblem, config: LargeMConfig) -> bool:
    if config.tile_n < 128 or not problem.scales_vary_along_k:
        return True
    # A thread holds the block scales of all its columns, which only narrow tiles have room for.
    # To store rows of odd length a consumer takes 16 KB, so two would leave the scales no room.
    return w_scales(problem, config) == 1 and (config.consumers == 1 or problem.n % 2 == 0)


def _time(problem: LinearProblem, config: LargeMConfig, tiles: int, weights: int = 1) -> float:
    """Nanoseconds for this many tiles, which read this many weights between them."""
    times = _TIMES[replace(config, splits=1)]
    chunk = times.in_place if problem.is_integer or problem.fast_accum else times.by_chunk
    chunk = times.with_blocks if problem.scales_vary_along_k else chunk
    multiplying = config.steps(problem) * config.depth * chunk + times.per_tile
    reading = weights * problem.n * problem.padded_k / tiles / _BYTES_PER_NANOSECOND

    def wave(size: int) -> float:
        # A soft maximum: even where memory sets the pace, the faster tiling ends a little sooner.
        return (multiplying**6 + (size * reading) ** 6) ** (1 / 6) if size else 0.0

    full, rest = divmod(tiles, problem.hardware.processors)
    time = full * wave(problem.hardware.processors) + wave(rest)
    time += min(config.tile_m * config.tile_n, 128 * 64) / 10  # nothing hides the last store
    # Smaller tiles read more from L2, which was seen to slow them in long products, and where rows
    # of x straddle its lines.
    is_long = time > (1e5 if problem.scales_vary_along_k else 2.4e5)
    if config.parts == 1 and problem.m > 256 and (is_long or problem.k % 128):
        time *= 1.1
    elif config.parts == 1 and problem.m > 4096 and weights == 1:
        time *= 1.06  # x comes from memory too, as in an encoder's batch
    if config.splits > 1:  # a second launch, which reads the float32 sums
        time += 2000 + 4 * config.splits * problem.m * problem.n / 1000
    return time
