"""The cdna backend's products, through the public API, on emulated gfx942 and gfx950."""

import mmap

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.backends.kernel import LinearOperands
from riffle8.layouts import MFMA16
from riffle8.problem import LinearProblem
from tests.support import (
    CDNA,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    assert_equal,
    assert_product,
    bits,
    exact_values,
    kernels,
    packed_weight,
    relative_error,
    same_bits,
)
from tests.support.amd_emulator import emulate

pytest.importorskip("triton")

BF16, F16, F32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
SMALL, LARGE = "cdna.linear_small_m", "cdna.linear_large_m"
matrix, releases, sweep = pytest.mark.matrix, pytest.mark.releases, pytest.mark.sweep
each_size = pytest.mark.parametrize("m", [5, 70])
fp8_and_int8 = pytest.mark.parametrize("dtype", ["fp8", "int8"])


def operands(m, n, k, dtype="fp8", x_block="row", w_block="row", layout="auto"):
    """Every block has a scale of its own size, so that taking a neighbour's would show."""

    def quantized(rows, block):
        values = torch.randn(rows, k) * torch.rand(rows, 1).add(0.5) * torch.linspace(0.5, 2, k)
        return r8.quantize(values.bfloat16(), dtype, block)

    with r8.use_backend("reference"):
        return quantized(m, x_block), r8.preshuffle(quantized(n, w_block), layout)


def linear(x, w, bias=None, **options):
    """`r8.linear`, once it is known to run the cdna kernel for this M."""
    assert kernels(x, w, bias, out_dtype=F32 if options else None)[-1] == kernel_for(len(x))
    return r8.linear(x, w, bias, **options)


def kernel_for(m):
    return SMALL if m <= 64 else LARGE


def last_product(amd):
    return next(trace for trace in reversed(amd.traces) if trace.loads_in_flight)


def matrix_instructions(amd):
    return {opcode for opcode in last_product(amd).opcodes if "mfma" in opcode}


# Written out, so that a silent fall to 16-bit instructions cannot pass. Small M, then large M.
INSTRUCTIONS = {
    ("gfx942", "fp8", "mfma16"): ["f32_16x16x32_fp8_fp8"] * 2,
    ("gfx942", "fp8", "mfma32"): ["f32_32x32x16_fp8_fp8"] * 2,
    ("gfx942", "int8", "mfma16"): ["i32_16x16x32_i8"] * 2,
    ("gfx942", "int8", "mfma32"): ["i32_32x32x16_i8"] * 2,
    ("gfx950", "fp8", "mfma16"): ["f32_16x16x32_fp8_fp8", "scale_f32_16x16x128_f8f6f4"],
    ("gfx950", "fp8", "mfma32"): ["f32_32x32x16_fp8_fp8", "scale_f32_32x32x64_f8f6f4"],
    ("gfx950", "int8", "mfma16"): ["i32_16x16x64_i8"] * 2,
    ("gfx950", "int8", "mfma32"): ["i32_32x32x32_i8"] * 2,
}


@each_size
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        pytest.param("fp8", "mfma16", marks=releases),
        pytest.param("int8", "mfma32", marks=releases),
        ("fp8", "mfma32"),
        ("int8", "mfma16"),
    ],
)
def test_row_scales_on_the_native_instruction(amd, m, dtype, layout):
    (x, w), bias = operands(m, 77, 333, dtype, layout=layout), torch.randn(77)
    assert_product(linear(x, w, bias, out_dtype=F32), x, w, bias)
    expected = INSTRUCTIONS[amd.hardware.arch, dtype, layout][m > 64]
    assert matrix_instructions(amd) == {f"v_mfma_{expected}"}
    assert [last_product(amd).load_widths[name] for name in ("w_ptr", "x_ptr")] == [{16}, {16}]


@matrix
@fp8_and_int8
@pytest.mark.parametrize(
    ("n", "k", "row_counts"),
    [(1, 256, (1, 70)), (40, 1, (17, 65)), (129, 200, (33, 64, 257)), (32, 10944, (1, 255, 256))],
)
def test_awkward_sizes(amd, dtype, n, k, row_counts):
    for m in row_counts:
        x, w = operands(m, n, k, dtype)
        assert_product(linear(x, w), x, w)


@each_size
@pytest.mark.parametrize(
    ("dtype", "x_block", "w_block", "layout"),
    [
        pytest.param("fp8", (1, 128), (128, 128), "mfma16", marks=releases),
        pytest.param("fp8", "tensor", "tensor", "mfma16", marks=matrix),
        pytest.param("fp8", (1, 64), (24, 256), "mfma16", marks=matrix),
        pytest.param("fp8", (3, 32), "tensor", "mfma32", marks=matrix),
        pytest.param("int8", (1, 64), "row", "mfma16", marks=matrix),
        pytest.param("int8", "row", (1, 128), "mfma32", marks=matrix),
    ],
    ids=str,
)
def test_tensor_and_block_scales(amd, m, dtype, x_block, w_block, layout):
    x, w = operands(m, 200, 1100, dtype, x_block, w_block, layout)
    assert_product(linear(x, w, out_dtype=F32), x, w)


@matrix
@each_size
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_float_input_gives_an_output_of_its_dtype(amd, m, dtype):
    w, x, bias = packed_weight(80, 256), torch.randn(m, 256).to(dtype), torch.randn(80).to(dtype)
    y = linear(x, w, bias)
    assert y.dtype == dtype
    assert_product(y, r8.quantize(x), w, bias)


@each_size
@pytest.mark.parametrize("out_dtype", ["fp8", pytest.param("int8", marks=matrix)])
def test_an_8_bit_output_and_its_amax(amd, m, out_dtype):
    (x, w), bias = operands(m, 77, 333), torch.randn(77)
    exact = linear(x, w, bias, out_dtype=F32)
    scale = float(exact.abs().max()) / 500  # a few saturate
    y, amax = r8.linear(x, w, bias, out_dtype=out_dtype, out_scale=scale, return_amax=True)
    assert f"cdna.{amd.launches[-1].name}" == kernel_for(m).replace(".", "._") + "_kernel"
    with r8.use_backend("reference"):
        assert same_bits(y.codes, r8.quantize(exact, out_dtype, "tensor", scale=scale).codes)
    assert amax == exact.abs().max()


@matrix
@each_size
@pytest.mark.parametrize("five_bit_exponent", [pytest.param("x", marks=releases), "w"])
def test_e4m3_and_e5m2_mix(amd, m, five_bit_exponent):
    """Triton 3.6 can give each operand the other's format, in plain kernels too."""
    e5m2 = E5M2_FNUZ if amd.hardware.fnuz else E5M2
    x = r8.quantize(torch.randn(m, 256), e5m2 if five_bit_exponent == "x" else "fp8")
    w = packed_weight(80, 256, dtype=e5m2 if five_bit_exponent == "w" else "fp8")
    assert_product(linear(x, w), x, w)
    with r8.use_backend("gpu"):
        assert_product(r8.linear(x, w), x, w)


@matrix
@each_size
def test_a_zero_point_is_applied(amd, m):
    w = operands(m, 77, 1100, "int8")[1].with_inputs(r8.InputRule(symmetric=False))
    x = torch.randn(m, 1100) + 1
    y = linear(x, w)
    with r8.use_backend("reference"):
        assert relative_error(y, r8.linear(x, w)) < 1e-6


@matrix
@each_size
def test_a_nan_spoils_only_its_own_row_or_column(amd, m):
    x, values = torch.randn(m, 333), torch.randn(77, 333)
    x[3, 0] = values[16, 332] = torch.nan
    y = linear(x, r8.preshuffle(r8.quantize(values)))
    assert torch.equal(y.isnan(), (torch.arange(m) == 3)[:, None] | (torch.arange(77) == 16))


def test_an_int8_row_depends_neither_on_its_batch_nor_on_the_split_of_k(amd):
    x, w = operands(70, 48, 4200, "int8")
    first = r8.from_codes(x.codes[:3], x.scale[:3], "row")
    before = len(amd.launches)
    alone = linear(first, w, out_dtype=F32)
    assert len(amd.launches) == before + 2
    assert same_bits(alone, linear(x, w, out_dtype=F32)[:3])


@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize(
    "block", [pytest.param("row", marks=releases), pytest.param((128, 128), marks=matrix)], ids=str
)
@pytest.mark.parametrize("m", [16, pytest.param(65, marks=matrix)])
def test_weights_are_fetched_ahead_of_every_product(arch, block, m):
    with emulate(arch, processors=2) as amd:
        x, w = operands(m, 256, 2048, x_block="row" if block == "row" else (1, 128), w_block=block)
        assert_product(linear(x, w), x, w)
    # The loads of a whole step: for a few rows of x and w, and for many, of w.
    assert min(last_product(amd).loads_in_flight) >= (8 if m == 16 else 2)


@matrix
@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize(
    ("m", "dtype", "layout"),
    [(9, "fp8", "mfma16"), (50, "int8", "mfma32"), (300, "fp8", "mfma16"), (300, "int8", "mfma32")],
)
def test_every_configuration_is_right(arch, m, dtype, layout):
    n, k = 300, 1160
    with emulate(arch, processors=76) as amd:
        x, w = operands(m, n, k, dtype, layout=layout)
        codes, order = w.codes.dtype, r8.layouts.LAYOUTS[layout]
        problem = LinearProblem(amd.hardware, m, n, k, codes, (1, k), codes, (1, k), order, F32)
        (kernel,) = (each for each in BACKENDS["cdna"].kernels if each.name == kernel_for(m))
        assert len(kernel.configs(problem)) > 3
        for config in kernel.configs(problem):
            out = torch.full((m, n), torch.nan)
            launch = kernel.prepare(problem, config, out.device)
            launch(LinearOperands(x.codes, x.scale, None, w.packed, w.scale, None, None, out))
            assert_product(out, x, w)


def sparse(*shape, dtype):
    """Zeros that take memory only where they are written."""
    memory = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@matrix
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (4, 2**19 + 256, 4096),
        (128, 2**19 + 256, 4096),
        (2**19 + 1024, 256, 4096),
        (8448, 2**17, 64),
    ],
    ids=["w, small M", "w, large M", "x", "out"],
)
def test_the_far_corner_of_a_tensor_past_2_gib(amd, m, n, k):
    problem = LinearProblem(amd.hardware, m, n, k, INT8, (1, k), INT8, (1, k), MFMA16, BF16)
    kernel = next(each for each in BACKENDS["cdna"].kernels if not each.declines(problem))
    last_x, last_w = operands(4, 16, k, "int8")
    x, w, out = sparse(m, k, dtype=INT8), sparse(n, k, dtype=INT8), sparse(m, n, dtype=BF16)
    x_scale, w_scale = torch.ones(m, 1), torch.ones(n, 1)
    x[-4:], x_scale[-4:] = last_x.codes, last_x.scale
    w[-16:], w_scale[-16:] = last_w.packed, last_w.scale
    amd.run = lambda launch: launch.run(only=range(launch.programs - 8, launch.programs))
    launch = kernel.prepare(problem, kernel.default_config(problem), out.device)
    launch(LinearOperands(x, x_scale, None, w, w_scale, None, None, out))
    assert max(x.nbytes, w.nbytes, out.nbytes) > 2**31
    assert_product(out[-4:, -16:], last_x, last_w)


def test_what_the_matrix_cores_cannot_take_goes_to_plain_triton(amd):
    x, w = operands(5, 48, 128)
    foreign = r8.to_dialect(w, E4M3 if amd.hardware.fnuz else E4M3_FNUZ)
    for weight, reason in [
        (foreign, f"{amd.hardware.arch} does not multiply float8_e4m3fn"),
        (r8.preshuffle(w, "plain"), "reads the mfma16 or mfma32 layout, not plain"),
    ]:
        assert kernels(x, weight) == ["gpu.linear"]
        assert reason in r8.explain(x, weight)
        assert_product(r8.linear(x, weight), x, weight)


@each_size
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "block", "layout"),
    [
        pytest.param(BF16, "fp8", "row", "mfma16", marks=releases),
        pytest.param(F16, "int8", (1, 64), "mfma16", marks=matrix),
        pytest.param(BF16, "int8", (128, 128), "mfma32", marks=sweep),
        pytest.param(F16, "fp8", (24, 32), "mfma32", marks=sweep),
    ],
    ids=str,
)
def test_a_weight_only_product_widens_in_registers(amd, m, x_dtype, dtype, block, layout):
    w = operands(m, 77, 333, dtype, w_block=block, layout=layout)[1].with_inputs(None)
    x, bias = torch.randn(m, 333).to(x_dtype), torch.randn(77)
    assert_product(linear(x, w, bias, out_dtype=F32), x, w, bias)
    (mnemonic,) = matrix_instructions(amd)
    assert mnemonic.endswith("_bf16" if x_dtype == BF16 else "_f16")
    assert [last_product(amd).load_widths[name] for name in ("w_ptr", "x_ptr")] == [{16}, {16}]


@sweep
@pytest.mark.parametrize("x_dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("dtype", ["fp8", "e5m2", "int8"])
def test_every_code_is_widened_exactly(amd, dtype, x_dtype):
    e5m2 = E5M2_FNUZ if amd.hardware.fnuz else E5M2
    dtype = {"fp8": amd.hardware.fp8, "e5m2": e5m2, "int8": INT8}[dtype]
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)[:, None]
    w = r8.preshuffle(r8.from_codes(codes, 1.0, "tensor")).with_inputs(None)
    assert_equal(linear(torch.ones(1, 1, dtype=x_dtype), w, out_dtype=F32), codes.float().T)


@pytest.fixture
def crowded():
    """A gfx950 of one compute unit, on which a small product gets the largest tiles."""
    with emulate("gfx950", processors=1) as device:
        yield device


def in_quadrants(amd, x, w, bias=None, **options):
    result = linear(x, w, bias, **options)
    assert amd.launches[-1].name == "linear_quadrants_kernel"
    return result


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        pytest.param(420, 403, 333, "fp8", marks=releases),
        pytest.param(257, 512, 1160, "int8", marks=matrix),
        pytest.param(256, 250, 1, "int8", marks=sweep),
        pytest.param(700, 270, 512, "fp8", marks=sweep),
    ],
)
def test_quadrants_on_ragged_shapes(crowded, m, n, k, dtype):
    (x, w), bias = operands(m, n, k, dtype), torch.randn(n)
    assert_product(in_quadrants(crowded, x, w, bias, out_dtype=F32), x, w, bias)
    trace = last_product(crowded)
    assert matrix_instructions(crowded) == {f"v_mfma_{INSTRUCTIONS['gfx950', dtype, 'mfma16'][1]}"}
    assert not any(opcode.startswith("ds_write") for opcode in trace.opcodes)
    assert min(trace.loads_in_flight) >= 10  # five halves, of two loads each


@sweep
def test_quadrants_with_each_kind_of_operand_and_epilogue(crowded):
    x, w = operands(250, 240, 300)
    exact = in_quadrants(crowded, x, w, out_dtype=F32)
    y, amax = in_quadrants(crowded, x, w, out_dtype="fp8", out_scale=0.25, return_amax=True)
    with r8.use_backend("reference"):
        assert same_bits(y.codes, r8.quantize(exact, "fp8", "tensor", scale=0.25).codes)
    assert amax == exact.abs().max()

    floats = torch.randn(250, 300)
    mixed = r8.quantize(floats, E5M2, "tensor")
    assert_product(in_quadrants(crowded, mixed, w), mixed, w)
    shifted = operands(1, 240, 300, "int8")[1].with_inputs(r8.InputRule(symmetric=False))
    y = in_quadrants(crowded, floats + 1, shifted)
    with r8.use_backend("reference"):
        assert relative_error(y, r8.linear(floats + 1, shifted)) < 1e-6
    half, values = floats.bfloat16(), torch.randn(240, 300).bfloat16()
    y = in_quadrants(crowded, half, r8.preshuffle(values))
    torch.testing.assert_close(y, (half.double() @ values.double().T).bfloat16())


@each_size
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (BF16, "auto"),
        pytest.param(F16, "auto", marks=matrix),
        pytest.param(BF16, "mfma32", marks=matrix),
    ],
    ids=str,
)
def test_torchs_products_run_mfma_on_a_16_bit_weight(amd, m, dtype, layout):
    values, x, bias = (torch.randn(shape).to(dtype) for shape in ((77, 203), (m, 203), 77))
    w = r8.preshuffle(values, layout)
    assert w.layout_name == layout.replace("auto", "mfma16")
    assert kernels(x, w) == [kernel_for(m)]
    product = x.double() @ values.double().T
    for multiply, expected in [
        (lambda: torch.mm(x, w.t()), product),
        (lambda: torch.matmul(x[None], w.T)[0], product),
        (lambda: torch.addmm(bias, x, w.t()), product + bias),
        (lambda: F.linear(x, w, bias), product + bias),
    ]:
        amd.traces.clear()
        torch.testing.assert_close(multiply(), expected.to(dtype))
        assert all(
            each.endswith("_bf16" if dtype == BF16 else "_f16") for each in matrix_instructions(amd)
        )


def test_a_weight_shuffled_for_amd_gives_the_same_results_elsewhere(device):
    values, x = (torch.randn(rows, 203, device=device, dtype=BF16) for rows in (77, 5))
    y = F.linear(x, r8.preshuffle(values, "mfma16"))
    torch.testing.assert_close(y, F.linear(x, values))


def test_ocp_weights_and_static_scales_are_converted_once_and_exactly():
    x, rule = torch.randn(5, 256), r8.InputRule(scale=2.0**-7)  # beyond 3.5, x saturates
    ocp = r8.quantize(torch.randn(80, 256), E4M3).with_inputs(rule)
    expected = r8.linear(x, ocp)
    with emulate("gfx942"):
        w = r8.preshuffle(ocp)
        again = r8.preshuffle(w)
        assert relative_error(linear(x, w), expected) < 1e-6
    for each in (w, again):
        assert (each.codes.dtype, each.inputs.scale) == (E4M3_FNUZ, 2 * rule.scale)
        assert torch.equal(each.scale, 2 * ocp.scale)
        assert torch.equal(
            bits(each.codes), bits(ocp.codes).masked_fill(bits(ocp.codes) == 0x80, 0)
        )
        assert torch.equal(exact_values(each), exact_values(ocp))
