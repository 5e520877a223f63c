"""An operand's scales, as a product's kernel compiles them in."""

from dataclasses import dataclass

from riffle8.blocks import ceil_div
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class ScaleGrid:
    block_rows: int | None  # that share a scale; None for all of them
    block_k: int
    k_blocks: int

    @staticmethod
    def of(problem: LinearProblem) -> tuple["ScaleGrid", "ScaleGrid"]:
        """x's and w's."""
        x, w = (each[1] if each else problem.k for each in (problem.x_block, problem.w_block))
        return (
            ScaleGrid(problem.x_block_rows, x, problem.x_k_blocks),
            ScaleGrid(problem.w_block_rows, w, problem.w_k_blocks),
        )

    @property
    def block_chunks(self) -> int:
        """How many runs of 128 along K share a scale."""
        return ceil_div(self.block_k, 128)
