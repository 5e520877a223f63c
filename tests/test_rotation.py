"""Rotated tensors: their codes on each backend, their products, and what torch does with them."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.formats import FORMATS
from riffle8.ops import add_rmsnorm_quantize as norm_ops
from riffle8.ops import experts as expert_ops
from riffle8.ops import silu_mul_quantize as silu_ops
from riffle8.ops.arguments import form_of
from riffle8.ops.quantize import plan_quantize
from riffle8.ops.target import Target
from riffle8.rotation import rotate
from tests.support import (
    E4M3,
    assert_product,
    assert_same_packed,
    exact_rotation,
    exact_values,
    kernel_of,
    kernels,
    relative_error,
    same_bits,
)

INT8, BF16, F16, F32 = torch.int8, torch.bfloat16, torch.float16, torch.float32
ROWS = Target(INT8, "row", "computed", None, 64, None)


def with_outliers(*shape, dtype=BF16, device="cpu"):
    x = torch.randn(shape)
    x[..., 3:-8:97] *= 30
    return x.to(device, dtype)


def rotated(x, block="row", dtype="int8", **options):
    return r8.quantize(x, dtype, block, rotation=64, **options)


def rotated_weight(*shape, device="cpu"):
    return r8.preshuffle(rotated(torch.randn(shape).to(device, BF16)))


def assert_rounds(q, values):
    """The fused quantizers' rule, against float64."""
    with r8.use_backend("reference"):
        exact = r8.quantize(exact_rotation(values).cpu(), "int8")
    torch.testing.assert_close(q.scale.cpu(), exact.scale, rtol=1e-5, atol=0)
    differences = (q.codes.cpu().int() - exact.codes.int()).abs()
    assert differences.max() <= 1
    assert differences.sum() <= max(differences.numel() // 1000, 1)
    assert q.rotation == 64


@pytest.mark.parametrize("columns", [1, 63, 64, 200, 576])
def test_the_rotation_is_sylvesters_matrix_and_its_own_inverse(columns):
    x = torch.randn(2, 3, columns, dtype=torch.float64)
    torch.testing.assert_close(rotate(x, 64), exact_rotation(x))
    torch.testing.assert_close(rotate(rotate(x, 64), 64), x)


@pytest.mark.parametrize(
    ("shape", "dtype", "block", "options"),
    [
        ((5, 4096), BF16, "row", {}),
        ((3, 2, 200), F16, "row", {"amax_limit": 6.0}),
        ((2, 40), BF16, "row", {}),
        ((2, 16500), F32, "row", {}),
        ((37, 128), F32, "row", {}),
        ((4, 330), BF16, (1, 128), {"dtype": E4M3}),
        ((4, 576), BF16, "tensor", {"scale": 0.05}),
    ],
    ids=str,
)
def test_every_backend_gives_the_references_bits(target, shape, dtype, block, options):
    x = with_outliers(*shape, dtype=dtype)
    q = rotated(x.to(target.device), block, **options)
    flags = "scale" in options, "amax_limit" in options, False, False
    choice = plan_quantize(x.shape, dtype, q.device, q.codes.dtype, q.block, *flags, 64)
    assert choice.kernel == kernel_of(target, "quantize")
    values = q.dequantize()
    with r8.use_backend("reference"):
        expected = rotated(x, block, **options)
        assert_same_packed(q, expected)
        assert torch.equal(values.cpu(), expected.dequantize())
    assert relative_error(values, exact_values(q)) < 1e-6
    if not options:
        assert_rounds(q, x)


@pytest.mark.parametrize("block", ["tensor", "column", (1, 32), (128, 128)], ids=str)
def test_any_block_takes_a_rotation(device, block):
    x = with_outliers(130, 200, device=device)
    q = rotated(x, block)
    assert relative_error(q.dequantize(), x) < 0.03
    assert torch.equal(r8.compute_scale(x, "int8", block, rotation=64), q.scale)


@pytest.mark.parametrize("shape", [(3, 576), (2, 200)], ids=str)
def test_the_fused_quantizers_rotate(target, shape):
    x, other = (with_outliers(*shape, device=target.device) for _ in range(2))
    gain = torch.randn(shape[1]).to(x)
    q, total = r8.add_rmsnorm_quantize(x, other, gain, 1e-6, "int8", rotation=64)
    assert torch.equal(total, x + other)
    assert_rounds(q, F.rms_norm(total.double(), shape[1:], gain.double(), 1e-6))
    choice = norm_ops.plan(x, other, norm_ops.Norm(gain, 1e-6, 0.0), ROWS)[0]
    assert choice.kernel == kernel_of(target, "add_rmsnorm_quantize")

    q = r8.silu_mul_quantize(x, other, "int8", rotation=64)
    assert_rounds(q, F.silu(x.double()) * other.double())
    assert silu_ops.plan(x, other, ROWS)[0].kernel == kernel_of(target, "silu_mul_quantize")

    rows = torch.arange(2 * len(x), dtype=torch.int32, device=x.device).view(-1, 2)
    codes, scale = expert_ops.scatter_quantize(x, rows, ROWS)
    assert same_bits(codes[::2], rotated(x).codes)
    assert torch.equal(scale[1::2], rotated(x).scale)
    choice = expert_ops.plan_scatter(form_of(x), 2, ROWS[:-1])
    assert choice.kernel == kernel_of(target, "scatter_quantize")


@pytest.mark.parametrize(("m", "k"), [(1, 4096), (3, 1000), (40, 200)])
def test_a_product_rotates_its_input_without_another_launch(target, m, k):
    x, w = with_outliers(m, k, device=target.device), rotated_weight(96, k, device=target.device)
    y = r8.linear(x, w, out_dtype=F32)
    assert_product(y, rotated(x), w)
    assert torch.equal(y, r8.linear(rotated(x), w, out_dtype=F32))
    assert kernels(x, w) == kernels(x, r8.preshuffle(r8.quantize(w, "int8")))
    assert "rotated by 64" in r8.explain(x, w)


def test_outliers_cost_a_rotated_product_less_than_either_plain_format():
    x, w = with_outliers(32, 1024, dtype=F32), torch.randn(64, 1024)
    int8, fp8, ours = (
        relative_error(r8.linear(x, q), x @ w.T)
        for q in (r8.quantize(w, "int8"), r8.quantize(w, "fp8"), rotated(w))
    )
    assert ours < min(int8, fp8) / 2


@pytest.mark.parametrize(
    "rule",
    [None, r8.InputRule((1, 64)), r8.InputRule("tensor", 0.2), r8.InputRule(symmetric=False)],
    ids=str,
)
def test_every_input_rule_keeps_the_rotation(device, rule):
    x, w = with_outliers(5, 200, device=device), rotated_weight(3, 48, 200, device=device)
    offsets = torch.tensor([2, 2, 5], device=device)
    y = r8.grouped_linear(x, w.with_inputs(rule), offsets)
    assert relative_error(y[2:], x[2:].float() @ w.dequantize()[2].T) < 0.03
    w = rotated_weight(48, 200, device=device).with_inputs(rule)
    assert relative_error(r8.linear(x, w), x.float() @ w.dequantize().T) < 0.03
    assert ("torch rotates x" in r8.explain(x, w)) == (rule is None)


def test_gradients_pass_as_if_the_weight_were_its_values(device):
    x = torch.randn(5, 200, device=device, requires_grad=True)
    w, stack = rotated_weight(48, 200, device=device), rotated_weight(1, 48, 200, device=device)
    grad, offsets = torch.randn(5, 48, device=device), torch.tensor([5], device=device)
    for y, weight in ((r8.linear(x, w), w), (r8.grouped_linear(x, stack, offsets), stack)):
        expected = grad @ weight.dequantize().view(48, 200)
        assert relative_error(torch.autograd.grad(y, x, grad)[0], expected) < 1e-5
    _, tangent = torch.func.jvp(lambda x: r8.linear(x, w), (x.detach(),), (x.detach(),))
    assert relative_error(tangent, x @ w.dequantize().T) < 1e-5


def test_it_compiles_whole():
    w = rotated_weight(48, 200)

    def layer(x):
        return r8.linear(r8.silu_mul_quantize(x, x, "int8", rotation=64), w) + F.linear(x, w)

    x = torch.randn(5, 200)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_reads_across_the_rotation_see_the_values():
    w, x = rotated(torch.randn(128, 192)), torch.randn(4, 128)
    values = w.dequantize()
    torch.testing.assert_close(x @ w, x @ values)
    torch.testing.assert_close(F.linear(x, w.t()), x @ values)
    torch.testing.assert_close(torch.addmm(x[:, :1], x, w), x[:, :1] + x @ values)
    assert torch.equal(w.t().contiguous(), values.T)
    assert torch.equal(w.t().dequantize(), values.T)
    assert torch.equal(w + 0, values)
    other = rotated_weight(8, 128)
    assert torch.equal(r8.linear(w.t(), other), r8.linear(values.T, other))
    with pytest.raises(ValueError, match="rotated PackedTensor cannot be transposed"):
        r8.preshuffle(w.t())


def test_copying_into_it_rotates():
    w, values = rotated_weight(128, 128), torch.randn(128, 128)
    assert_same_packed(w.copy_(values), rotated(values))
    plain, turned = r8.quantize(values, "int8"), rotated(values.T).t()
    for source in (plain, turned):
        assert_same_packed(w.copy_(source), rotated(source.dequantize()))
    assert_same_packed(plain.copy_(w), r8.quantize(w.dequantize(), "int8"))
    assert_same_packed(w.copy_(rotated(values)), rotated(values))


def test_copies_moves_and_pickles_keep_it(device):
    w = rotated_weight(48, 200)
    file = io.BytesIO()
    torch.save(w, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    again = r8.from_codes(w.codes, w.scale, "row", rotation=64)
    for each in (copy.deepcopy(w), w.to(device), w.half(), loaded, again, w.with_inputs(None)):
        assert_same_packed(each, w)
    assert "rotation=64" in repr(w)
    fp8 = rotated(w, dtype="fp8")
    assert torch.equal(r8.to_dialect(fp8, torch.float8_e4m3fnuz).dequantize(), fp8.dequantize())


def test_only_a_rotated_tensor_is_pickled_in_the_second_format():
    x = torch.randn(2, 64)
    plain, new = (
        q.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[1][0] for q in (r8.quantize(x), rotated(x))
    )
    assert (plain["version"], new["version"]) == (1, 2)
    assert new.keys() - plain.keys() == {"rotation"}


def test_the_second_format_still_opens():
    stored = torch.load(Path(__file__).parent / "fixtures" / "packed_tensors_v2.pt")
    for name, (q, values) in stored.items():
        assert q.rotation == 64, name
        assert torch.equal(q.dequantize(), values), name
    assert {FORMATS[q.codes.dtype].is_float for q, _ in stored.values()} == {False, True}


@pytest.mark.parametrize("rotation", [32, 256, 0, 64.0, "64", True])
def test_a_rotation_that_does_not_exist_is_refused(rotation):
    x = torch.randn(2, 256)
    calls = (
        lambda **options: r8.quantize(x, **options),
        lambda **options: r8.compute_scale(x, **options),
        lambda **options: r8.silu_mul_quantize(x, x, **options),
        lambda **options: r8.add_rmsnorm_quantize(x, None, x[0], **options),
        lambda **options: r8.from_codes(x.char(), 1.0, "tensor", **options),
        r8.Scheme,
    )
    for call in calls:
        with pytest.raises(ValueError, match="rotation must be 64 or None"):
            call(rotation=rotation)


def test_operands_with_different_rotations_are_refused():
    x = torch.randn(2, 128)
    plain, stack = r8.quantize(x, "int8"), rotated_weight(1, 8, 128)
    with pytest.raises(ValueError, match="x has rotation=None, but w has rotation=64"):
        r8.linear(plain, rotated(x))
    with pytest.raises(ValueError, match="x has rotation=64, but w has rotation=None"):
        F.linear(rotated(x), plain)
    with pytest.raises(ValueError, match="x has rotation=None, but w has rotation=64"):
        r8.grouped_linear(plain, stack, torch.tensor([2]))
