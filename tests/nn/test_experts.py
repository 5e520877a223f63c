"""Layers of experts, alone and in transformers' models."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.ops import experts as expert_ops
from riffle8.ops.arguments import form_of
from riffle8.ops.target import Target
from tests.support import E4M3, assert_equal, kernel_of, relative_error, same_bits, tiny_model
from tests.support.checkpoint_files import TOKENS, logits
from tests.support.moe_models import FAMILIES, moe_model

EXPERTS, HIDDEN, INTERMEDIATE = 6, 256, 128


def layer(device="cpu", dtype="fp8", block="row", rule=r8.InputRule(), activation="silu"):  # noqa: B008
    shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
    floats = (torch.randn(shape, device=device) / shape[2] ** 0.5 for shape in shapes)
    stacks = (r8.preshuffle(r8.quantize(each, dtype, block).with_inputs(rule)) for each in floats)
    return r8.Experts(*stacks, activation)


def routed(tokens, device="cpu", top_k=3):
    weights, choices = torch.rand(tokens, EXPERTS, device=device).topk(top_k)
    return torch.randn(tokens, HIDDEN, device=device), choices, weights


def one_by_one(experts, x, choices, weights):
    """With each expert as two dense layers."""
    y = torch.zeros_like(x)
    for index in range(EXPERTS):
        gate_up, down = (
            r8.from_codes(w.codes[index], w.scale[index], w.block[1:]).with_inputs(w.inputs)
            for w in (experts.gate_up_proj, experts.down_proj)
        )
        with r8.use_backend("reference"):
            gate, up = r8.linear(x, gate_up).chunk(2, -1)
            own = r8.linear(experts.act_fn(gate) * up, down)
        y = y + own * (weights * (choices == index)).sum(1, keepdim=True)
    return y


@pytest.mark.parametrize(("experts", "top_k", "normalizes"), [(128, 8, True), (6, 5, False)])
def test_routing_takes_the_largest_of_a_softmax(target, experts, top_k, normalizes):
    scores = torch.randn(50, experts, device=target.device).bfloat16()
    scores[1], scores[2, 3], scores[3, 1:] = 0.5, torch.nan, -torch.inf
    options = top_k, normalizes, torch.float32
    choice = expert_ops.plan_route(form_of(scores), *options)
    assert choice.kernel == kernel_of(target, "route")
    weights, choices = expert_ops.route(scores, *options)
    assert all(len(set(each) & set(range(experts))) == top_k for each in choices.tolist())
    softmax = scores.double().softmax(-1)
    # Among equal scores, any choice is right.
    for expected in (softmax.topk(top_k).values, softmax.gather(1, choices)):
        expected = expected / expected.sum(-1, keepdim=True) if normalizes else expected
        torch.testing.assert_close(weights, expected.float(), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 90, 1700])
def test_sorting_is_stable_and_puts_unknown_experts_last(target, tokens):
    choices = torch.randint(-1, 12, (tokens, 3), device=target.device)
    choices[choices == 4] = 2**40
    assert expert_ops.plan_sort(form_of(choices), 10).kernel == kernel_of(target, "sort_choices")
    rows, offsets = expert_ops.sort_choices(choices, 10)
    keys = [key if 0 <= key < 10 else 10 for key in choices.flatten().tolist()]
    assert rows.flatten().argsort().tolist() == sorted(range(len(keys)), key=keys.__getitem__)
    assert offsets.tolist() == [sum(key <= expert for key in keys) for expert in range(10)]


@pytest.mark.parametrize(
    ("dtype", "block", "options"),
    [
        (E4M3, "row", {}),
        (torch.int8, (48,), {"amax_limit": 2.0}),
        (E4M3, "tensor", {"scale": 0.01}),
    ],
    ids=["rows", "groups", "one scale"],
)
def test_scattering_gives_each_row_its_tokens_codes(target, dtype, block, options):
    x = torch.randn(7, 200, device=target.device).bfloat16()
    x[2, 5] = torch.nan
    rows = torch.randperm(21, device=target.device).int().view(7, 3)
    expected, scale = r8.quantize(x, dtype, block, **options), None
    if "scale" in options:
        scale = expected.scale
    scaling = "computed" if scale is None else "given"
    wanted = Target(dtype, block, scaling, options.get("amax_limit"), None, scale)
    choice = expert_ops.plan_scatter(form_of(x), 3, wanted[:-1])
    assert choice.kernel == kernel_of(target, "scatter_quantize")
    codes, scales = expert_ops.scatter_quantize(x, rows, wanted)
    for places in rows.T:
        assert same_bits(codes.view(torch.uint8)[places], expected.codes.view(torch.uint8))
        assert_equal(scales if scale is not None else scales[places], expected.scale)


def test_combining_sums_in_float32(target):
    y = torch.randn(21, 1100, device=target.device).bfloat16()
    rows = torch.randperm(21, device=target.device).int().view(7, 3)
    weights = torch.rand(7, 3, device=target.device)
    choice = expert_ops.plan_combine(form_of(y), form_of(weights))
    assert choice.kernel == kernel_of(target, "combine")
    expected = (y[rows].double() * weights[..., None]).sum(1)
    error = expert_ops.combine(y, rows, weights) - expected
    assert (error.abs() <= 2**-8 * expected.abs() + 1e-6).all()


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"block": (128, 128)},
        {"dtype": "int8", "rule": r8.InputRule(scale=0.04)},
        {"dtype": "int8", "rule": r8.InputRule(symmetric=False)},
        {"rule": None, "activation": F.gelu},
        {"activation": "gelu_pytorch_tanh"},
    ],
    ids=["rows", "blocks", "static", "asymmetric", "weight-only gelu", "fused gelu"],
)
def test_it_equals_its_experts_one_by_one(device, options, tokens):
    experts, inputs = layer(device, **options), routed(tokens, device)
    y = experts(*inputs)
    # The last bits of the first product tip a few roundings before the second.
    bound = 1e-5 if options.get("rule", True) is None else 1e-2
    assert relative_error(y, one_by_one(experts, *inputs)) < bound
    assert all(torch.equal(experts(*inputs), y) for _ in range(5))


def test_unknown_and_repeated_choices(device):
    experts, (x, choices, weights) = layer(device, rule=None), routed(4, device)
    choices[0], choices[1, 0], choices[2] = EXPERTS, -1, 2
    y = experts(x, choices, weights)
    assert not y[0].any()
    assert relative_error(y, one_by_one(experts, x, choices, weights)) < 1e-5
    assert experts(x[:0], choices[:0], weights[:0]).shape == (0, HIDDEN)


def test_gradients_reach_the_tokens_and_the_routing_weights(device):
    experts, (x, choices, weights) = layer(device, rule=None), routed(9, device)
    leaves = x.requires_grad_(), weights.requires_grad_()
    ours = torch.autograd.grad(experts(x, choices, weights).square().sum(), leaves)
    theirs = torch.autograd.grad(one_by_one(experts, x, choices, weights).square().sum(), leaves)
    assert all(relative_error(*pair) < 1e-5 for pair in zip(ours, theirs, strict=True))


def test_it_survives_compiling_copying_and_pickling(device):
    experts, inputs = layer(device), routed(70, device)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for other in (compiled, copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))):
        assert torch.equal(other(*inputs), experts(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_captured_graph_follows_the_routing(tokens):
    experts, inputs, graph = layer("cuda"), routed(tokens, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(*inputs)
    for _ in range(10):
        for old, new in zip(inputs, routed(tokens, "cuda"), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(y, experts(*inputs))


def test_bad_arguments():
    experts, (x, choices, weights) = layer(), routed(4)
    gate_up, down = experts.gate_up_proj, experts.down_proj
    for call, error, message in [
        (lambda: r8.Experts(gate_up.dequantize(), down), TypeError, "must be PackedTensors"),
        (lambda: r8.Experts(down, gate_up), ValueError, r"\[E, 2 \* I, H\]"),
        (lambda: r8.Experts(gate_up, down, "swoosh"), ValueError, "unknown activation"),
        (lambda: experts(x[:, 1:], choices, weights), ValueError, r"\[T, 256\]"),
        (lambda: experts(x, choices[1:], weights[1:]), ValueError, r"\[4, top_k\]"),
        (lambda: experts(x, weights, choices), TypeError, "top_k_weights"),
    ]:
        with pytest.raises(error, match=message):
            call()


def converted(model):
    return {name for name, each in model.named_modules() if isinstance(each, r8.Experts)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("block", ["row", "tensor", (24, 48)], ids=str)
def test_a_converted_model_computes_what_its_weights_would(device, family, block):
    original = moe_model(family).to(device)
    model = r8.quantize_model(copy.deepcopy(original), r8.Scheme("int8", block, inputs=None))
    assert "model.layers.1.mlp.experts" in converted(model)
    state, floats = model.state_dict(), original.state_dict()
    assert {k: v.shape for k, v in state.items()} == {k: v.shape for k, v in floats.items()}
    router, stack = "model.layers.1.mlp.gate.weight", "model.layers.1.mlp.experts.gate_up_proj"
    assert type(state[router]) is torch.Tensor
    assert torch.equal(state[router], floats[router])
    up = r8.quantize(floats[stack][2, 32:], "int8", block)  # no block reaches into the gate
    assert torch.equal(state[stack].dequantize()[2, 32:], up.dequantize())
    original.load_state_dict(state)
    assert relative_error(logits(model), logits(original)) < 1e-5


@pytest.mark.parametrize(
    ("family", "changes", "is_fused"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, True),
        ("qwen2_moe", {"shared_expert_intermediate_size": 32}, True),
        ("mixtral", {}, True),
        ("deepseek_v3", {}, False),  # a sigmoid, and groups of experts
    ],
)
def test_a_softmax_router_is_fused(device, family, changes, is_fused):
    plain = moe_model(family, **changes).to(device)
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.3
    r8.quantize_model(plain, "int8-weight-only", fuse=False)
    fused = r8.quantize_model(copy.deepcopy(plain))
    assert ("the router's softmax" in r8.explain(fused)) == is_fused
    with mock.patch.object(expert_ops, "plan_route", wraps=expert_ops.plan_route) as planned:
        assert relative_error(logits(fused), logits(plain)) < 1e-5
    assert planned.call_count == 2 * is_fused


@torch.no_grad()
def test_a_fused_router_follows_changes_and_gives_its_logits():
    plain = r8.quantize_model(tiny_model("qwen3_moe"), "int8-weight-only", fuse=False)
    fused = r8.quantize_model(copy.deepcopy(plain))
    before = logits(fused)
    for model in (plain, fused):
        model.model.layers[0].mlp.gate.top_k = 3
    assert (
        relative_error(logits(fused), logits(plain)) < 1e-5 < relative_error(logits(fused), before)
    )
    ours, theirs = (
        each(TOKENS, output_router_logits=True).router_logits for each in (fused, plain)
    )
    assert relative_error(torch.stack(ours), torch.stack(theirs)) < 1e-5


def test_new_float_weights_are_quantized_in_place():
    model, other = (tiny_model("qwen3_moe") for _ in range(2))
    r8.quantize_model(model, "fp8").load_state_dict(other.state_dict())
    assert torch.equal(logits(model), logits(r8.quantize_model(other, "fp8")))


@pytest.mark.parametrize("pattern", ["*.0.mlp", "*.0.mlp.experts", "*.0.mlp.experts.*_proj"])
def test_experts_can_be_skipped(pattern):
    model = r8.quantize_model(tiny_model("qwen3_moe"), skip=[pattern])
    assert converted(model) == {"model.layers.1.mlp.experts"}


def test_a_static_scheme_leaves_the_experts_inputs_dynamic():
    model = r8.quantize_model(tiny_model("qwen3_moe"), "fp8-static", calibration=[TOKENS])
    assert model.model.layers[0].self_attn.q_proj.weight.inputs.scale is not None
    assert model.model.layers[0].mlp.experts.down_proj.inputs == r8.InputRule()


def test_experts_of_another_form_are_left_with_a_warning():
    model = tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    for layer in model.model.layers:
        layer.mlp.experts.gain = torch.nn.Parameter(torch.ones(4))
    with pytest.warns(UserWarning, match="other parameters.* 16 bits, as in model.layers.0"):
        assert not converted(r8.quantize_model(model))


def test_an_adapter_on_the_experts_takes_effect():
    peft = pytest.importorskip("peft")
    original = tiny_model("qwen3_moe")
    model = r8.quantize_model(copy.deepcopy(original), "int8-weight-only")
    original.load_state_dict(model.state_dict())
    before, results = logits(model), []
    for each in (model, original):
        torch.manual_seed(1)
        targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
        results.append(
            logits(peft.get_peft_model(each, peft.LoraConfig(init_lora_weights=False, **targets)))
        )
    assert relative_error(*results) < 1e-5 < relative_error(results[0], before)
