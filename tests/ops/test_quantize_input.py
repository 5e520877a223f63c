"""Under `torch.compile`, an input is quantized once, in the kernel that makes it."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.lowering import needs_realized_inputs
from torch._inductor.utils import run_and_get_code

import riffle8 as r8
from riffle8.compat.torch_internals import constant_when_compiled
from riffle8.ops import quantize_input
from tests.support import packed_weight, relative_error, same_bits

RULES = {
    "fp8": ("fp8", "row", r8.InputRule()),
    "int8, limited": ("int8", "row", r8.InputRule(amax_limit=2.0)),
    "blocks": ("fp8", (128, 128), r8.InputRule()),
    "static": ("int8", "tensor", r8.InputRule(scale=0.02)),
}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(
        quantize_input, "_gains_from_fusion", constant_when_compiled(lambda _: True)
    )
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


class Block(nn.Module):
    """Three layers that read one normalized input."""

    def __init__(self, device, dtype="fp8", block="row", rule=None, k=256, rotation=None):
        super().__init__()
        weights = [packed_weight(48, k, device, dtype, block, rotation=rotation) for _ in range(3)]
        weights = [each.with_inputs(rule) for each in weights] if rule else weights
        self.layers = nn.ModuleList(r8.Linear(each) for each in weights)

    def forward(self, x):
        x = F.layer_norm(x, x.shape[-1:])
        return [layer(x) for layer in self.layers]


def calls_in(code, operator):
    return code.count(f"= torch.ops.riffle8.{operator}.default(")


def has_fp8(device):
    return device == "cpu" or r8.capabilities().fp8 is not None


@pytest.mark.parametrize(
    "rule", [pytest.param(r, marks=[] if r == "fp8" else [pytest.mark.matrix]) for r in RULES]
)
@torch.no_grad()
def test_inductor_quantizes_by_itself_in_one_graph_for_every_m(device, rule):
    model, x = Block(device, *RULES[rule]), torch.randn(2, 5, 256, device=device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    _, (code,) = run_and_get_code(compiled, x)
    assert calls_in(code, "linear_detached") == 3
    if has_fp8(device):
        assert calls_in(code, "quantize_input") == 0
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (2, 7, 300):
            x = torch.randn(2, tokens, 256, device=device)
            x[0, 0] = 0
            assert max(map(relative_error, compiled(x), model(x))) < 2e-3
    if rule != "static":
        x[1, 1, 3] = torch.nan
        assert compiled(x)[0].isnan().all(-1).nonzero().tolist() == [[1, 1]]


@pytest.mark.gpu
@torch.no_grad()
def test_the_norm_and_one_quantizer_are_one_kernel():
    model, x = Block("cuda", "int8", k=3072), torch.randn(512, 3072, device="cuda").bfloat16()
    results, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert code.count(".run(") == code.count("persistent_reduction(") == 1
    assert len(re.findall(r"= empty_strided_cuda.+torch\.int8", code)) == 1
    assert max(map(relative_error, results, model(x))) < 1e-2


@pytest.mark.parametrize("is_weight_only", [False, True])
@torch.no_grad()
def test_even_a_first_graph_writes_a_shared_input_once(device, is_weight_only):
    model, x = Block(device, "int8"), torch.randn(40, 256, device=device).bfloat16()
    if is_weight_only:
        model.layers = nn.ModuleList(
            r8.Linear(each.weight.with_inputs(None)) for each in model.layers
        )
    for name in ("linear", "linear_detached"):  # as if Inductor had never met them
        needs_realized_inputs.discard(getattr(torch.ops.riffle8, name).default)
    _, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert len(re.findall(rf"= empty_strided_{device}\(\(40, 256\).+(?:int8|bfloat16)", code)) == 1


@pytest.mark.parametrize("options", [{"rotation": 64}, {"block": (1, 128), "k": 200}], ids=str)
@torch.no_grad()
def test_what_inductor_would_do_badly_stays_one_call_of_our_kernel(device, options):
    model = Block(device, "int8", **options)
    x = torch.randn(9, options.get("k", 256), device=device)
    layers = torch.compile(lambda x: [layer(x) for layer in model.layers], fullgraph=True)
    results, (code,) = run_and_get_code(layers, x)
    assert calls_in(code, "quantize_input") == 1
    assert all(map(same_bits, results, [layer(x) for layer in model.layers]))


@pytest.mark.matrix
@torch.no_grad()
def test_an_input_that_changes_or_has_two_rules_is_quantized_again(device):
    first, second = (packed_weight(16, 128, device, "int8", rotation=64) for _ in range(2))
    limited = second.with_inputs(r8.InputRule(amax_limit=0.5))

    def layers(x):
        return r8.linear(x, first), r8.linear(x, limited), r8.linear(x.neg_(), second)

    x = torch.randn(4, 128, device=device)
    results, (code,) = run_and_get_code(torch.compile(layers, fullgraph=True), x.clone())
    assert calls_in(code, "quantize_input") == 3
    assert all(map(same_bits, results, layers(x)))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 3, 256)], ids=str)
def test_other_backends_give_eager_bits_and_gradients(device, rule, shape):
    model, x = Block(device, *RULES[rule]).layers[0], torch.randn(shape, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(x), model(x))
    if len(shape) == 3:
        x.requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, model)))


def test_codes_are_wrapped_and_shuffled_in_a_whole_graph(device):
    def product(x, codes, scale):
        w = r8.from_codes(codes, scale, "row", dtype=x.dtype)
        return r8.linear(x, w), r8.linear(x, r8.preshuffle(w))

    w = r8.quantize(torch.randn(40, 200, device=device), "int8")
    inputs = torch.randn(5, 200, device=device), w.codes, w.scale
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    assert all(map(same_bits, compiled(*inputs), product(*inputs)))
