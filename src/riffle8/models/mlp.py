"""The gated MLP, and the router of a mixture of experts."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.compat.modules import own_children
from riffle8.models.call import Call, CalledPart, Operand, require
from riffle8.models.families import Family
from riffle8.models.projections import project
from riffle8.nn.activations import fused_activation
from riffle8.ops.experts import route
from riffle8.ops.silu_mul_quantize import silu_mul_quantize
from riffle8.ops.target import Target
from riffle8.runtime.watch import why_not_stock


class GatedMlp:
    def __init__(self, module: Any, shared: set[int]) -> None:
        names = ["gate_up_proj"] if hasattr(module, "gate_up_proj") else ["gate_proj", "up_proj"]
        self._activation = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
        is_gated = all(hasattr(module, name) for name in (*names, "down_proj"))
        require(is_gated and isinstance(self._activation, nn.Module), "it is not a gated MLP")
        self._inputs = project(module, names, shared)
        self._output = project(module, ["down_proj"], shared)
        is_stock = not why_not_stock(self._activation)  # type: ignore[arg-type]
        self._name = fused_activation(self._activation) if is_stock else None

    def target(self, call: Call) -> Target | None:
        return self._inputs.target

    def __call__(self, x: Operand, call: Call) -> Tensor:
        both, spans = self._inputs(x, call.dtype)
        gate, up = both.chunk(2, 2) if len(spans) == 1 else (both.narrow(2, *s) for s in spans)
        if self._name is None:
            x = Operand(self._activation(gate) * up)  # type: ignore[misc]
        else:
            target = self._output.target or Target.floats(both.dtype, (1024,))
            x = Operand(*silu_mul_quantize(gate, up, target, self._name))
        return self._output(x, call.dtype)[0]

    def __str__(self) -> str:
        kernel = "the activation, multiplying and quantizing are one kernel"
        if self._name is None:
            kernel = "the activation is called, because it is hooked, or is neither SiLU nor GELU"
        return f"{self._inputs.describe('gate and up')}; {kernel}"


class RoutedExperts(CalledPart):
    """The block's own `forward`, shared experts and all, around a faster router."""

    def __init__(self, block: Any, family: Family) -> None:
        require(family.router != "called", "its row does not describe its router")
        router = block.gate
        require(not (reason := why_not_stock(router)), f"its router {reason}")
        weight, top_k = router.weight, router.top_k
        require(type(weight) is nn.Parameter, "its router has no float weight")
        normalizes = getattr(router, "norm_topk_prob", True)
        dtype = torch.float32 if family.router == "softmax_float32" else weight.dtype

        def forward(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            logits = F.linear(x.reshape(-1, x.shape[-1]), weight)
            return logits, *route(logits, top_k, normalizes, dtype)

        faster, block = copy.copy(router), copy.copy(block)
        faster.forward = forward
        vars(block)["_modules"] = own_children(block) | {"gate": faster}
        super().__init__(block, None, "")

    def __str__(self) -> str:
        return "the router's softmax, choosing and normalizing are one kernel"
