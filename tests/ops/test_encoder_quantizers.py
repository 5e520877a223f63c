"""The LayerNorm and GELU quantizers, against float64."""

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.formats import FORMATS
from riffle8.ops import add_layernorm_quantize as norm_ops
from riffle8.ops import gelu_quantize as gelu_ops
from riffle8.ops.add_layernorm_quantize import LayerNorm, add_layernorm_quantize
from riffle8.ops.target import Target
from tests.support import E4M3, kernel_of, same_bits
from tests.support.decoding_ops import assert_rounded

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "silu": F.silu,
}
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


@each_dtype
@pytest.mark.parametrize("columns", [5, 384, 1100])
@pytest.mark.parametrize("kind", ["alone", "pre-norm", "post-norm", "scaled"])
def test_layer_norm(on_cpu, dtype, columns, kind):
    x, residual = (torch.randn(2, 2, 3, columns) + 3).to(dtype)
    weight, bias, gain = torch.randn(3, columns).to(dtype)
    residual, bias = (None, None) if kind == "alone" else (residual, bias)
    norm = LayerNorm(weight, bias, 0.1, kind == "post-norm", gain if kind == "scaled" else None)
    floats = Target.floats(dtype)
    choice = norm_ops.plan(x, residual, norm, floats)
    assert choice.kernel == kernel_of(on_cpu, "add_layernorm_quantize")

    y, _, carried = add_layernorm_quantize(x, residual, norm, floats)
    total = x.float() * (gain if kind == "scaled" else 1) + (0 if residual is None else residual)
    total = total.to(dtype)
    centred = total.double() - total.double().mean(-1, True)
    exact = centred / (centred.square().mean(-1, True) + 0.1).sqrt() * weight
    assert_rounded(y, exact + (0 if bias is None else bias))
    assert same_bits(carried, y if kind == "post-norm" else total)


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(on_cpu, dtype, activation):
    x, floats = (3 * torch.randn(7, 133)).to(dtype), Target.floats(dtype)
    assert gelu_ops.plan(x, floats, activation).kernel == kernel_of(on_cpu, "gelu_quantize")
    y, _ = gelu_ops.gelu_quantize(x, floats, activation)
    assert_rounded(y, ACTIVATIONS[activation](x.double()))


@pytest.mark.parametrize(
    ("format", "block", "rotation"),
    [(torch.int8, (1, 64), None), (torch.int8, "row", 64), (E4M3, "row", None)],
)
def test_their_codes_are_those_of_their_floats(on_cpu, format, block, rotation):
    x, norm = torch.randn(9, 200), LayerNorm(torch.randn(200), torch.randn(200), 1e-5)
    target = Target.checked(x, FORMATS[format], block, None, None, rotation)
    for run in (
        lambda to: add_layernorm_quantize(x, x, norm, to),
        lambda to: gelu_ops.gelu_quantize(x, to),
    ):
        codes, scale, *_ = run(target)
        expected = r8.quantize(run(Target.floats(x.dtype))[0], format, block, rotation=rotation)
        assert same_bits(codes, expected.codes)
        assert same_bits(scale, expected.scale)


def test_a_norm_of_another_dtype_or_size_is_named():
    x, floats = torch.randn(2, 8), Target.floats(torch.float32)
    with pytest.raises(TypeError, match="bias must have x's dtype"):
        add_layernorm_quantize(x, None, LayerNorm(x[0], x[0].half(), 1e-5), floats)
    with pytest.raises(ValueError, match=r"weight must have shape \(8,\)"):
        add_layernorm_quantize(x, None, LayerNorm(x[0, :4], None, 1e-5), floats)
