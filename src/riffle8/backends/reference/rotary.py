"""Taking the queries, keys and values out of a merged projection: norms, then rotary embedding."""

import torch
from torch import Tensor

from riffle8.backends.kernel import RotaryLaunch, RotaryOperands, UntunedKernel
from riffle8.backends.reference.add_rmsnorm_quantize import rmsnorm
from riffle8.problem import Heads, RotaryProblem


def split_heads(problem: RotaryProblem, operands: RotaryOperands) -> tuple[Tensor, Tensor, Tensor]:
    """Each as `[batch, tokens, heads, head_size]`, rounded once to the projection's dtype."""
    heads, (projected, cos, sin, query_norm, key_norm) = problem.heads, operands
    size = heads.head_size

    def part(start: int, count: int, stride: int, norm: Tensor | None) -> Tensor:
        x = projected.narrow(2, start, count * stride).unflatten(2, (count, -1))[..., :size]
        return x if norm is None else rmsnorm(x, norm, heads.norm_eps, heads.norm_weight_offset)

    q = part(0, heads.query_heads, heads.query_stride, query_norm)
    k = part(heads.key_start, heads.key_heads, size, key_norm)
    v = part(heads.value_start, heads.key_heads, size, None)
    if heads.normalizes_values:
        v = rmsnorm(v, v.new_ones(size), heads.norm_eps, 0.0)
    if cos is not None and sin is not None:
        q, k = (_rotate(problem, each, cos, sin) for each in (q, k))
    return q.to(problem.dtype), k.to(problem.dtype), v.to(problem.dtype)


def output_gates(projected: Tensor, heads: Heads) -> Tensor:
    """`[batch, tokens, query_heads, head_size]`, each of which follows its head's query."""
    pairs = projected[..., : heads.query_heads * heads.query_stride]
    return pairs.unflatten(-1, (heads.query_heads, 2, -1))[..., 1, :]


def _rotate(problem: RotaryProblem, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turning, half = problem.rotary_size, problem.rotary_size // 2
    first, second = slice(0, half), slice(half, turning)
    if problem.heads.pairs_neighbours:
        first, second = slice(0, turning, 2), slice(1, turning, 2)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    cos, sin, turned = cos[:, :, None, :half], sin[:, :, None, :half], x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


class ReferenceRotary(UntunedKernel[RotaryProblem, RotaryLaunch]):
    name = "reference.rotary"
    solves = RotaryProblem

    def declines(self, problem: RotaryProblem) -> str | None:
        return None

    def prepare(self, problem: RotaryProblem, config: None, device: torch.device) -> RotaryLaunch:
        def run(operands: RotaryOperands, queries: Tensor, keys: Tensor, values: Tensor) -> None:
            q, k, v = split_heads(problem, operands)
            queries.copy_(q)
            keys.copy_(k.transpose(1, 2))
            values.copy_(v.transpose(1, 2))

        return run
