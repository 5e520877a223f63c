"""The quantizers, the fused operations and a whole model, on emulated gfx942 and gfx950."""

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from tests.ops.test_fused_quantizers import assert_quantizes, normalized
from tests.support import (
    E4M3,
    E4M3_FNUZ,
    E5M2,
    assert_equal,
    assert_same_packed,
    relative_error,
    tiny_model,
)
from tests.support.amd_emulator import emulate

pytest.importorskip("triton")

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
matrix, releases = pytest.mark.matrix, pytest.mark.releases


def launched(amd):
    return {launch.name.strip("_").removesuffix("_kernel") for launch in amd.launches}


@pytest.mark.parametrize(
    ("dtype", "block", "float_dtype", "options"),
    [
        pytest.param("fp8", "row", BF16, {}, marks=releases),
        ("int8", (1, 64), F32, {"amax_limit": 2.0}),
        pytest.param("int8", "row", BF16, {"rotation": 64}, marks=releases),
        pytest.param("fp8", (32, 128), BF16, {}, marks=matrix),
        pytest.param("fp8", "tensor", F16, {"rows": 1}, marks=matrix),
        pytest.param("fp8", "tensor", BF16, {"scale": 0.004}, marks=matrix),
        pytest.param("int8", "column", BF16, {}, marks=matrix),
        pytest.param(E5M2, "row", F16, {}, marks=matrix),
    ],
    ids=str,
)
def test_quantizers_give_the_references_bits(amd, dtype, block, float_dtype, options):
    x = torch.randn(37, 333) * torch.logspace(-3, 3, 37)[:, None]
    x[0] *= torch.logspace(-7, 0, 333)  # down through the subnormals
    x[1], x[36, 5] = 0, torch.nan
    q = r8.quantize(x.to(float_dtype), dtype, block, **options)
    values = q.dequantize()
    assert launched(amd) in ({"quantize", "dequantize"}, {"quantize_blocks", "dequantize"})
    assert dtype != "fp8" or q.codes.dtype == (E4M3_FNUZ if amd.hardware.arch == "gfx942" else E4M3)
    with r8.use_backend("reference"):
        assert_same_packed(q, r8.quantize(x.to(float_dtype), dtype, block, **options))
        assert_equal(values, q.dequantize())


each_fused_case = pytest.mark.parametrize(
    ("is_fp8", "shape", "block", "float_dtype"),
    [
        pytest.param(True, (7, 1000), "row", BF16, marks=releases),
        pytest.param(True, (9, 333), (1, 128), F16, marks=matrix),
        pytest.param(False, (3, 4096), "row", BF16, marks=matrix),
    ],
    ids=str,
)


@each_fused_case
def test_the_fused_norm(amd, is_fp8, shape, block, float_dtype):
    dtype = amd.hardware.fp8 if is_fp8 else torch.int8
    x, residual, weight = (torch.randn(each).to(float_dtype) for each in (shape, shape, shape[1]))
    q, h = r8.add_rmsnorm_quantize(x, residual, weight, 1e-6, dtype, block)
    assert launched(amd) == {"add_rmsnorm_quantize"}
    assert torch.equal(h, x + residual)
    assert_quantizes(q, normalized(h, weight), dtype, block)


@each_fused_case
def test_the_fused_silu(amd, is_fp8, shape, block, float_dtype):
    dtype = amd.hardware.fp8 if is_fp8 else torch.int8
    gate, up = (torch.randn(shape).mul(3).to(float_dtype) for _ in range(2))
    q = r8.silu_mul_quantize(gate, up, dtype, block)
    assert len(amd.launches) == 1
    assert_quantizes(q, F.silu(gate.double()) * up, dtype, block)


@pytest.mark.parametrize(
    ("arch", "scheme", "sequences"),
    [
        ("gfx942", "fp8", 5),
        pytest.param("gfx942", "fp8-static", 18, marks=matrix),
        pytest.param("gfx950", "fp8", 18, marks=matrix),
    ],
)
def test_a_llama_checkpoint_with_ocp_weights_gives_the_same_logits(
    arch, scheme, sequences, tmp_path
):
    model, ids = tiny_model(), torch.randint(211, (sequences, 4))
    calibration = [ids] if "static" in scheme else None
    with torch.no_grad(), r8.use_backend("reference"):
        unquantized = model(ids).logits
        expected = r8.quantize_model(model, scheme, calibration=calibration)(ids).logits
    assert model.model.layers[0].mlp.up_proj.weight.codes.dtype == E4M3
    r8.save(model, tmp_path)

    with torch.no_grad(), emulate(arch) as amd:
        loaded = r8.load(tmp_path, device="cpu")
        amd.launches.clear()
        logits = loaded(ids).logits
    weights = [each for each in loaded.parameters() if isinstance(each, r8.PackedTensor)]
    assert len(weights) == 14
    assert {(w.codes.dtype, w.layout_name) for w in weights} == {(amd.hardware.fp8, "mfma16")}
    product = "linear_small_m" if ids.numel() <= 64 else "linear_large_m"
    assert {product, "add_rmsnorm_quantize", "quantize"} <= launched(amd)
    assert "linear" not in launched(amd)
    # A code that rounds the other way changes its whole sequence, though less than quantizing does.
    errors = sorted(map(relative_error, logits, expected))
    assert errors[sequences * 3 // 4] < 1e-5
    assert errors[-1] < relative_error(expected, unquantized)
