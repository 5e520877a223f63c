"""The grouped product, on every backend, against float64 products of the same codes."""

import itertools

import pytest
import torch

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.backends.kernel import LinearOperands
from riffle8.formats import FORMATS
from riffle8.layouts import LAYOUTS
from riffle8.ops import grouped_linear as grouped_ops
from riffle8.problem import GroupedLinearProblem, LinearProblem
from riffle8.tensor import storage_of
from tests.support import E4M3, E4M3_FNUZ, assert_product, exact_values, kernels, relative_error

UNEVEN = [0, 3, 0, 150, 1, 0, 17, 0]


def experts(count, n, k, device="cpu", dtype="fp8", block="row", layout="auto"):
    values = torch.randn(count, n, k, device=device) * (
        torch.rand(count, n, 1, device=device) + 0.5
    )
    return r8.preshuffle(r8.quantize(values.bfloat16(), dtype, block), layout)


def ends(counts, device="cpu"):
    return torch.tensor(counts, device=device).cumsum(0).int()


def part(q, index):
    """Some rows of x, or one expert of w, with a scale for each element."""
    scale = q.scale
    for axis, extent in enumerate(q.block):
        scale = scale.index_select(axis, torch.arange(q.shape[axis], device=q.device) // extent)
    return r8.from_codes(q.codes[index], scale[index], (1, 1))


def assert_groups(y, x, w, counts):
    bounds = list(itertools.accumulate(counts, initial=0))
    assert y.shape == (len(x), w.shape[1])
    for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
        if counts[expert]:
            operand = part(x, rows) if isinstance(x, r8.PackedTensor) else x[rows]
            assert_product(y[rows], operand, part(w, expert))
    assert not y[bounds[-1] :].any()


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
@pytest.mark.parametrize("block", ["row", (128, 128)], ids=str)
@pytest.mark.parametrize("counts", [UNEVEN, [1, 0, 0, 1, 0, 2, 0, 0]], ids=["uneven", "few"])
def test_each_group_meets_its_own_expert(target, dtype, block, counts):
    w = experts(8, 200, 384, target.device, dtype, block)
    x = torch.randn(sum(counts), 384, device=target.device).bfloat16()
    assert kernels(x, w)[-1].startswith(f"{target.backend}.grouped_linear")
    q, offsets = r8.quantize(x, dtype, (1, w.block[-1])), ends(counts, target.device)
    y = r8.grouped_linear(x, w, offsets)
    assert y.dtype == x.dtype
    assert torch.equal(y, r8.grouped_linear(q, w, offsets))
    assert_groups(y, q, w, counts)
    assert_groups(r8.grouped_linear(q, w, offsets, out_dtype=torch.float32), q, w, counts)


@pytest.mark.parametrize(
    ("shape", "dtype", "block", "layout", "x_block"),
    [
        ((3, 1, 1), E4M3, "row", "auto", "row"),
        ((3, 33, 71), "int8", "tensor", "plain", "tensor"),
        ((3, 48, 96), E4M3_FNUZ, (2, 32, 32), "mfma16", (4, 32)),
    ],
    ids=["single", "tensor", "blocks across groups"],
)
def test_awkward_shapes_and_blocks(target, shape, dtype, block, layout, x_block):
    w, counts = experts(*shape, target.device, dtype, block, layout), [5, 2, 6]
    q = r8.quantize(torch.randn(13, shape[2], device=target.device), dtype, x_block)
    assert_groups(r8.grouped_linear(q, w, ends(counts, target.device)), q, w, counts)


@pytest.mark.parametrize(
    "rule", [None, r8.InputRule(symmetric=False), r8.InputRule(scale=0.03, zero_point=-5)], ids=str
)
def test_input_rules_act_as_in_linear(target, rule):
    w = experts(3, 64, 128, target.device, "int8").with_inputs(rule)
    x = torch.randn(9, 128, device=target.device)
    y = r8.grouped_linear(x, w, ends([4, 0, 5], target.device))
    for expert, rows in ((0, slice(0, 4)), (2, slice(4, 9))):
        alone = r8.from_codes(w.codes[expert], w.scale[expert], "row").with_inputs(rule)
        assert relative_error(y[rows], r8.linear(x[rows], alone)) < 1e-6


def test_a_16_bit_weight(device):
    values, x = torch.randn(2, 16, 32, device=device).half(), torch.randn(5, 32, device=device)
    y = r8.grouped_linear(x, r8.preshuffle(values, "mfma16"), ends([2, 3], device))
    expected = torch.cat((x[:2] @ values[0].float().T, x[2:] @ values[1].float().T))
    assert relative_error(y, expected) < 1e-6


@pytest.mark.parametrize(
    ("offsets", "counts"),
    [
        ([-5, 7, 3, 12], [0, 7, 0, 5]),
        ([4, 2**31 - 1, -(2**31), 9], [4, 16, 0, 0]),
        ([2, 2**32 + 3, 4, 5], [2, 18, 0, 0]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
    ],
)
def test_bad_offsets_are_held_in_bounds_and_left_rows_are_zeros(target, offsets, counts):
    w = experts(4, 200, 384, target.device)
    q = r8.quantize(torch.randn(20, 384, device=target.device).bfloat16())
    dtype = torch.int32 if max(offsets) < 2**31 else torch.int64
    y = r8.grouped_linear(q, w, torch.tensor(offsets, dtype=dtype, device=target.device))
    assert_groups(y, q, w, counts)


@pytest.mark.parametrize("block", ["tensor", (3, 64)], ids=str)
def test_rows_that_no_expert_takes_affect_no_scale(target, block):
    w = experts(3, 40, 128, target.device).with_inputs(r8.InputRule(block))
    x, offsets = torch.randn(10, 128, device=target.device), ends([4, 0, 4], target.device)
    x[8], x[9] = 1e6, torch.nan
    y = r8.grouped_linear(x, w, offsets)
    assert_groups(y, r8.quantize(x, "fp8", block, rows=8), w, [4, 0, 4])


def test_an_expert_without_rows_has_no_part_in_the_result(target):
    values = torch.randn(8, 200, 384, device=target.device).bfloat16()
    values[[expert for expert, count in enumerate(UNEVEN) if not count]] = torch.nan
    x = torch.randn(sum(UNEVEN), 384, device=target.device).bfloat16()
    y = r8.grouped_linear(x, r8.preshuffle(r8.quantize(values)), ends(UNEVEN, target.device))
    assert y.isfinite().all()


@pytest.mark.parametrize(("rows", "shape"), [(0, (2, 4, 8)), (3, (0, 4, 8)), (3, (2, 4, 0))])
def test_empty_operands(device, rows, shape):
    w = r8.quantize(torch.ones(shape, device=device))
    offsets = torch.full(shape[:1], rows, device=device)
    y = r8.grouped_linear(torch.ones(rows, shape[2], device=device), w, offsets)
    assert torch.equal(y, torch.zeros(rows, 4, device=device))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": r8.quantize(torch.ones(4, 8))}, ValueError, r"\[E, N, K\]"),
        ({"w": torch.ones(2, 4, 8)}, TypeError, "w must be a PackedTensor"),
        ({"x": torch.ones(1, 3, 8)}, ValueError, r"\[T, K\]"),
        ({"x": torch.ones(3, 7)}, ValueError, r"x must have shape \[..., 8\]"),
        ({"x": r8.quantize(torch.ones(3, 8), "int8")}, TypeError, "FP8 and INT8"),
        ({"offsets": [1, 3]}, TypeError, "offsets must be a tensor"),
        ({"offsets": torch.tensor([1.0, 3.0])}, TypeError, "int32 or int64"),
        ({"offsets": torch.tensor([0, 1, 3])}, ValueError, "each of w's 2 experts"),
        ({"out_dtype": E4M3}, TypeError, "out_dtype must be"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": torch.ones(3, 8), "w": experts(2, 4, 8), "offsets": ends([1, 2])}
    with pytest.raises(error, match=message):
        r8.grouped_linear(**arguments | change)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_x_through_the_dequantized_weight(device, compiled):
    w, offsets = experts(3, 64, 128, device), ends([4, 0, 3], device)
    x, grad = torch.randn(9, 128, device=device, requires_grad=True), torch.randn(9, 64).to(device)
    call = r8.grouped_linear
    y = (torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call)(
        x, w, offsets
    )
    assert torch.equal(y, r8.grouped_linear(x.detach(), w, offsets))
    y.backward(grad)
    values = exact_values(w).float()
    expected = torch.cat((grad[:4] @ values[0], grad[4:7] @ values[2], x.new_zeros(2, 128)))
    assert relative_error(x.grad, expected) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "gpu", "reference"])
def test_a_captured_graph_follows_the_offsets(backend):
    w, x = experts(8, 200, 384, "cuda"), torch.randn(sum(UNEVEN), 384, device="cuda").bfloat16()
    offsets, graph = ends(UNEVEN, "cuda"), torch.cuda.CUDAGraph()
    with r8.use_backend(backend) if backend else torch.no_grad():
        r8.grouped_linear(x, w, offsets)
        with torch.cuda.graph(graph):
            y = r8.grouped_linear(x, w, offsets)
    for counts in (UNEVEN[::-1], [1, 2, 3, 4, 5, 6, 7, 8]):
        offsets.copy_(ends(counts))
        graph.replay()
        assert_groups(y, r8.quantize(x), w, counts)


@pytest.mark.gpu
def test_every_configuration_is_right_and_writes_only_its_output():
    w, m = experts(8, 200, 384, "cuda"), sum(UNEVEN)
    q, offsets = r8.quantize(torch.randn(m, 384, device="cuda").bfloat16()), ends(UNEVEN, "cuda")
    offsets[-2:] = 10**6
    problem = grouped_ops.plan(q.codes, q.block, storage_of(w), offsets, q.dtype).multiply.problem
    backends = (each for each in BACKENDS.values() if each.runs_on(problem.hardware))
    for kernel in (kernel for backend in backends for kernel in backend.kernels):
        if kernel.solves is not GroupedLinearProblem or kernel.declines(problem):
            continue
        for config in kernel.configs(problem):
            guarded = torch.full((m * 200 + 2 * 4096,), torch.nan, device="cuda", dtype=q.dtype)
            out = guarded[4096:-4096].view(m, 200)
            operands = LinearOperands(q.codes, q.scale, None, w.packed, w.scale, None, None, out)
            kernel.prepare(problem, config, q.device)(operands, offsets)
            assert_groups(out, q, w, UNEVEN)
            assert guarded.isnan().sum() == 2 * 4096, (kernel.name, config)


@pytest.mark.gpu
def test_experts_past_2_to_the_31_bytes():
    codes = torch.zeros(33, 4096, 16384, dtype=torch.int8, device="cuda")
    codes[-1].random_(-128, 128)
    w = r8.preshuffle(r8.from_codes(codes, torch.full((33, 4096, 1), 0.01), "row"))
    q = r8.quantize(torch.randn(4, 16384, device="cuda"), "int8")
    y = r8.grouped_linear(q, w, ends([0] * 32 + [4], "cuda"))
    assert_product(y, q, r8.from_codes(codes[-1], 0.01, "tensor"))


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", E4M3_FNUZ), ("gfx950", torch.int8)])
def test_the_plain_kernel_compiles_for_amd(arch, dtype):
    pytest.importorskip("triton")
    from riffle8.backends.gpu.grouped_linear import TritonGroupedLinear

    hardware, kernel = r8.capabilities(arch), TritonGroupedLinear()
    blocks = (dtype, (1, 128), dtype, (128, 128), LAYOUTS[hardware.layout])
    product = LinearProblem(hardware, 128, 1536, 2048, *blocks, torch.bfloat16)
    problem = GroupedLinearProblem(product, 128)
    binary = kernel.program(problem, kernel.default_config(problem)).compile(hardware)
    assert binary.metadata.shared <= hardware.shared_memory
    operands = "fp8" if FORMATS[dtype].is_float else "i8"
    assert any("v_mfma" in line and operands in line for line in binary.asm["amdgcn"].splitlines())
