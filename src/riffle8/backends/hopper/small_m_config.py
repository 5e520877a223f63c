"""How the small-M kernel is tiled, and which tiling suits a problem."""

from dataclasses import dataclass, replace

from riffle8.backends.hopper.operands import is_brief
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import LinearProblem

# The shared memory that a program may take if this many are to fit on an SM.
_SHARED_BYTES = {1: 223 * 1024, 2: 110 * 1024, 3: 72 * 1024}


@dataclass(frozen=True)
class SmallMConfig:
    tile_m: int
    fold: int  # a program takes 64 / fold weight rows at a time
    depth: int  # wgmma products in flight, each over `fold` chunks of K
    stages: int
    programs_per_sm: int = 1

    @property
    def tile_n(self) -> int:
        return 64 // self.fold

    @property
    def chunks(self) -> int:
        """How many chunks of K one stage holds."""
        return self.fold * self.depth

    @property
    def columns(self) -> int:
        """Of one wgmma product. If fewer than 8 are wanted, several products share a tile of x."""
        return max(self.fold * self.tile_m, 8)

    @property
    def x_tiles(self) -> int:
        """For each stage."""
        return self.chunks * self.tile_m // self.columns


def default_config(problem: LinearProblem, *, resident: bool) -> SmallMConfig:
    """`resident` says that all of x is kept in shared memory, and not streamed beside w."""
    tile_m, processors = _tile_m(problem, resident), problem.hardware.processors
    if tile_m <= 8 and is_brief(problem) and ceil_div(problem.n, 16) > processors:
        # Two programs on an SM hide each other's waits, and room for a third lets the next kernel
        # fetch its weights meanwhile.
        one_tile_each = ceil_div(problem.n, 16) <= 2 * processors
        fold, fitting = (4, 3 if resident else 2) if one_tile_each else (4 if resident else 2, 2)
        return _filled(problem, SmallMConfig(tile_m, fold, 2, 0, 2), fitting, resident)

    def bytes_for_an_sm(fold: int) -> float:
        rounds = ceil_div(ceil_div(problem.n, 64 // fold), processors)
        return rounds * (64 // fold + tile_m / 2)  # x comes from L2, at half the cost

    fold = min(_folds(tile_m), key=bytes_for_an_sm)
    depth = 4 if resident or (is_brief(problem) and fold == 2) else 2
    return _filled(problem, SmallMConfig(tile_m, fold, depth, 0), 1, resident)


def candidate_configs(problem: LinearProblem, *, resident: bool) -> list[SmallMConfig]:
    tile_m = _tile_m(problem, resident)
    others = (
        _filled(problem, SmallMConfig(tile_m, fold, depth, 0, programs), programs, resident)
        for fold in _folds(tile_m)
        for depth, programs in ((4, 1), (2, 1), (2, 2))
        if fold * depth * tile_m >= 8
    )
    return list(dict.fromkeys((default_config(problem, resident=resident), *others)))


def _tile_m(problem: LinearProblem, resident: bool) -> int:
    return max(next_power_of_two(problem.m), 1 if resident else 8)


def _folds(tile_m: int) -> list[int]:
    return [fold for fold in (1, 2, 4) if min(2 * tile_m, 16) <= fold * tile_m]


def _filled(
    problem: LinearProblem, config: SmallMConfig, fitting: int, resident: bool
) -> SmallMConfig:
    """`config` with as many stages as let `fitting` programs share an SM."""
    room = _SHARED_BYTES[fitting] - (
        config.tile_m * next_power_of_two(problem.k) if resident else 0
    )
    stage = config.depth * 128 * (64 if resident else 64 + config.columns)
    return replace(config, stages=max(room // stage, 2))
