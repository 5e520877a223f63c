"""The product over experts: the dense kernels, with their tiles laid over each expert's rows."""

from collections.abc import Callable, Sequence

from riffle8.backends.cdna.linear_large_m import large_m_program
from riffle8.backends.cdna.linear_small_m import small_m_program
from riffle8.backends.cdna.occupancy import LargeMConfig, SmallMConfig, grouped_configs
from riffle8.backends.cdna.product import bind_product, declines_product
from riffle8.backends.gpu.expert_tiles import most_row_tiles
from riffle8.backends.gpu.program import Program, TritonKernel
from riffle8.backends.kernel import GroupedLinearLaunch
from riffle8.blocks import ceil_div
from riffle8.problem import GroupedLinearProblem

_MOST_EXPERTS = 1023

Config = SmallMConfig | LargeMConfig


class GroupedLinear(TritonKernel[GroupedLinearProblem, Config, GroupedLinearLaunch]):
    name = "cdna.grouped_linear"
    solves = GroupedLinearProblem

    def declines(self, problem: GroupedLinearProblem) -> str | None:
        if problem.experts > _MOST_EXPERTS:
            return f"holds the offsets of at most {_MOST_EXPERTS} experts in a wave's registers"
        return declines_product(problem.linear)

    def default_config(self, problem: GroupedLinearProblem) -> Config:
        return grouped_configs(problem)[0]

    def configs(self, problem: GroupedLinearProblem) -> Sequence[Config]:
        return grouped_configs(problem)

    def program(self, problem: GroupedLinearProblem, config: Config) -> Program:
        if isinstance(config, SmallMConfig):
            return small_m_program(problem.linear, config, problem.experts)
        return large_m_program(problem.linear, config, problem.experts)

    def bind(
        self, problem: GroupedLinearProblem, config: Config, launch: Callable[..., None]
    ) -> GroupedLinearLaunch:
        product = problem.linear
        programs = most_row_tiles(problem, config.tile_m) * ceil_div(product.n, config.tile_n)
        laps = [config.laps(product)] if isinstance(config, SmallMConfig) else []
        return bind_product(product, launch, programs, *laps)
