"""The cdna backend's products over experts, and a whole model, on emulated gfx942 and gfx950."""

import pytest
import torch

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.backends.kernel import LinearOperands
from riffle8.ops import grouped_linear as grouped_ops
from riffle8.tensor import storage_of
from tests.backends.test_cdna_linear import matrix, releases, sweep
from tests.ops.test_grouped_linear import UNEVEN, assert_groups, ends
from tests.ops.test_grouped_linear import experts as any_experts
from tests.support import kernels, relative_error
from tests.support.amd_emulator import emulate
from tests.support.moe_models import moe_model

pytest.importorskip("triton")

F32 = torch.float32
SMALL, LARGE = "_linear_small_m_kernel", "_linear_large_m_kernel"
QUADRANTS = "linear_quadrants_kernel"


def experts(*shape, **options):
    with r8.use_backend("reference"):
        return any_experts(*shape, **options)


def rows_for(w, count):
    """The last three are for no expert, and hold NaN."""
    x = torch.randn(count + 3, w.shape[2]).bfloat16()
    x[count:] = torch.nan
    with r8.use_backend("reference"):
        return x if w.inputs is None else r8.quantize(x, w.codes.dtype, (1, w.block[-1]))


def grouped(amd, x, w, offsets, kernel):
    assert kernels(x, w)[-1] == "cdna.grouped_linear"
    y = r8.grouped_linear(x, w, offsets, out_dtype=F32)
    assert amd.launches[-1].name == kernel
    assert amd.traces[-1].load_widths["w_ptr"] == ({16} if offsets.any() else set())
    return y


@pytest.mark.parametrize(
    ("counts", "kernel"), [(UNEVEN, SMALL), ([150, 0, 71], LARGE)], ids=["few rows", "many rows"]
)
@pytest.mark.parametrize(
    ("dtype", "block", "layout", "weight_only"),
    [
        pytest.param("fp8", "row", "mfma16", False, marks=releases),
        pytest.param("fp8", (128, 128), "mfma16", False, marks=matrix),
        pytest.param("int8", "tensor", "mfma32", False, marks=sweep),
        pytest.param("int8", "row", "mfma16", True, marks=sweep),
        pytest.param("fp8", (2, 24, 64), "mfma32", True, marks=sweep),
    ],
    ids=str,
)
def test_each_run_of_rows_meets_its_own_expert(
    amd, counts, kernel, dtype, block, layout, weight_only
):
    w = experts(len(counts), 141, 333, dtype=dtype, block=block, layout=layout)
    w = w.with_inputs(None) if weight_only else w
    x = rows_for(w, sum(counts))
    assert_groups(grouped(amd, x, w, ends(counts), kernel), x, w, counts)


@matrix
def test_full_experts_get_gfx950s_largest_tiles():
    counts = [440, 0, 230]
    with emulate("gfx950", processors=1) as amd:
        w = experts(3, 250, 333)
        x = rows_for(w, sum(counts))
        assert_groups(grouped(amd, x, w, ends(counts), QUADRANTS), x, w, counts)


@pytest.mark.parametrize(
    ("offsets", "counts"),
    [
        ([-5, 7, 3, 12, 12, 2**31 - 1, -(2**31), 9], [0, 7, 0, 5, 0, 159, 0, 0]),
        ([0] * 8, [0] * 8),
    ],
    ids=["falling", "none"],
)
def test_bad_offsets_are_held_in_bounds(amd, offsets, counts):
    w = experts(8, 141, 333)
    with r8.use_backend("reference"):
        x = r8.quantize(torch.randn(171, 333).bfloat16())
    assert_groups(grouped(amd, x, w, torch.tensor(offsets).int(), SMALL), x, w, counts)


@sweep
@pytest.mark.parametrize("count", [63, 64, 300])
def test_many_experts_with_a_zero_point(amd, count):
    w = experts(count, 20, 64, dtype="int8").with_inputs(r8.InputRule(symmetric=False))
    offsets, x = ends([*torch.randint(2, (count - 1,)).tolist(), 2]), torch.randn(count, 64) + 1
    y = grouped(amd, x, w, offsets, SMALL)
    with r8.use_backend("reference"):
        assert relative_error(y, r8.grouped_linear(x, w, offsets)) < 1e-6


@sweep
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_every_configuration_is_right(amd, dtype):
    w, offsets = experts(8, 141, 333, dtype=dtype), ends(UNEVEN)
    x = rows_for(w, sum(UNEVEN))
    problem = grouped_ops.plan(x.codes, x.block, storage_of(w), offsets, F32).multiply.problem
    (kernel,) = (each for each in BACKENDS["cdna"].kernels if isinstance(problem, each.solves))
    for config in kernel.configs(problem):
        out = torch.full((len(x), 141), torch.nan)
        operands = LinearOperands(x.codes, x.scale, None, w.packed, w.scale, None, None, out)
        kernel.prepare(problem, config, out.device)(operands, offsets)
        assert_groups(out, x, w, UNEVEN)


@pytest.mark.parametrize(
    ("arch", "scheme"),
    [
        pytest.param("gfx942", "fp8", marks=matrix),
        pytest.param("gfx950", "int8-weight-only", marks=matrix),
        pytest.param("gfx950", "fp8", marks=sweep),
        pytest.param("gfx942", "fp8-weight-only", marks=sweep),
    ],
)
def test_a_mixture_of_experts_decodes_the_references_tokens(arch, scheme, tmp_path):
    is_weight_only = "weight-only" in scheme
    dtype, ids = torch.float16 if is_weight_only else F32, torch.randint(2, 211, (2, 3))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with r8.use_backend("reference"):
        model = r8.quantize_model(moe_model("qwen3_moe", dtype), scheme)
        expected = model.generate(ids, **options)
    r8.save(model, tmp_path)

    with emulate(arch) as amd:
        loaded = r8.load(tmp_path, device="cpu")
        amd.launches.clear()
        answer = loaded.generate(ids, **options)
    products = [each for each in amd.launches if "w_ptr" in each.arguments]
    assert {each.name for each in products} == {SMALL}
    assert sum("offsets_ptr" in each.arguments for each in products) >= 2 * 2 * 3
    assert torch.equal(answer.sequences, expected.sequences)
    error = relative_error(torch.stack(answer.logits), torch.stack(expected.logits))
    assert error < (4 * torch.finfo(dtype).eps if is_weight_only else 1e-5)
