"""The small steps before a layer's experts, which at decoding take longer than the experts do."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.backends.reference.experts import route as route_by_definition
from riffle8.models.fusion.probe import NotFusableError, Probe, agrees, is_hooked, require, run
from riffle8.models.fusion.recognize import recognize_norm
from riffle8.nn.experts import Experts
from riffle8.ops.experts import route

aten = torch.ops.aten

# topk is not smooth, but it treats all its inputs alike, so one random point still stands for all.
_ROUTING = (aten.mm, aten._softmax, aten.topk, aten.sum, aten.div_)


def is_sparse(mlp: nn.Module) -> bool:
    return isinstance(mlp._modules.get("experts"), Experts)


class FusedRouting:
    """Runs the block's own `forward`, shared experts and all, around a faster router."""

    def __init__(self, block: Any) -> None:
        router = block._modules.get("gate")
        require(router is not None, "it is not called gate")
        require(not (is_hooked(block) or is_hooked(router)), "it or its block has a hook")
        is_known = type(block).__module__.startswith("transformers.")
        require(is_known, "its block's code is not from transformers")
        normalizes, weight_dtype = _recognize_router(router)
        weight, top_k = router.weight, router.top_k

        def forward(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            logits = F.linear(x.reshape(-1, x.shape[-1]), weight)
            return logits, *route(logits, top_k, normalizes, weight_dtype)

        stand_in, self._block = copy.copy(router), copy.copy(block)
        stand_in.forward = forward
        self._block._modules = block._modules | {"gate": stand_in}

    def __call__(self, x: Tensor) -> Tensor:
        return self._block(x)

    def __str__(self) -> str:
        return "softmax, choosing and normalizing are one kernel"


def _recognize_router(router: Any) -> tuple[bool, torch.dtype]:
    """Whether it normalizes the chosen experts' weights, and the type in which it gives them."""
    weight, top_k = router._parameters.get("weight"), getattr(router, "top_k", None)
    if type(weight) is not nn.Parameter or weight.dim() != 2 or not isinstance(top_k, int):
        raise NotFusableError("it is not a top-k router with a float weight")
    probe = Probe()
    x, matrix = probe.tensor(6, weight.shape[1]), probe.tensor(*weight.shape)
    x /= weight.shape[1] ** 0.5

    def outputs(dtype: torch.dtype) -> tuple[Tensor, ...]:
        inputs, values = x.to(dtype), matrix.to(dtype)
        result = run(router, {}, lambda forward: forward(inputs), also=_ROUTING, weight=values)
        is_usual = isinstance(result, tuple) and len(result) == 3
        require(
            is_usual and agrees(result[0], F.linear(inputs, values)),
            "its logits are not a plain product",
        )
        return result

    logits, *chosen = outputs(torch.float32)
    for normalizes in (False, True):
        if all(map(agrees, chosen, route_by_definition(logits, top_k, normalizes))):
            return normalizes, outputs(weight.dtype)[1].dtype
    raise NotFusableError("it does not take the largest of a softmax")


class FloatNorm:
    """The router takes floats. On a GPU torch's norm is one kernel, and transformers' eight."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._norm = module, recognize_norm(module)
        require(self._norm.weight_offset == 0, "it adds to its weight")

    def __call__(self, x: Tensor) -> Tensor:
        weight, eps = self._norm.weight, self._norm.eps
        return (
            F.rms_norm(x, weight.shape, weight, eps) if x.dtype == weight.dtype else self._module(x)
        )

    def __str__(self) -> str:
        return "torch's rms_norm"
