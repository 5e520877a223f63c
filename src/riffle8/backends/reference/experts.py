"""Choosing each token's experts, moving it to their rows, and back."""

import torch
from torch import Tensor

from riffle8.backends.kernel import (
    CombineLaunch,
    RouteLaunch,
    ScatterQuantizeLaunch,
    SortLaunch,
    UntunedKernel,
)
from riffle8.backends.reference.quantize import quantize
from riffle8.blocks import block_grid
from riffle8.problem import CombineProblem, RouteProblem, ScatterQuantizeProblem, SortProblem


def route(logits: Tensor, top_k: int, normalizes: bool) -> tuple[Tensor, Tensor]:
    weights, choices = logits.softmax(-1, dtype=torch.float32).topk(top_k)
    return weights / weights.sum(-1, keepdim=True) if normalizes else weights, choices


def scatter(x: Tensor, rows: Tensor) -> Tensor:
    """Each row of x in all the places that `rows` `[T, top_k]` names for it."""
    return x.new_empty((rows.numel(), x.shape[1])).index_put_((rows,), x.unsqueeze(1))


def combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """A gather and a sum. Adding into the tokens' rows would do so in no fixed order."""
    wide = torch.promote_types(y.dtype, torch.float32)
    return (y[rows] * weights.unsqueeze(-1).to(wide)).sum(1).to(y.dtype)


class ReferenceRoute(UntunedKernel[RouteProblem, RouteLaunch]):
    name = "reference.route"
    solves = RouteProblem

    def declines(self, problem: RouteProblem) -> str | None:
        return None

    def prepare(self, problem: RouteProblem, config: None, device: torch.device) -> RouteLaunch:
        def run(logits: Tensor, weights: Tensor, choices: Tensor) -> None:
            found = route(logits, problem.top_k, problem.normalizes)
            weights.copy_(found[0])
            choices.copy_(found[1])

        return run


class ReferenceSort(UntunedKernel[SortProblem, SortLaunch]):
    name = "reference.sort_choices"
    solves = SortProblem

    def declines(self, problem: SortProblem) -> str | None:
        return None

    def prepare(self, problem: SortProblem, config: None, device: torch.device) -> SortLaunch:
        def run(choices: Tensor, rows: Tensor, offsets: Tensor) -> None:
            keys = choices.clamp(-1, problem.experts).remainder_(problem.experts + 1)
            keys, order = keys.flatten().sort(stable=True)
            rows.view(-1)[order] = torch.arange(problem.choices, dtype=rows.dtype, device=device)
            experts = torch.arange(problem.experts, dtype=keys.dtype, device=device)
            torch.searchsorted(keys, experts, out_int32=True, right=True, out=offsets)

        return run


class ReferenceScatterQuantize(UntunedKernel[ScatterQuantizeProblem, ScatterQuantizeLaunch]):
    name = "reference.scatter_quantize"
    solves = ScatterQuantizeProblem

    def declines(self, problem: ScatterQuantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: ScatterQuantizeProblem, config: None, device: torch.device
    ) -> ScatterQuantizeLaunch:
        inputs = problem.quantize
        computes_scale = inputs.scaling == "computed"

        def run(
            x: Tensor, rows: Tensor, codes: Tensor, scale: Tensor, amax_limit: float | None
        ) -> None:
            own_codes = codes.new_empty(inputs.shape)
            own_scale = (
                scale.new_empty(block_grid(x.shape, inputs.block)) if computes_scale else scale
            )
            quantize(inputs, x, own_codes, own_scale, None, amax_limit, None, None)
            codes.view(torch.uint8).copy_(scatter(own_codes.view(torch.uint8), rows))
            if computes_scale:
                scale.copy_(scatter(own_scale, rows))

        return run


class ReferenceCombine(UntunedKernel[CombineProblem, CombineLaunch]):
    name = "reference.combine"
    solves = CombineProblem

    def declines(self, problem: CombineProblem) -> str | None:
        return None

    def prepare(self, problem: CombineProblem, config: None, device: torch.device) -> CombineLaunch:
        def run(y: Tensor, rows: Tensor, weights: Tensor, out: Tensor) -> None:
            out.copy_(combine(y, rows, weights))

        return run
