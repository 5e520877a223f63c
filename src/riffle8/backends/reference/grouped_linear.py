"""The grouped product, as one dense product for each expert that has rows."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from riffle8.backends.kernel import GroupedLinearLaunch, Kernel, LinearLaunch, LinearOperands
from riffle8.backends.reference.linear import ReferenceLinear
from riffle8.blocks import spread
from riffle8.problem import GroupedLinearProblem, LinearProblem


def runs(offsets: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those rows. Reading the offsets waits for their device."""
    start = 0
    for expert, offset in enumerate(offsets.tolist()):
        if (end := min(offset, rows)) > start:
            yield expert, slice(start, end)
            start = end


class ExpertByExpert(Kernel[GroupedLinearProblem, Any, GroupedLinearLaunch]):
    """Calls a dense kernel that is cheap to prepare, since each group has its own M."""

    solves = GroupedLinearProblem

    def __init__(self, dense: Kernel[LinearProblem, Any, LinearLaunch]) -> None:
        self._dense = dense
        self.name = dense.name.replace(".", ".grouped_")

    def declines(self, problem: GroupedLinearProblem) -> str | None:
        return self._dense.declines(_with_rows(problem.linear, problem.linear.m))

    def default_config(self, problem: GroupedLinearProblem) -> Any:
        return self._dense.default_config(_with_rows(problem.linear, problem.linear.m))

    def prepare(
        self, problem: GroupedLinearProblem, config: Any, device: torch.device
    ) -> GroupedLinearLaunch:
        product = problem.linear

        @functools.lru_cache(16)
        def launcher(m: int) -> LinearLaunch:
            return self._dense.prepare(_with_rows(product, m), config, device)

        def run(operands: LinearOperands, offsets: Tensor) -> None:
            operands, end = _by_row(product, operands), 0
            for expert, rows in runs(offsets, product.m):
                launcher(rows.stop - rows.start)(_operands_of(expert, rows, operands))
                end = rows.stop
            if end < product.m:
                operands.out[end:] = 0

        return run


class ReferenceGroupedLinear(ExpertByExpert):
    def __init__(self) -> None:
        super().__init__(ReferenceLinear())

    def prepare(
        self, problem: GroupedLinearProblem, config: None, device: torch.device
    ) -> GroupedLinearLaunch:
        by_group = super().prepare(problem, config, device)
        product = problem.linear
        whole = self._dense.prepare(_with_rows(product, product.m), config, device)

        def run(operands: LinearOperands, offsets: Tensor) -> None:
            if not (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
                return by_group(operands, offsets)
            # A graph cannot branch on the offsets: every expert multiplies every row.
            operands = _by_row(product, operands)
            out, y = operands.out.zero_(), torch.empty_like(operands.out)
            row = torch.arange(product.m, device=device)[:, None]
            for expert in reversed(range(problem.experts)):  # the first to reach a row keeps it
                whole(_operands_of(expert, slice(None), operands._replace(out=y)))
                torch.where(row < offsets[expert], y, out, out=out)

        return run


def _with_rows(product: LinearProblem, m: int) -> LinearProblem:
    return replace(product, m=m, x_block=product.x_block and (1, product.x_block[1]))


def _by_row(product: LinearProblem, operands: LinearOperands) -> LinearOperands:
    """With x's scales repeated for each row, as a group may begin inside a block."""
    m, x_scale, zero_point = product.m, operands.x_scale, operands.x_zero_point
    if product.x_block is not None and product.x_block[0] > 1:
        shape, block = (m, product.x_k_blocks), (product.x_block[0], 1)
        x_scale, zero_point = (
            None if each is None else spread(each, shape, block).expand(shape).contiguous()
            for each in (x_scale, zero_point)
        )
    return operands._replace(x_scale=x_scale, x_zero_point=zero_point)


def _operands_of(expert: int, rows: slice, operands: LinearOperands) -> LinearOperands:
    x, x_scale, zero_point, w, w_scale, w_sums, _, out, *_ = operands
    return LinearOperands(
        x[rows],
        None if x_scale is None else x_scale[rows],
        None if zero_point is None else zero_point[rows],
        w[expert],
        None if w_scale is None else w_scale[expert],
        None if w_sums is None else w_sums[expert],
        None,
        out[rows],
    )
