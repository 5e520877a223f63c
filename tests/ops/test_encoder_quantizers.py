"""The LayerNorm and GELU quantizers, against float64."""

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.ops import add_layernorm_quantize as norm_ops
from riffle8.ops import gelu_quantize as gelu_ops
from riffle8.ops.add_layernorm_quantize import LayerNorm, add_layernorm_quantize
from riffle8.ops.target import Target
from tests.support import E4M3, kernel_of, packed_weight, same_bits
from tests.support.decoding_ops import assert_quantizes, assert_rounded

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "silu": F.silu,
}
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


def layer_norm(total, eps):
    centred = total.double() - total.double().mean(-1, True)
    return centred / (centred.square().mean(-1, True) + eps).sqrt()


@each_dtype
@pytest.mark.parametrize("columns", [5, 384, 1100])
@pytest.mark.parametrize("kind", ["alone", "pre-norm", "post-norm", "scaled"])
def test_layer_norm(target, dtype, columns, kind):
    x, residual = (torch.randn(2, 2, 3, columns) + 3).to(target.device, dtype)
    weight, bias, gain = torch.randn(3, columns).to(target.device, dtype)
    residual, bias = (None, None) if kind == "alone" else (residual, bias)
    norm = LayerNorm(weight, bias, 0.1, kind == "post-norm", gain if kind == "scaled" else None)
    floats = Target.floats(dtype)
    choice = norm_ops.plan(x, residual, norm, floats)
    assert choice.kernel == kernel_of(target, "add_layernorm_quantize")

    y, _, carried = add_layernorm_quantize(x, residual, norm, floats)
    total = x.double() * (gain if kind == "scaled" else 1) + (0 if residual is None else residual)
    if kind == "scaled":  # the product may or may not be rounded before the sum
        assert_rounded(carried, total)
    total = carried if kind == "scaled" else total.to(dtype)
    assert_rounded(y, layer_norm(total, 0.1) * weight + (0 if bias is None else bias))
    assert same_bits(carried, y if kind == "post-norm" else total)


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_diffusion_blocks_scale_and_shift(target, shape, has_weights):
    x, residual = torch.randn(2, 2, 3, 200).to(target.device, torch.bfloat16)
    weight, bias = torch.randn(2, 200, device=target.device) if has_weights else (None, None)
    modulation = torch.randn(*shape, 400).to(target.device, torch.float16).chunk(2, -1)
    q, y = r8.add_layernorm_quantize(
        x, residual, weight, bias, 1e-6, "int8", modulation=modulation, post_norm=True
    )
    exact = layer_norm(x + residual, 1e-6)
    exact = exact * weight + bias if has_weights else exact
    exact = exact * (1 + modulation[0].double()) + modulation[1]
    assert_rounded(y, exact)
    assert ((q.dequantize() - exact).abs() <= 0.501 * q.scale).all()


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(target, dtype, activation):
    x, floats = (3 * torch.randn(7, 133)).to(target.device, dtype), Target.floats(dtype)
    assert gelu_ops.plan(x, floats, activation).kernel == kernel_of(target, "gelu_quantize")
    y, _ = gelu_ops.gelu_quantize(x, floats, activation)
    assert_rounded(y, ACTIVATIONS[activation](x.double()))


def test_gelu_over_its_whole_range(target):
    huge = torch.logspace(1, 38, 75)
    x = torch.cat([-huge, torch.linspace(-9, 9, 3945), huge, torch.tensor([torch.nan])])
    y = gelu_ops.gelu_quantize(x.to(target.device), Target.floats(x.dtype))[0].cpu()
    exact = F.gelu(x.double())
    torch.testing.assert_close(y.double(), exact, rtol=5e-7, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("format", "block", "rotation"),
    [(torch.int8, (1, 64), None), (torch.int8, "row", 64), (E4M3, "row", None)],
)
def test_their_codes_are_those_of_their_floats(target, format, block, rotation):
    x, residual = torch.randn(2, 40, 200, device=target.device)
    weight, bias = torch.randn(2, 200, device=target.device)
    options = {"dtype": format, "block": block, "rotation": rotation}
    q, total = r8.add_layernorm_quantize(x, residual, weight, bias, **options)
    assert same_bits(total, x + residual)
    for actual, floats in [
        (q, F.layer_norm(total, (200,), weight, bias)),
        (r8.gelu_quantize(x, **options), F.gelu(x)),
        (r8.gelu_quantize(x, approximate="tanh", **options), ACTIVATIONS["gelu_tanh"](x)),
    ]:
        assert_quantizes(actual, floats, format, block, rotation=rotation)


@pytest.mark.parametrize("shape", [(3, 40), (0, 40), (40,)], ids=str)
@pytest.mark.parametrize("post_norm", [False, True])
def test_float64_strided_and_empty_inputs(device, shape, post_norm):
    x, residual = torch.randn(*shape, 2, dtype=torch.float64, device=device).unbind(-1)
    q, carried = r8.add_layernorm_quantize(x, residual, None, post_norm=post_norm, dtype="int8")
    exact = layer_norm(x + residual, 1e-5)
    assert q.dtype == carried.dtype == torch.float64
    torch.testing.assert_close(q.dequantize(torch.float64), exact, atol=0.02, rtol=0)
    expected, tolerance = (exact, 1e-5) if post_norm else (x + residual, 0)
    torch.testing.assert_close(carried, expected, atol=tolerance, rtol=0)
    gelu = r8.gelu_quantize(x, "int8").dequantize(torch.float64)
    torch.testing.assert_close(gelu, F.gelu(x), atol=0.02, rtol=0)


def test_they_compile_for_any_batch(device):
    w = packed_weight(8, 32, device, "int8")

    def block(x, embedding):
        modulation = embedding[:, None].chunk(2, -1)
        q, total = r8.add_layernorm_quantize(x, x, None, dtype="int8", modulation=modulation)
        return r8.linear(q, w), r8.linear(r8.gelu_quantize(total, "int8"), w)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, tokens in ((2, 5), (3, 7)):
        inputs = (
            torch.randn(batch, tokens, 32, device=device),
            torch.randn(batch, 64, device=device),
        )
        assert all(map(same_bits, compiled(*inputs), block(*inputs)))


def test_a_bad_argument_is_named():
    x = torch.randn(2, 3, 8)
    row, vectors = x[0, 0], x[:, :1]
    for error, text, arguments, options in [
        (TypeError, "residual must have x's dtype", (x.half(), row), {}),
        (ValueError, r"weight must have shape \(8,\)", (None, row[:4]), {}),
        (TypeError, "bias's dtype", (None, row, row.int()), {}),
        (TypeError, "modulation must be a pair", (None, None), {"modulation": vectors}),
        (TypeError, "modulation must be a tensor", (None, None), {"modulation": (vectors, None)}),
        (ValueError, r"\(2, 1, 8\).+got \(2, 8\)", (None, None), {"modulation": [x[:, 0]] * 2}),
        (ValueError, "modulation's shift must have", (None, None), {"modulation": (vectors, x)}),
    ]:
        with pytest.raises(error, match=text):
            r8.add_layernorm_quantize(x, *arguments, **options)
    with pytest.raises(ValueError, match="approximate must be 'none' or 'tanh', got 'erf'"):
        r8.gelu_quantize(x, approximate="erf")
