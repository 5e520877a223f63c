import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import riffle8 as r8
from riffle8.backends.cpu import linear_torch
from riffle8.ops.definition import forget_plans
from tests.support import (
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    FORMATS,
    LAYOUTS,
    assert_equal,
    assert_product,
    assert_same_packed,
    exact_values,
    kernels,
    packed_weight,
    relative_error,
    same_bits,
)
from tests.support.child_python import run_python

fp8_and_int8 = pytest.mark.parametrize("dtype", ["fp8", "int8"])
F32 = torch.float32


def operands(target, m, n, k, dtype="fp8", x_block="row", w_block="row", layout="auto"):
    x = torch.randn(m, k, device=target.device) * torch.rand(m, 1, device=target.device).add(0.5)
    w = packed_weight(n, k, target.device, dtype, w_block, layout)
    return r8.quantize(x.bfloat16(), dtype, x_block), w


def assert_runs_on(target, x, w, *args, **options):
    assert kernels(x, w, *args, **options)[-1].startswith(f"{target.backend}.")
    assert_native(target, x, w, *args, **options)


def assert_native(target, x, w, *args, **options):
    """If the target is an instruction set of the native core, that runs every step."""
    if target.isa:
        steps = re.findall(r"^  runs (.*)", r8.explain(x, w, *args, **options), re.MULTILINE)
        assert {step.partition(" with ")[2] for step in steps} == {target.isa}


@fp8_and_int8
@pytest.mark.parametrize(
    ("n", "k", "row_counts"),
    [
        (384, 1024, (1, 2, 3, 5, 16, 17, 33, 64, 65, 300)),
        (129, 200, (1, 17, 130)),
        (32, 256, (255, 256)),
        (1, 256, (1, 70)),
        (40, 1, (3, 70)),
        (72, 10944, (1, 16, 200)),
    ],
)
def test_row_scales_at_awkward_sizes(target, dtype, n, k, row_counts):
    bias = torch.randn(n, device=target.device)
    for m in row_counts:
        x, w = operands(target, m, n, k, dtype)
        assert_runs_on(target, x, w, bias, out_dtype=F32)
        assert_product(r8.linear(x, w, bias, out_dtype=F32), x, w, bias)


@fp8_and_int8
@pytest.mark.parametrize(
    "float_dtype", [torch.bfloat16, torch.float16, F32, torch.float64], ids=str
)
def test_a_float_input_is_quantized_on_the_way_in(target, dtype, float_dtype):
    w = packed_weight(136, 640, target.device, dtype)
    bias = torch.randn(136, device=target.device, dtype=float_dtype)
    for shape in [(640,), (2, 1, 640), (3, 640), (4, 40, 640)]:
        x = torch.randn(shape, device=target.device, dtype=float_dtype)
        y = r8.linear(x, w, bias)
        assert (y.dtype, y.shape) == (float_dtype, (*shape[:-1], 136))
        assert_runs_on(target, x, w, bias)
        assert_product(y, r8.quantize(x, dtype), w, bias)


@fp8_and_int8
@given(data=st.data())
def test_any_shape_block_and_layout(target, dtype, data):
    m, n, k = (data.draw(st.integers(1, most)) for most in (140, 140, 400))
    blocks = st.sampled_from(["row", "tensor", "column", (1, 64), (128, 128), (3, 50), (16, 512)])
    layout = data.draw(st.sampled_from(("auto", *LAYOUTS)))
    x, w = operands(target, m, n, k, dtype, data.draw(blocks), data.draw(blocks), layout)
    bias = torch.randn(n, device=target.device) if data.draw(st.booleans()) else None
    out_dtype = data.draw(st.sampled_from([F32, torch.bfloat16, torch.float16]))
    assert_product(r8.linear(x, w, bias, out_dtype=out_dtype), x, w, bias)


@fp8_and_int8
@pytest.mark.parametrize("m", [4, 200])
@pytest.mark.parametrize(
    ("x_block", "w_block"),
    [
        ("tensor", "tensor"),
        ((1, 128), (128, 128)),
        ((1, 64), "row"),
        ("row", (1, 128)),
        ((3, 256), (48, 128)),
    ],
    ids=str,
)
def test_tensor_and_block_scales_run_on_a_kernel(target, dtype, m, x_block, w_block):
    x, w = operands(target, m, 200, 448, dtype, x_block, w_block)
    if (target.backend, x_block) == ("hopper", (1, 64)):
        assert kernels(x, w, out_dtype=F32) == ["gpu.linear"]
    else:
        assert_runs_on(target, x, w, out_dtype=F32)
    assert_product(r8.linear(x, w, out_dtype=F32), x, w)


@pytest.mark.parametrize("m", [5, 130])
@pytest.mark.parametrize(
    ("x_dtype", "w_dtype"),
    [(E4M3_FNUZ, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2_FNUZ, E5M2_FNUZ), (E5M2, E4M3_FNUZ)],
    ids=str,
)
def test_formats_and_dialects_mix(target, m, x_dtype, w_dtype):
    x = r8.quantize(torch.randn(m, 256, device=target.device), x_dtype)
    w = r8.to_dialect(packed_weight(72, 256, target.device, w_dtype), w_dtype)
    assert_product(r8.linear(x, w), x, w)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_weight_code_has_its_value(target, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=target.device).view(dtype).view(256, 1)
    layout = "cpu" if target.isa else "hopper"
    w = r8.to_dialect(r8.preshuffle(r8.from_codes(codes, 1.0, "tensor"), layout), dtype)
    one = torch.ones(1, 1, device=target.device)
    for each in (one, one.half(), one.bfloat16()):
        assert_equal(r8.linear(each, w.with_inputs(None), out_dtype=F32), codes.float().T)
    assert_equal(r8.linear(r8.quantize(one, dtype, "tensor", scale=1.0), w), codes.float().T)


@fp8_and_int8
@pytest.mark.parametrize("m", [1, 16, 200])
def test_positive_inputs_are_summed_precisely(target, dtype, m):
    x = r8.quantize(torch.rand(m, 8192, device=target.device), dtype)
    w = r8.preshuffle(r8.quantize(torch.rand(128, 8192, device=target.device), dtype))
    assert_product(r8.linear(x, w), x, w)


@pytest.mark.parametrize("m", [1, 200])
def test_fast_accumulation_costs_little_on_signed_inputs(target, m):
    x, w = operands(target, m, 128, 4096)
    y = r8.linear(x, w, out_dtype=F32, fast_accum=True)
    assert relative_error(y, exact_values(x) @ exact_values(w).T) < 3e-3


@pytest.mark.parametrize("m", [1, 16, 200])
def test_many_small_terms_are_not_lost(target, m):
    x, w = (
        r8.quantize(torch.full((rows, 8192), value, device=target.device), "fp8", "tensor", scale=1)
        for rows, value in ((m, 1 / 32), (128, 3.0))
    )
    assert (r8.linear(x, r8.preshuffle(w)) == 768).all()


@pytest.mark.parametrize(("code", "k"), [(127, 64), (-128, 4096), (-128, 140000)])
def test_int8_sums_neither_saturate_nor_wrap(target, code, k):
    codes = torch.full((32, k), code, dtype=torch.int8, device=target.device)
    q = r8.from_codes(codes, 1.0, "tensor", dtype=F32)
    if target.backend in ("gpu", "hopper"):
        assert kernels(q, r8.preshuffle(q)) != ["reference.linear"]
    assert (r8.linear(q, r8.preshuffle(q)) == float(code * code * k)).all()


def test_int8_is_exact_when_onednn_is_held_to_avx2():
    program = (
        "import torch, riffle8 as r8;"
        "q = r8.from_codes(torch.full((32, 64), 127, dtype=torch.int8), 1.0, 'tensor');"
        "print(r8.linear(q, q, out_dtype=torch.float32).unique().tolist())"
    )
    output = run_python("-c", program, ONEDNN_MAX_CPU_ISA="AVX2").stdout
    assert output.strip() == "[1032256.0]"


def test_the_int_mm_kernel_also_on_a_processor_that_would_not_choose_it(monkeypatch, request):
    request.addfinalizer(forget_plans)
    monkeypatch.setattr(linear_torch, "int_mm_is_fast_and_exact", lambda: True)
    x = r8.quantize(torch.randn(7, 77), "int8")
    w, bias = packed_weight(19, 77, dtype="int8", layout="plain"), torch.randn(19)
    assert kernels(x, w, bias) == ["cpu.linear_int_mm"]
    assert_product(r8.linear(x, w, bias), x, w, bias)


def test_an_int8_row_does_not_depend_on_its_batch(target):
    w = packed_weight(256, 4096, target.device, "int8")
    x, bias = torch.randn(300, 4096, device=target.device), torch.randn(256, device=target.device)
    whole = r8.linear(x, w, bias)
    for m in (1, 3, 16, 64):
        assert same_bits(r8.linear(x[:m], w, bias), whole[:m])


@pytest.mark.parametrize("block", ["row", (128, 128)])
def test_the_same_call_gives_the_same_bits(target, block):
    n, calls = (7168, 100) if target.device == "cuda" else (256, 5)
    w, x = (
        packed_weight(n, 4096, target.device, block=block),
        torch.randn(4, 4096, device=target.device),
    )
    first = r8.linear(x, w)
    assert all(torch.equal(r8.linear(x, w), first) for _ in range(calls))


@fp8_and_int8
@pytest.mark.parametrize("m", [3, 20, 130])
def test_a_zero_row_gives_the_bias_and_a_nan_stays_in_its_row(target, dtype, m):
    x, w = torch.randn(m, 13, device=target.device), packed_weight(24, 13, target.device, dtype)
    bias = torch.randn(24, device=target.device)
    expected = r8.linear(x, w, bias)
    x[0], x[1, 5], x[2, 0] = 0, float("nan"), float("inf")
    expected[0], expected[1:3] = bias, float("nan")
    assert_equal(r8.linear(x, w, bias), expected)


def test_strided_and_misaligned_inputs(target):
    w = packed_weight(40, 128, target.device)
    bias = torch.randn(80, device=target.device)[::2]
    base = torch.randn(128 * 130 + 1, device=target.device, dtype=torch.bfloat16)
    matrix = base[1:].view(128, 130)
    for x in (base[1:129], matrix[:5, 1:129], matrix.T, matrix[0, :128].expand(3, 128)):
        assert same_bits(r8.linear(x, w, bias), r8.linear(x.clone().contiguous(), w, bias.clone()))


@pytest.mark.parametrize("block", ["row", "tensor", (2, 64), (2, 3, 64), (3, 128)], ids=str)
def test_a_quantized_input_of_three_dimensions(target, block):
    x = r8.quantize(torch.randn(3, 5, 128, device=target.device), "int8", block)
    w = packed_weight(40, 128, target.device, "int8")
    assert_product(r8.linear(x, w), x, w)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 8), (3, 0, 8), (3, 4, 0)])
def test_empty_products(target, m, n, k):
    bias, w = torch.randn(n, device=target.device), packed_weight(n, k, target.device)
    assert torch.equal(
        r8.linear(torch.ones(m, k, device=target.device), w, bias), bias.expand(m, n)
    )


@fp8_and_int8
@pytest.mark.parametrize("block", ["row", (128, 128)])
@pytest.mark.parametrize("float_dtype", [torch.bfloat16, torch.float16, F32], ids=str)
def test_weight_only(target, dtype, block, float_dtype):
    w = packed_weight(200, 384, target.device, dtype, block).with_inputs(None)
    for m in (1, 13, 32, 150):
        x = torch.randn(m, 384, device=target.device, dtype=float_dtype)
        assert len(kernels(x, w, out_dtype=F32)) == 1
        assert ("reference.linear" in kernels(x, w, out_dtype=F32)) == (
            target.backend == "reference"
        )
        assert_native(target, x, w, out_dtype=F32)
        if target.backend == "hopper" and float_dtype != F32:
            name = "hopper.linear_weight_only" + "_large_m" * (m > 16)
            assert kernels(x, w, out_dtype=F32) == [name]
        assert relative_error(r8.linear(x, w, out_dtype=F32), x.double() @ exact_values(w).T) < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_preshuffled_16_bit_weight(device, layout):
    x, w = (torch.randn(rows, 100, device=device, dtype=torch.bfloat16) for rows in (3, 40))
    assert torch.equal(r8.linear(x, r8.preshuffle(w, layout)), torch.nn.functional.linear(x, w))


@pytest.mark.parametrize(
    ("w_block", "rule", "x_block", "limit"),
    [
        ((128, 128), r8.InputRule(), (1, 128), None),
        ("row", r8.InputRule((1, 64)), (1, 64), None),
        ("row", r8.InputRule("tensor"), "tensor", None),
        ("row", r8.InputRule(amax_limit=1.5), "row", 1.5),
    ],
    ids=str,
)
@pytest.mark.parametrize("m", [1, 40])
def test_dynamic_input_rules(target, w_block, rule, x_block, limit, m):
    w = packed_weight(130, 384, target.device, "int8", w_block).with_inputs(rule)
    x = torch.randn(m, 384, device=target.device)
    assert w.inputs == rule
    assert_product(r8.linear(x, w), r8.quantize(x, "int8", x_block, amax_limit=limit), w)


@pytest.mark.parametrize(
    ("dtype", "zero_point", "expected"),
    [
        (E4M3, None, [-224, 224, 1.5]),
        (E4M3_FNUZ, None, [-112, 112, 1.5]),
        (torch.int8, None, [-64, 63.5, 1.5]),
        (torch.int8, 10, [-69, 58.5, 1.5]),
    ],
    ids=str,
)
def test_a_static_scale_saturates_as_checkpoints_do(target, dtype, zero_point, expected):
    w = r8.quantize(torch.eye(3, device=target.device), dtype, "tensor", scale=1.0)
    w = r8.to_dialect(r8.preshuffle(w), dtype).with_inputs(r8.InputRule("tensor", 0.5, zero_point))
    x = torch.tensor([[-1e4, 1e4, 1.5]] * 2, device=target.device)
    if dtype != E4M3_FNUZ:
        assert_native(target, x, w)
    assert r8.linear(x, w).tolist() == [expected] * 2


@pytest.mark.parametrize("preshuffled", [False, True])
@pytest.mark.parametrize(("m", "group"), [(1, 256), (20, 256), (150, 256), (20, 64)])
def test_computed_zero_points(target, preshuffled, m, group):
    w = r8.quantize(torch.randn(40, 256, device=target.device), "int8")
    w = (r8.preshuffle(w) if preshuffled else w).with_inputs(
        r8.InputRule((1, group), symmetric=False)
    )
    x = torch.rand(m, 256) * 4 - 1
    groups = x.view(m, -1, group)
    low, high = groups.amin(2, True).clamp_max(0), groups.amax(2, True).clamp_min(0)
    scale = (high - low) / 255
    zero_point = (-128 - low / scale).round()
    rounded = ((groups / scale).round() + zero_point).clamp(-128, 127) - zero_point
    expected = (rounded.double() * scale).view(m, 256) @ exact_values(w).cpu().T
    if preshuffled and target.backend in ("gpu", "hopper"):
        backend = target.backend if group == 256 else "gpu"
        assert kernels(x.to(target.device), w)[-1].startswith(backend)
    assert relative_error(r8.linear(x.to(target.device), w), expected) < 1e-6


@pytest.mark.parametrize("out_dtype", [E4M3, E5M2_FNUZ, torch.int8], ids=str)
@pytest.mark.parametrize(("m", "n"), [(2, 72), (20, 72), (150, 80)])
def test_8_bit_output_and_amax(target, out_dtype, m, n):
    x, w = operands(target, m, n, 256)
    floats, bias = x.dequantize(torch.bfloat16), torch.randn(n, device=target.device)
    for each, weight in ((x, w), (floats, w), (floats, w.with_inputs(None))):
        exact = r8.linear(each, weight, bias, out_dtype=F32)
        y, amax = r8.linear(
            each, weight, bias, out_dtype=out_dtype, out_scale=0.25, return_amax=True
        )
        assert_same_packed(y, r8.quantize(exact, out_dtype, "tensor", scale=0.25))
        assert (y.dtype, amax.item()) == (torch.bfloat16, exact.abs().max().item())
    if target.device == "cuda":  # the product's own kernel writes the codes
        assert f"to {str(out_dtype).removeprefix('torch.')}" in r8.explain(
            x, w, out_dtype=out_dtype
        )
        assert_runs_on(target, x, w, out_dtype=out_dtype)


@pytest.mark.parametrize("m", [3, 150])
def test_amax_sees_nan_and_nothing_past_the_edges(target, m):
    w = packed_weight(70, 128, target.device)
    x = torch.ones(m, 128, device=target.device)
    bias = -r8.linear(x, w)[0]  # a row that does not exist would give the bias alone
    y, amax = r8.linear(x, w, bias, return_amax=True)
    assert amax == y.abs().max() < 1e-3 * bias.abs().max()
    x[-1, 5] = float("nan")
    assert r8.linear(x, w, return_amax=True)[1].isnan()


@fp8_and_int8
@pytest.mark.parametrize("block", ["row", (128, 128)], ids=str)
def test_a_narrow_weight_with_a_long_k_is_split(target, dtype, block):
    x, w = operands(target, 100, 130, 20000, dtype, "row" if block == "row" else (1, 128), block)
    bias = torch.randn(130, device=target.device)
    if target.backend in ("gpu", "hopper"):
        assert_runs_on(target, x, w, bias, out_dtype=F32)
        assert re.search("splits=[2-9]", r8.explain(x, w, bias, out_dtype=F32))
    y = r8.linear(x, w, bias, out_dtype=F32)
    assert_product(y, x, w, bias)
    assert same_bits(r8.linear(x, w, bias, out_dtype=F32), y)


@pytest.mark.parametrize("m", [3, 150])
def test_a_nan_in_the_weight_stays_in_its_column(target, m):
    """K ends inside a stage, so a careless kernel would go on into the next rows' codes."""
    values = torch.randn(256, 384, device=target.device)
    values[128, 0] = float("nan")
    x, w = torch.randn(m, 384, device=target.device), r8.preshuffle(r8.quantize(values))
    assert r8.linear(x, w).isnan().any(0).nonzero().flatten().tolist() == [128]


def test_gradients_reach_x_and_the_bias_through_the_dequantized_weight(target):
    w = packed_weight(24, 128, target.device).with_inputs(r8.InputRule(scale=0.01))
    x = torch.randn(2, 3, 128, device=target.device, requires_grad=True)
    bias = torch.randn(24, device=target.device, requires_grad=True)
    y, grad = r8.linear(x, w, bias), torch.randn(2, 3, 24, device=target.device)
    y.backward(grad)
    assert torch.equal(y, r8.linear(x.detach(), w, bias.detach()))
    torch.testing.assert_close(x.grad, grad @ w.dequantize())
    torch.testing.assert_close(bias.grad, grad.sum((0, 1)))


def test_autocast_does_not_round_the_sums(target):
    x, w = operands(target, 20, 72, 1024, "int8")
    with torch.autocast(target.device, torch.bfloat16):
        y = r8.linear(x, w, out_dtype=F32)
    assert_product(y, x, w)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.ones(2, 9)}, ValueError, r"x must have shape \[..., 8\]"),
        ({"x": torch.ones(())}, ValueError, "x must have shape"),
        ({"x": torch.ones(2, 8).long()}, TypeError, "x's dtype"),
        ({"x": torch.ones(2, 8).to(E4M3)}, TypeError, "r8.from_codes"),
        ({"x": torch.ones(2, 8, device="meta")}, ValueError, "x is on meta, but w is on cpu"),
        ({"x": r8.quantize(torch.ones(2, 8), "int8")}, TypeError, "FP8 and INT8"),
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"w": torch.ones(4, 8)}, TypeError, "w must be a PackedTensor"),
        ({"w": r8.quantize(torch.ones(2, 4, 8))}, ValueError, r"w must have shape \[N, K\]"),
        ({"bias": torch.ones(8)}, ValueError, r"bias must have shape \(4,\)"),
        ({"bias": torch.ones(4).int()}, TypeError, "bias's dtype"),
        ({"bias": torch.ones(4, device="meta")}, ValueError, "bias is on meta"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype must be"),
        ({"out_dtype": E4M3}, ValueError, "without out_scale"),
        ({"out_dtype": "bf16"}, ValueError, "'bf16'(?! without)"),
        ({"out_scale": 1.0}, ValueError, "with out_scale"),
        ({"out_dtype": E4M3, "out_scale": 0.0}, ValueError, "out_scale must be positive"),
    ],
)
def test_bad_arguments_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        r8.linear(**{"x": torch.ones(2, 8), "w": r8.quantize(torch.ones(4, 8)), **options})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: r8.InputRule(scale=0.0), "scale must be positive"),
        (lambda: r8.InputRule(scale=torch.ones(2)), "a single number"),
        (lambda: r8.InputRule(zero_point=1), "needs a static scale"),
        (lambda: r8.InputRule(scale=1, zero_point=128), "from -128 to 127"),
        (lambda: r8.InputRule((1, 1, 8)), r"seen as \[M, K\]"),
        (lambda: packed_weight(4, 8).with_inputs(r8.InputRule(symmetric=False)), "an INT8 weight"),
        (
            lambda: r8.preshuffle(torch.ones(4, 8).half()).with_inputs(r8.InputRule()),
            "must be None",
        ),
    ],
)
def test_bad_input_rules_name_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
