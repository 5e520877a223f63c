"""How the weight-only kernel for many rows is tiled, and which tiling suits a problem."""

from dataclasses import dataclass, replace

from riffle8.blocks import ceil_div
from riffle8.problem import LinearProblem

_FEWEST_SPLIT_K = 1024
_BYTES_PER_NANOSECOND = 3000


@dataclass(frozen=True)
class WideningConfig:
    tile_m: int
    tile_n: int
    piece_k: int  # of one product, which takes 64 weight rows
    stages: int
    splits: int = 1  # of K, among programs

    @property
    def k_shares(self) -> int:
        """The two consumers share out a tile's weight rows, or K if there are only 64."""
        return 2 if self.tile_n == 64 else 1

    @property
    def tile_k(self) -> int:
        return self.piece_k * self.k_shares

    def steps(self, problem: LinearProblem) -> int:
        return ceil_div(problem.padded_k, self.tile_k * self.splits)

    def tiles(self, problem: LinearProblem) -> int:
        return ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n) * self.splits


# Nanoseconds on an H100: for 128 of K, and for each tile.
_TIMES = {
    WideningConfig(256, 128, 64, 4): (1300, 2500),
    WideningConfig(128, 128, 128, 4): (690, 1200),
    WideningConfig(64, 128, 128, 6): (490, 700),
    WideningConfig(64, 64, 128, 4): (255, 500),
    WideningConfig(32, 64, 128, 6): (195, 400),
}


def candidate_configs(problem: LinearProblem) -> list[WideningConfig]:
    found = []
    for config in _TIMES:
        # With block scales, a thread holds each product beside the sums.
        is_too_large = problem.scales_vary_along_k and config.tile_m * config.tile_n > 128 * 128
        if is_too_large or config.tile_m >= 2 * max(problem.m, 32):
            continue
        found.append(config)
        for split in (replace(config, splits=splits) for splits in (2, 4, 8)):
            is_long = problem.k >= _FEWEST_SPLIT_K * split.splits
            if is_long and split.tiles(problem) <= problem.hardware.processors:
                found.append(split)
    return found


def default_config(problem: LinearProblem) -> WideningConfig:
    return min(candidate_configs(problem), key=lambda each: _time(problem, each))


def _time(problem: LinearProblem, config: WideningConfig) -> float:
    per_chunk, per_tile = _TIMES[replace(config, splits=1)]
    waves = ceil_div(config.tiles(problem), problem.hardware.processors)
    multiplying = waves * (config.steps(problem) * config.tile_k / 128 * per_chunk + per_tile)
    reading = problem.n * problem.padded_k / _BYTES_PER_NANOSECOND
    time = (multiplying**6 + reading**6) ** (1 / 6)
    if config.splits > 1:  # a second launch, which reads the float32 sums
        time += 2000 + 4 * config.splits * problem.m * problem.n / 1000
    return time
