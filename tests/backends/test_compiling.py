"""Every GPU kernel compiles to the instructions it should, on a machine with no GPU too."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.compat.triton_parameters import parameter_sizes
from riffle8.formats import FORMATS
from riffle8.layouts import HOPPER
from riffle8.problem import (
    AttendProblem,
    CombineProblem,
    DeltaHeads,
    DeltaProblem,
    DequantizeProblem,
    GeluQuantizeProblem,
    GroupedLinearProblem,
    Heads,
    LayerNormQuantizeProblem,
    LinearProblem,
    NormQuantizeProblem,
    QuantizeLinearProblem,
    QuantizeProblem,
    RotaryProblem,
    RouteProblem,
    ScaleProblem,
    ScatterQuantizeProblem,
    SiluQuantizeProblem,
    SortProblem,
)
from tests.support import E4M3, E4M3_FNUZ, E5M2
from tests.support.child_python import run_python

pytest.importorskip("triton")

H100, BF16, INT8 = r8.capabilities("sm_90"), torch.bfloat16, torch.int8
KERNELS = {kernel.name: kernel for name in ("gpu", "hopper") for kernel in BACKENDS[name].kernels}


def product(m, dtype=E4M3, n=4096, k=4096, **changes):
    return replace(
        LinearProblem(H100, m, n, k, dtype, (1, k), dtype, (1, k), HOPPER, BF16), **changes
    )


def rows(m, dtype=E4M3, k=4096, **changes):
    return replace(QuantizeProblem(H100, (m, k), BF16, FORMATS[dtype], (1, k)), **changes)


def rotated(m, k=4096):
    return rows(m, INT8, k, rotation=64)


def fused(m, dtype=E4M3, k=4096, n=4096, **changes):
    return QuantizeLinearProblem(rows(m, dtype, k, **changes), product(m, dtype, n, k))


def turning(heads, batch=1, tokens=1):
    size, has_norms = heads.head_size, heads.norm_eps > 0
    return RotaryProblem(H100, batch, tokens, heads, BF16, size, BF16, 1, size, has_norms)


def attending(heads, batch=1, sinks_dtype=None, **options):
    options |= {"has_starts": True, "has_mask": True}
    return AttendProblem(turning(heads, batch), sinks_dtype, 0.1, **options)


FP8_WGMMA, INT8_WGMMA = r"wgmma\S+f32\.e4m3\.e4m3", r"wgmma\S+s32\.s8\.s8"
BLOCKS = {"x_block": (1, 128), "w_block": (128, 128)}
WEIGHT_ONLY = {"x_dtype": BF16, "x_block": None}
WIDE_LOAD, SHUFFLE = r"ld\.global\.v4", r"shfl\.sync\.bfly"
FP8_OUTPUT = r"cvt\.rn\.satfinite\.e4m3x2\.f32"
HEADS = Heads(32, 8, 128, 4096, 5120, 6144)
WIDE_HEADS = Heads(16, 4, 256, 8192, 9216, 10240, 1e-6, gated=True)
NARROW_HEADS = Heads(64, 8, 64, 4096, 4608, 5120)
DELTA_HEADS = DeltaHeads(
    16, 2, 128, 128, (0, 2048, 4096, 8192, 12288, 12416), (128, 128, 256, 256, 2, 2), 12448, 1e-6
)
LAST_WIDE_LOAD = r"ld\.global\S+evict_first\S+\.v4"
CASES = [
    ("gpu.quantize", rows(64), FP8_OUTPUT),
    ("gpu.quantize", rows(64, INT8, 34816, amax_limit=True, masks_rows=True), r"max\.NaN"),
    ("gpu.quantize", rows(64, E4M3_FNUZ, block=(1, 128), scaling="given"), r"ld\.global\.v4"),
    ("gpu.quantize", rows(64, INT8, zero_point=True), r"min\.NaN"),
    ("gpu.quantize", rows(64, E5M2, stochastic=True), r"cvt\.rn\.satfinite\.e5m2x2"),
    ("gpu.quantize_blocks", rows(4096, block=(128, 128)), WIDE_LOAD),
    ("gpu.quantize_blocks", rows(4096, block=(4096, 1)), r"(atom|red)\S+max"),
    ("gpu.compute_scale", ScaleProblem(rows(64)), WIDE_LOAD),
    ("gpu.compute_scale_blocks", ScaleProblem(rows(64, block=(64, 4096))), r"(atom|red)\S+max"),
    (
        "gpu.dequantize",
        DequantizeProblem(H100, (64, 4096), FORMATS[E4M3], (1, 4096), BF16),
        WIDE_LOAD,
    ),
    ("gpu.add_rmsnorm_quantize", NormQuantizeProblem(rows(8192), BF16, BF16, True), WIDE_LOAD),
    ("gpu.silu_mul_quantize", SiluQuantizeProblem(rows(1, k=14336), 28672), WIDE_LOAD),
    ("gpu.silu_mul_quantize", SiluQuantizeProblem(rows(1, k=10240), 20480, "gelu_tanh"), WIDE_LOAD),
    (
        "gpu.add_rmsnorm_quantize",
        NormQuantizeProblem(rows(1, scaling="none"), BF16, None, True),
        WIDE_LOAD,
    ),
    (
        "gpu.add_layernorm_quantize",
        LayerNormQuantizeProblem(rows(64), (BF16,) * 8, True),
        LAST_WIDE_LOAD,
    ),
    ("gpu.gelu_quantize", GeluQuantizeProblem(rotated(8192), "gelu"), LAST_WIDE_LOAD),
    ("gpu.quantize", rotated(8192), WIDE_LOAD),
    ("gpu.quantize", rotated(1, 200), SHUFFLE),
    ("gpu.add_rmsnorm_quantize", NormQuantizeProblem(rotated(8192), BF16, None, True), WIDE_LOAD),
    ("gpu.silu_mul_quantize", SiluQuantizeProblem(rotated(4096, 14336), 28672), WIDE_LOAD),
    ("gpu.scatter_quantize", ScatterQuantizeProblem(rotated(1, 2048), 8), WIDE_LOAD),
    (
        "gpu.dequantize",
        DequantizeProblem(H100, (64, 128), FORMATS[INT8], (1, 128), BF16, 64),
        SHUFFLE,
    ),
    ("hopper.quantize_linear_small_m", fused(1, INT8, 14336, rotation=64), INT8_WGMMA),
    ("hopper.quantize_linear_small_m", fused(4, INT8, 1000, rotation=64), INT8_WGMMA),
    *(
        ("gpu.attend", problem, r"(?s)cp\.async.+mma\S+s8.+mma\S+f32\.f16")
        for batch in (1, 128)
        for problem in (
            attending(HEADS, batch, quantized=True),
            attending(WIDE_HEADS, batch, softcap=50.0, quantized=True),
            attending(NARROW_HEADS, batch, BF16, window=128, quantized=True),
        )
    ),
    ("gpu.rotary", turning(HEADS, tokens=100), WIDE_LOAD),
    *(
        ("gpu.attend", problem, r"(?s)cp\.async.+mma\S+bf16")
        for batch in (1, 128)
        for problem in (
            attending(HEADS, batch),
            attending(WIDE_HEADS, batch, softcap=50.0),
            attending(NARROW_HEADS, batch, BF16, window=128),
        )
    ),
    (
        "gpu.attend",
        attending(Heads(32, 2, 64, 4096, 4224, 4352, 1e-6, gated=True), 128, BF16, softcap=50.0),
        r"mma\S+bf16",
    ),
    (
        "gpu.gated_delta",
        DeltaProblem(H100, 1, DELTA_HEADS, 4, (*[BF16] * 6, torch.float32)),
        WIDE_LOAD,
    ),
    ("gpu.linear", product(4096), FP8_WGMMA),
    ("gpu.linear", product(4096, INT8, zero_point=True), INT8_WGMMA),
    ("gpu.linear", product(64, **BLOCKS), FP8_WGMMA),
    ("gpu.linear", product(1, **WEIGHT_ONLY), r"mma\S+bf16"),
    ("gpu.linear", product(4096, **WEIGHT_ONLY), r"wgmma\S+m64n256k16\S+bf16"),
    ("gpu.linear", product(16, E4M3_FNUZ, k=200), r"mma\S+f16"),
    ("hopper.quantize_linear_small_m", fused(1), FP8_WGMMA),
    ("hopper.quantize_linear_small_m", fused(1, INT8, 14336), INT8_WGMMA),
    ("hopper.quantize_linear_small_m", fused(1, INT8, 3072), INT8_WGMMA),
    ("hopper.quantize_linear_small_m", fused(4), FP8_WGMMA),
    ("hopper.linear_small_m", product(1), FP8_WGMMA),
    ("hopper.linear_small_m", product(16, INT8, 6144, 200, bias_dtype=BF16), INT8_WGMMA),
    ("hopper.linear_small_m", product(16, n=28672, x_dtype=E5M2), r"wgmma\S+e5m2"),
    ("hopper.linear_large_m", product(4096, bias_dtype=BF16), FP8_WGMMA),
    ("hopper.linear_large_m", product(4096, INT8, n=4100), INT8_WGMMA),
    ("hopper.linear_large_m", product(128, out_dtype=torch.float32, fast_accum=True), FP8_WGMMA),
    ("hopper.linear_large_m", product(4096, **BLOCKS), FP8_WGMMA),
    ("hopper.linear_large_m", product(701, n=9001, k=1160, **BLOCKS), FP8_WGMMA),
    ("hopper.linear_large_m", product(16, k=10944, **BLOCKS), FP8_WGMMA),
    ("hopper.linear_large_m", product(256, INT8, n=128, k=16384, zero_point=True), INT8_WGMMA),
    ("hopper.linear_large_m", product(4096, out_dtype=E4M3, returns_amax=True), FP8_OUTPUT),
    ("hopper.linear_weight_only", product(16, **WEIGHT_ONLY), r"mma\S+bf16"),
    *(
        ("hopper.linear_weight_only_large_m", problem, r"wgmma\S+f32\.bf16")
        for problem in (
            product(4096, bias_dtype=BF16, **WEIGHT_ONLY),
            product(64, INT8, n=4101, k=1160, w_block=(128, 128), **WEIGHT_ONLY),
        )
    ),
    ("hopper.grouped_linear", GroupedLinearProblem(product(128, n=1536, k=2048), 128), FP8_WGMMA),
    ("hopper.grouped_linear", GroupedLinearProblem(product(8192), 8), FP8_WGMMA),
    ("gpu.route", RouteProblem(H100, 1, 128, 8, True, BF16, BF16), r"ex2"),
    ("gpu.grouped_linear", GroupedLinearProblem(product(32768, n=1536, k=2048), 128), FP8_WGMMA),
    ("gpu.sort_choices", SortProblem(H100, 8, 128, torch.int64), r"shfl"),
    ("gpu.scatter_quantize", ScatterQuantizeProblem(rows(1, k=2048), 8), WIDE_LOAD),
    ("gpu.combine", CombineProblem(H100, 1, 8, 2048, BF16, BF16), WIDE_LOAD),
    ("gpu.linear_split_k", product(16, INT8, n=512, zero_point=True, **BLOCKS), r"mma\S+s8"),
]


def test_the_cases_cover_every_kernel():
    assert {name for name, _, _ in CASES} == set(KERNELS)


@pytest.mark.parametrize(("name", "problem", "instruction"), CASES, ids=[case[0] for case in CASES])
def test_it_compiles_for_sm_90_and_fits(name, problem, instruction, tmp_path):
    from triton import knobs

    kernel = KERNELS[name]
    assert kernel.declines(problem) is None
    config = kernel.default_config(problem)
    assert config in kernel.configs(problem)
    program = kernel.program(problem, config)
    binary = program.compile(H100)
    assert re.search(instruction, binary.asm["ptx"])
    assert binary.metadata.shared <= H100.shared_memory
    assert parameter_sizes(binary, [each.type for each in program.arguments if each])

    (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    assert "STACK:0 " in subprocess.check_output(command, text=True), "registers spill"
    assert_keeps_every_product(binary, tmp_path)


def assert_keeps_every_product(binary, folder):
    """ptxas may unroll a loop, and then puts an empty wgmma in the place of one that it loses."""
    from triton import knobs

    if wanted := binary.asm["ptx"].count("wgmma.mma_async"):
        (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [knobs.nvidia.nvdisasm.path, "-c", folder / "kernel.cubin"]
        results = re.findall(r"GMMA\S+ (R\w+)", subprocess.check_output(command, text=True))
        assert "RZ" not in results
        assert len(results) >= wanted


@pytest.mark.sweep
@pytest.mark.parametrize("steps", range(1, 9))
@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=str)
def test_no_length_of_a_short_loop_loses_a_product(dtype, steps, tmp_path):
    for name, problem in [
        *(("hopper.quantize_linear_small_m", fused(m, dtype, 1024 * steps)) for m in (1, 2)),
        *(("hopper.linear_small_m", product(m, dtype, k=512 * steps)) for m in (8, 16)),
        *(
            (name, product(4096, dtype, k=128 * steps, **scales))
            for name in ("hopper.linear_large_m", "gpu.linear")
            for scales in ({}, BLOCKS)
        ),
    ]:
        kernel = KERNELS[name]
        for config in kernel.configs(problem):
            assert_keeps_every_product(kernel.program(problem, config).compile(H100), tmp_path)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "gfx90a", "gfx942"])
def test_plain_triton_compiles_for_other_gpus(arch):
    hardware = r8.capabilities(arch)
    dtype = hardware.fp8 or E4M3
    for name, problem in [("gpu.quantize", rows(64, dtype)), ("gpu.linear", product(64, dtype))]:
        kernel, problem = KERNELS[name], replace(problem, hardware=hardware)
        binary = kernel.program(problem, kernel.default_config(problem)).compile(hardware)
        assert binary.metadata.shared <= hardware.shared_memory


@pytest.mark.parametrize("m", [16, 4096])
def test_an_rtx_50_multiplies_fp8_with_its_full_rate_instruction(m):
    kernel, problem = KERNELS["gpu.linear"], product(m, hardware=r8.capabilities("sm_120"))
    binary = kernel.program(problem, kernel.default_config(problem)).compile(problem.hardware)
    (instruction,) = set(re.findall(r"mma\.sync\S+", binary.asm["ptx"]))
    assert re.search(r"mxf8f6f4\.block_scale\S+e4m3\.e4m3", instruction)


@pytest.mark.parametrize(
    ("name", "make", "row_counts", "most"),
    [
        ("gpu.quantize", rows, range(1, 5000), 2),
        ("gpu.linear", product, range(1, 5000), 5),
        ("hopper.linear_small_m", product, range(1, 17), 2),
        ("hopper.linear_large_m", product, range(17, 5000), 9),
    ],
)
def test_a_new_m_compiles_nothing_within_its_range(name, make, row_counts, most):
    kernel, problems = KERNELS[name], map(make, row_counts)
    assert len({kernel.program(each, kernel.default_config(each)) for each in problems}) <= most


@pytest.mark.parametrize(("n", "k", "tile_m"), [(1024, 4096, 256), (4096, 1024, 128)])
def test_an_encoders_batch_gets_the_tile_that_was_fastest_on_an_h100(n, k, tile_m):
    problem = product(16384, n=n, k=k)
    assert KERNELS["hopper.linear_large_m"].default_config(problem).tile_m == tile_m


def test_the_disk_cache_key_does_not_depend_on_which_kernel_came_first():
    program = (
        "import sys; from riffle8.backends.gpu import linear, program, quantize;"
        "functions = [linear._linear_kernel, quantize._quantize_kernel][:: int(sys.argv[1])];"
        "programs = {program.Program(each, (), None, 4) for each in functions};"
        "print(sorted(each.function.cache_key for each in programs))"
    )
    forward, backward = (run_python("-c", program, order).stdout for order in ("1", "-1"))
    assert forward == backward
