"""The plain product with K split among programs: for few tiles, and for very long INT8 sums."""

from collections.abc import Sequence
from dataclasses import replace

from riffle8.backends.gpu.linear import TritonLinear
from riffle8.backends.gpu.linear_config import LinearConfig
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import LinearProblem

_LONGEST_INT8_SPLIT = 1 << 16  # 128 * 128 * 2**16 < 2**31
_SHORTEST_SPLIT = 2048  # a shorter one saves less than the second launch costs
_MOST_SPLITS = 8


class TritonSplitLinear(TritonLinear):
    name = "gpu.linear_split_k"

    def declines(self, problem: LinearProblem) -> str | None:
        if reason := self._declines_operands(problem):
            return reason
        if self.default_config(problem).splits == 1:
            return "K is short, or there are tiles enough for every processor"
        return None

    def default_config(self, problem: LinearProblem) -> LinearConfig:
        return _split(problem, super().default_config(problem))

    def configs(self, problem: LinearProblem) -> Sequence[LinearConfig]:
        found = (_split(problem, each) for each in super().configs(problem))
        return [each for each in found if each.splits > 1]


def _split(problem: LinearProblem, config: LinearConfig) -> LinearConfig:
    # One program does not keep a processor's loads busy, so each has room for several.
    room = 4 * problem.hardware.processors // config.tiles(problem)
    wanted = max(min(room, problem.k // _SHORTEST_SPLIT, _MOST_SPLITS), 1)
    splits = next_power_of_two(wanted + 1) // 2
    if problem.may_overflow_int32:
        splits = max(splits, ceil_div(problem.k, _LONGEST_INT8_SPLIT))
    return replace(config, splits=splits)
