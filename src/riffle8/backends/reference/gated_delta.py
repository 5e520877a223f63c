"""One token through a gated delta net: a short convolution, the delta rule and a gated norm."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.backends.kernel import DeltaLaunch, DeltaOperands, UntunedKernel
from riffle8.backends.reference.add_rmsnorm_quantize import rmsnorm
from riffle8.problem import DeltaProblem

LENGTH_EPS = 1e-6  # under the root, where a query or a key is brought to length 1


class ReferenceGatedDelta(UntunedKernel[DeltaProblem, DeltaLaunch]):
    name = "reference.gated_delta"
    solves = DeltaProblem

    def declines(self, problem: DeltaProblem) -> str | None:
        return None

    def prepare(self, problem: DeltaProblem, config: None, device: torch.device) -> DeltaLaunch:
        return functools.partial(_step, problem)


def _step(problem: DeltaProblem, operands: DeltaOperands, out: Tensor) -> None:
    heads, batch, history, state = problem.heads, problem.batch, operands.history, operands.state
    group, values = heads.group, heads.group * heads.value_size
    sizes = (heads.key_size, heads.key_size, values, values, group, group)
    row = operands.projected.view(batch, -1)
    q, k, v, z, b, a = (
        row[:, start:].unfold(1, size, stride)[:, : heads.key_heads].flatten(1)
        for start, stride, size in zip(heads.starts, heads.strides, sizes, strict=True)
    )

    history.copy_(torch.cat((history[..., 1:], torch.cat((q, k, v), 1)[..., None]), -1))
    mixed = F.silu((history.float() * operands.taps.view(-1, problem.taps)).sum(-1))
    q, k, v = mixed.split([each.shape[1] for each in (q, k, v)], 1)
    q, k = (each.view(batch, -1, heads.key_size).repeat_interleave(group, 1) for each in (q, k))
    q, k = (each * torch.rsqrt(each.square().sum(-1, True) + LENGTH_EPS) for each in (q, k))

    log_decay = -operands.log_rate.float().exp() * F.softplus(a.float() + operands.time_bias)
    state *= log_decay.exp()[..., None, None]
    error = v.view(batch, -1, heads.value_size) - (state * k[..., None]).sum(-2)
    state += k[..., None] * (error * b.float().sigmoid()[..., None])[..., None, :]
    y = (state * q[..., None]).sum(-2) * heads.key_size**-0.5
    out.copy_(
        (rmsnorm(y, operands.gain, heads.norm_eps, 0.0).flatten(1) * F.silu(z.float()))[:, None]
    )
