"""The grouped product: the large-M kernel, with its tiles laid over each expert's rows."""

from collections.abc import Callable, Sequence

from riffle8.backends.gpu.program import Program, TritonKernel
from riffle8.backends.hopper.large_m_config import LargeMConfig, grouped_configs, grouped_default
from riffle8.backends.hopper.linear_large_m import bind_tiles, tiled_program
from riffle8.backends.hopper.operands import declines_codes
from riffle8.backends.kernel import GroupedLinearLaunch
from riffle8.problem import GroupedLinearProblem

_MOST_EXPERTS = 512


class GroupedLinear(TritonKernel[GroupedLinearProblem, LargeMConfig, GroupedLinearLaunch]):
    name = "hopper.grouped_linear"
    solves = GroupedLinearProblem

    def declines(self, problem: GroupedLinearProblem) -> str | None:
        if problem.experts > _MOST_EXPERTS:
            return f"holds the offsets of at most {_MOST_EXPERTS} experts in a warp's registers"
        return declines_codes(problem.linear, problem.experts)

    def default_config(self, problem: GroupedLinearProblem) -> LargeMConfig:
        return grouped_default(problem)

    def configs(self, problem: GroupedLinearProblem) -> Sequence[LargeMConfig]:
        return grouped_configs(problem)

    def program(self, problem: GroupedLinearProblem, config: LargeMConfig) -> Program:
        return tiled_program(problem.linear, config, problem.experts)

    def bind(
        self, problem: GroupedLinearProblem, config: LargeMConfig, launch: Callable[..., None]
    ) -> GroupedLinearLaunch:
        return bind_tiles(problem.linear, config, problem.experts, launch)
