import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.formats import FORMATS
from riffle8.ops import add_rmsnorm_quantize as norm_ops
from riffle8.ops import silu_mul_quantize as silu_ops
from riffle8.ops.target import Target
from tests.support import E4M3, E4M3_FNUZ, E5M2, assert_same_packed, same_bits
from tests.support.decoding_ops import assert_quantizes

BF16 = torch.bfloat16
CASES = [
    (E4M3, (33, 4096), "row", BF16),
    (E4M3, (2, 9, 1000), (1, 128), torch.float16),
    (E4M3_FNUZ, (40, 576), "row", BF16),
    (E4M3_FNUZ, (9, 4096), (1, 128), BF16),
    (E5M2, (200, 13), "row", torch.float32),
    (torch.int8, (5, 14336), "row", BF16),
    (torch.int8, (40, 576), (1, 64), torch.float32),
    (torch.int8, (3, 34816), "row", BF16),
]
each_case = pytest.mark.parametrize(("dtype", "shape", "block", "float_dtype"), CASES, ids=str)


def normalized(h, weight, eps=1e-6):
    return F.rms_norm(h.double(), h.shape[-1:], weight.double(), eps)


def assert_has_a_kernel(target, choice):
    if target.backend in ("gpu", "hopper"):
        assert choice.kernel.startswith("gpu.")
    elif target.isa:
        assert choice.kernel.startswith("cpu.")


@each_case
def test_add_rmsnorm_quantize(target, dtype, shape, block, float_dtype):
    x, residual = (torch.randn(shape, device=target.device).to(float_dtype) for _ in range(2))
    weight = torch.randn(shape[-1], device=target.device).to(float_dtype)
    q, h = r8.add_rmsnorm_quantize(x, residual, weight, 1e-6, dtype, block)
    assert same_bits(h, x + residual)
    assert q.dtype == float_dtype
    assert_quantizes(q, normalized(h, weight), dtype, block)
    wanted = Target.checked(x, FORMATS[dtype], block, None, None)
    assert_has_a_kernel(target, norm_ops.plan(x, residual, norm_ops.Norm(weight, 0, 0), wanted)[0])


@pytest.mark.parametrize(
    ("block", "options"),
    [("row", {"amax_limit": 2.0}), ("tensor", {"scale": 0.004}), ("tensor", {}), ("column", {})],
    ids=str,
)
def test_gemmas_offset_smoothing_and_no_residual(target, block, options):
    x = torch.randn(700, 30, device=target.device, dtype=BF16).T / 100
    weight, smooth = (
        torch.randn(700, device=target.device).half(),
        torch.rand(700, device=target.device),
    )
    q, h = r8.add_rmsnorm_quantize(
        x, None, weight, 1e-4, E4M3, block, weight_offset=1, smooth=smooth, **options
    )
    assert torch.equal(h, x)
    assert_quantizes(q, normalized(x, weight.double() + 1, 1e-4) * smooth, E4M3, block, **options)


def test_a_float64_sum_is_exact(target):
    x, residual = torch.randn(2, 8, 256, device=target.device, dtype=torch.float64)
    q, h = r8.add_rmsnorm_quantize(x, residual, x[0], dtype=E4M3)
    assert torch.equal(h, x + residual)
    assert_quantizes(q, normalized(h, x[0]), E4M3, "row")


@each_case
@pytest.mark.parametrize("halves", [False, True], ids=["apart", "halves"])
def test_silu_mul_quantize(target, dtype, shape, block, float_dtype, halves):
    both = torch.randn(*shape[:-1], 2 * shape[-1], device=target.device).mul(3).to(float_dtype)
    gate, up = both.chunk(2, -1) if halves else (both[..., ::2], both[..., 1::2].contiguous())
    q = r8.silu_mul_quantize(gate, up, dtype, block)
    assert_quantizes(q, F.silu(gate.double()) * up, dtype, block)
    wanted = Target.checked(gate, FORMATS[dtype], block, None, None)
    assert_has_a_kernel(target, silu_ops.plan(gate, up, wanted)[0])


@pytest.mark.parametrize(("activation", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_a_gelu_takes_silus_place(target, activation, approximate):
    gate, up = torch.randn(33, 2000, device=target.device).mul(3).bfloat16().chunk(2, -1)
    gate[0, :4] = torch.tensor([-200.0, -60.0, 0.0, 100.0])
    wanted = Target.checked(gate, FORMATS[torch.int8], "row", None, None)
    q = r8.from_codes(*silu_ops.silu_mul_quantize(gate, up, wanted, activation), "row")
    assert_quantizes(q, F.gelu(gate.double(), approximate=approximate) * up, torch.int8, "row")
    assert_has_a_kernel(target, silu_ops.plan(gate, up, wanted, activation)[0])


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_results_can_stay_floats(target, dtype):
    x, other = torch.randn(2, 5, 1100, device=target.device).to(dtype)
    norm, by_row, by_part = (
        norm_ops.Norm(other[0], 1e-6, 0.0),
        *(Target.floats(dtype, each) for each in ("row", (1024,))),
    )
    normed, no_scale, total = norm_ops.add_rmsnorm_quantize(x, other, norm, by_row)
    assert no_scale is None
    assert same_bits(total, x + other)
    torch.testing.assert_close(normed, normalized(total, other[0]).to(dtype))
    gated, _ = silu_ops.silu_mul_quantize(x, other, by_part)
    torch.testing.assert_close(gated, (F.silu(x.double()) * other).to(dtype))
    assert_has_a_kernel(target, norm_ops.plan(x, other, norm, by_row)[0])
    assert_has_a_kernel(target, silu_ops.plan(x, other, by_part)[0])


@pytest.mark.parametrize(
    ("block", "options"),
    [("row", {"amax_limit": 2.0}), ("tensor", {"scale": 0.01}), ("tensor", {})],
)
def test_silu_with_extreme_gates_and_uneven_rows(target, block, options):
    both = torch.randn(4, 6, 1024, device=target.device, dtype=BF16)[:, :5]
    gate, up = both.chunk(2, -1)
    gate[0, 0, :4] = torch.tensor([-200.0, -60.0, 0.0, 100.0])
    q = r8.silu_mul_quantize(gate, up, "int8", block, **options)
    assert_quantizes(q, F.silu(gate.double()) * up, torch.int8, block, **options)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
def test_a_zero_row_stays_zero_and_a_nan_stays_in_its_row(target, dtype):
    x = torch.randn(3, 13, device=target.device)
    x[0], x[1, 4] = 0, float("nan")
    normed, _ = r8.add_rmsnorm_quantize(x, x, x[2], dtype=dtype)
    for values in (normed.dequantize(), r8.silu_mul_quantize(x, x, dtype).dequantize()):
        assert (values[0] == 0).all()
        assert values[1].isnan().all()
        assert values[2].isfinite().all()


def test_empty_inputs(target):
    x = torch.empty(0, 8, device=target.device)
    q, h = r8.add_rmsnorm_quantize(x, x, torch.ones(8, device=target.device))
    assert q.shape == h.shape == r8.silu_mul_quantize(x, x).shape == (0, 8)


def test_they_compile_into_one_graph(device):
    def both(x, weight):
        q, h = r8.add_rmsnorm_quantize(x, x, weight, dtype="int8")
        return q, h, r8.silu_mul_quantize(x, h, block="tensor", scale=0.5), r8.compute_scale(h)

    torch._dynamo.reset()
    inputs = torch.randn(4, 64, device=device), torch.randn(64, device=device)
    actual, expected = (
        torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs),
        both(*inputs),
    )
    assert_same_packed(actual[0], expected[0])
    assert_same_packed(actual[2], expected[2])
    torch.testing.assert_close(actual[1::2], expected[1::2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"residual": torch.ones(8)}, ValueError, r"residual must have shape \(4, 8\)"),
        ({"residual": torch.ones(4, 8).half()}, TypeError, "residual must have x's dtype"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape \(8,\)"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "on cpu, got .* on meta"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"smooth": torch.ones(8).int()}, TypeError, "smooth's dtype"),
        ({"eps": -1.0}, ValueError, "eps must be finite and at least 0"),
        ({"weight_offset": float("nan")}, ValueError, "weight_offset must be finite"),
        ({"scale": 1.0}, ValueError, "pass block='tensor'"),
    ],
)
def test_bad_arguments_to_the_norm_name_their_cause(options, error, message):
    arguments = {"x": torch.ones(4, 8), "residual": None, "weight": torch.ones(8), **options}
    with pytest.raises(error, match=message):
        r8.add_rmsnorm_quantize(**arguments)


def test_gate_and_up_must_be_alike():
    with pytest.raises(ValueError, match=r"up must have shape \(4, 8\)"):
        r8.silu_mul_quantize(torch.ones(4, 8), torch.ones(8))
    with pytest.raises(TypeError, match="up must have gate's dtype"):
        r8.silu_mul_quantize(torch.ones(4, 8), torch.ones(4, 8).half())
