"""Every operator passes torch's own checks, on the arguments that real calls give it."""

import copy
import types

import pytest
import torch

import riffle8 as r8
from riffle8.compat.torch_internals import TorchDispatchMode
from riffle8.integrations.engines import products
from riffle8.ops import ranks
from riffle8.ops.add_layernorm_quantize import LayerNorm, add_layernorm_quantize
from riffle8.ops.experts import scatter_quantize, sort_choices
from riffle8.ops.gelu_quantize import gelu_quantize
from riffle8.ops.linear import linear_detached
from riffle8.ops.prompt_attention import prompt_attention
from riffle8.ops.quantize_input import quantize_input
from riffle8.ops.target import Target
from riffle8.tensor import storage_of
from tests.support import packed_weight, tiny_model


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "riffle8" and func.name() not in self.arguments:
            detached = [each.detach() if torch.is_tensor(each) else each for each in args]
            self.arguments[func.name()] = func, copy.deepcopy(detached)
        return func(*args, **(kwargs or {}))


def call_every_operator(device, alone):
    x, tokens = torch.randn(5, 64, device=device), torch.ones(2, 3, device=device).long()
    r8.compute_scale(x, "int8")
    experts = r8.preshuffle(r8.quantize(torch.randn(2, 16, 64, device=device), "int8"))
    offsets = torch.tensor([2, 5], device=device)
    r8.grouped_linear(x.clone().requires_grad_(), experts, offsets).sum().backward()
    r8.linear(x, packed_weight(16, 64, device, "int8"), x[0, :16])
    target = Target(torch.int8, "row", "computed", None, 64, None)
    scatter_quantize(x[:2], sort_choices(tokens, 2)[0], target)
    add_layernorm_quantize(x, x, LayerNorm(x[0], None, 1e-5), target)
    gelu_quantize(x, target)
    w = storage_of(packed_weight(16, 64, device, "int8"))
    linear_detached(*quantize_input(x, target), (1, 64), w, None, x.dtype, False)
    torch.ops.riffle8.settle(x.clone())  # only a Hopper GPU calls it
    prompt_attention(*x.expand(3, 1, 1, 5, 64), None, None, 0.1, None, True)
    alone.join(alone.sum(x), 64)
    products.engine_linear(x, w, None)
    products.engine_rmsnorm_linear(x, x, x[0], 1e-5, w, None)
    products.engine_silu_mul_linear(x.repeat(1, 2), w, None)


@pytest.fixture
def alone(monkeypatch):
    """One rank, whose exchanges change nothing."""
    monkeypatch.setattr(ranks.dist, "all_reduce", lambda own, group: None)
    monkeypatch.setattr(ranks.dist, "all_gather", lambda parts, own, group: parts[0].copy_(own))
    return ranks.Ranks(types.SimpleNamespace(rank=lambda: 0, size=lambda: 1), None)


def test_every_operator_passes_opcheck(device, alone):
    models = [
        r8.quantize_model(tiny_model(each, num_hidden_layers=4).to(device), "int8")
        for each in ("qwen3_moe", "qwen3_5_text")
    ]
    with FirstCalls() as calls:
        call_every_operator(device, alone)
        tokens, options = torch.ones(2, 3, device=device).long(), {"return_dict_in_generate": True}
        # They hold the caches, to which a page table only points.
        _results = [model.generate(tokens, max_new_tokens=2, **options) for model in models]

    defined = {f"riffle8::{name}" for name in torch.ops.riffle8 if name != "name"}
    assert calls.arguments.keys() == defined
    for name, (operator, arguments) in calls.arguments.items():
        if name in ("riffle8::linear", "riffle8::grouped_linear"):
            arguments[0].requires_grad_()
        torch.library.opcheck(operator, arguments)
